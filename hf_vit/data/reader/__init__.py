"""Where a data set's labels, splits and groups come from.

Each source makes offers: `folders`, `file_names`, and the tables (`table_labels`, `table_splits`,
`table_groups`). `weigh` uses a clear winner and asks when there is none. `read` runs these steps
for a source on disk (`local`) or in the `datasets` library (`hub`).
"""
