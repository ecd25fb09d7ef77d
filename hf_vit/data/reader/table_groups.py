"""The groups that each table offers."""

from collections import defaultdict
from collections.abc import Collection, Iterator

from hf_vit.data.reader import cells as cell_kinds
from hf_vit.data.reader import columns as roles
from hf_vit.data.reader.matching import Match
from hf_vit.data.reader.offers import Evidence, Offer


def table_groups(
    matches: list[Match], label_columns: Collection[str], chosen: str | None
) -> Iterator[Offer[str]]:
    """One offer for each column, whichever tables have it. `label_columns` are `columns.key`s."""
    holders = defaultdict(list)
    for match in matches:
        # A key that names files is no group. One that names folders or patients is.
        columns = match.columns if match.names_files else match.table.columns
        for name in roles.find_all(columns, chosen) if chosen else columns:
            if chosen or roles.key(name) not in label_columns:
                evidence = Evidence.CHOSEN if chosen else _evidence(name, match)
                if evidence:
                    holders[roles.key(name)].append((match, name, evidence))
    for alike in holders.values():
        values: dict[int, str] = {}
        for match, name, _ in alike:
            cells = match.table.columns[name]
            values |= match.values([c if c.lower() not in _UNKNOWN else None for c in cells])
        match, name, evidence = alike[0]
        tables = tuple(table for match, *_ in alike for table in match.table_names)
        yield Offer(match.origin(name), values, evidence, tables=tables)


_UNKNOWN = cell_kinds.MISSING | {"-1", "unknown", "none"}


def _evidence(name: str, match: Match) -> Evidence:
    if roles.is_individual(name):
        return Evidence.CERTAIN
    if cell_kinds.is_flags(match.table.columns[name]) or roles.is_equipment(name):
        return Evidence.NONE
    if roles.is_group(name):
        return Evidence.LIKELY
    is_other_id = (
        roles.is_id(name) and not roles.label_name(name) and not roles.is_bookkeeping(name)
    )
    return Evidence.PLAUSIBLE if is_other_id or name == match.key else Evidence.NONE
