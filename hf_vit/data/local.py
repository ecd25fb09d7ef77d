"""A folder, a zip or a table on disk, as examples."""

import os
import posixpath
import re
from dataclasses import replace
from pathlib import Path

from hf_vit.data.examples import DataOptions, Example
from hf_vit.data.files import File, Listing, Skipped, is_zip, list_files
from hf_vit.data.finder import Finder
from hf_vit.data.layout import read_layout
from hf_vit.data.names import ACCEPTED_LAYOUTS, class_key, split_mentioned, split_named
from hf_vit.data.tables import Table, read_table
from hf_vit.errors import HfVitError

TABLE_EXTENSIONS = (".csv", ".tsv")
OTHER_FILES = dict.fromkeys(TABLE_EXTENSIONS, "is not a label table for these images")
OTHER_FILES[".zip"] = "is a zip that was left shut"
_LABEL_TABLE = re.compile(r"label|metadata|annotation|ground.?truth|_classes")


def read_local(path: Path, options: DataOptions) -> tuple[list[Example], list[Skipped]]:
    if not path.is_dir() and not is_zip(path.name):
        if path.suffix.lower() not in (*TABLE_EXTENSIONS, ".txt"):
            raise HfVitError(f"{path} is not a folder, a zip or a CSV. {ACCEPTED_LAYOUTS}")
        if options.labels:
            raise HfVitError(f"{path} is a table itself. With --labels, name the images' folder.")
        return _read_lone_table(path, options)
    listing = list_files(path)
    examples = [Example(file) for file in listing.images]
    read_layout(examples)
    finder = Finder(examples)
    if options.labels:
        file = File(os.path.basename(options.labels), options.labels)
        tables = {file: read_table(file, options, finder.knows, True)}
    else:
        tables = _tables_within(listing, examples, options, finder)
    skipped = listing.skipped + _apply(tables, examples, finder, options)
    for file in listing.others:
        if file not in tables:
            reason = OTHER_FILES.get(os.path.splitext(file.name)[1].lower(), "is not an image")
            skipped.append(Skipped(file.name, reason))
    return examples, skipped


def _read_lone_table(path: Path, options: DataOptions) -> tuple[list[Example], list[Skipped]]:
    """The images that a table names, by their paths or else from anywhere below its folder."""
    file = File(path.name, str(path))

    def locate(cell: str) -> str | None:
        location = os.path.join(path.parent, cell.replace("\\", "/"))
        return location if os.path.isfile(location) else None

    try:
        table = read_table(file, options, lambda cell: locate(cell) is not None, True)
        found = {row.file: locate(row.file) for row in table.rows}
    except HfVitError:
        found = {"": None}  # Its columns may become clear once the images are known.
    if all(found.values()):
        files = [File(name.replace("\\", "/"), str(place)) for name, place in found.items()]
        examples = [Example(each) for each in sorted(files)]
    else:
        outside = [File(name, place) for name, place in found.items() if place and _leaves(name)]
        examples = [Example(each) for each in outside + list_files(path.parent).images]
    read_layout(examples)
    finder = Finder(examples)
    table = read_table(file, options, finder.knows, True)
    skipped = _apply({file: table}, examples, finder, options, named_splits=False)
    return [example for example in examples if id(example) in finder.used], skipped


def _leaves(name: str) -> bool:
    return os.path.isabs(name) or name.startswith("..")


def _tables_within(
    listing: Listing, examples: list[Example], options: DataOptions, finder: Finder
) -> dict[File, Table]:
    """The tables that speak of the images. Class folders yield only to a clear label table."""
    classes = set().union(*(_keys(example.labels) for example in examples))
    has_classes, tables = len(classes) > 1, dict[File, Table]()
    files = [
        (file, name)
        for file in listing.others
        if (name := posixpath.basename(file.name).lower()).endswith(TABLE_EXTENSIONS)
        and "submission" not in name
    ]
    # The training table goes first, and settles the label's column for the others.
    files.sort(
        key=lambda each: (
            not _is_expected(each[1]),
            split_mentioned(each[1]) not in ("train", None),
        )
    )
    faults = []
    for file, name in files:
        labelled = ((table.label_column, table.columns) for table in tables.values())
        column, columns = next((each for each in labelled if each[0]), (None, {}))
        earlier = columns.get(column or "", [])
        guess = not column and (
            not has_classes or "label" in name or split_named(name[:-4]) == "train"
        )
        try:
            table = read_table(file, options, finder.knows, guess, earlier)
            if column in table.columns:
                settled = replace(options, label_column=column)
                table = read_table(file, settled, finder.knows, False, earlier)
        except HfVitError as error:
            if _is_expected(name):
                raise
            faults.append(error)
            continue
        if _belongs(table, name, finder, classes if has_classes else set(), bool(column)):
            tables[file] = table
        elif _is_expected(name) and table.label_column:
            faults.append(_absent(file, [row.file for row in table.rows], len(table.rows)))
    if faults and not has_classes and not any(table.label_column for table in tables.values()):
        raise faults[0]
    return tables


def _is_expected(name: str) -> bool:
    return bool(_LABEL_TABLE.search(name) or split_named(name[:-4]))


def _belongs(table: Table, name: str, finder: Finder, classes: set[str], has_other: bool) -> bool:
    """`classes` are those of the layout, and `has_other` says that another table has labels."""
    named = sum(finder.knows(row.file) for row in table.rows)
    if not named or split_mentioned(name):
        return named > 0
    labels, is_most = [_keys(row.labels) for row in table.rows], 2 * named >= len(finder.examples)
    if len(set(map(frozenset, labels))) == len(labels) and not is_most and (classes or has_other):
        return False  # a list of the classes, whose ids happen to be the names of images
    if _is_expected(name):
        return True
    # Any other, such as saved predictions, counts only where the folders are mere shelves.
    return not has_other and (not classes or (is_most and classes.isdisjoint(set().union(*labels))))


def _absent(table: File, missing: list[str], rows: int) -> HfVitError:
    return HfVitError(
        f"{table.name} names {len(missing)} files, of {rows}, that were not found, "
        f"such as {missing[0]!r}.\n{ACCEPTED_LAYOUTS}"
    )


def _apply(
    tables: dict[File, Table],
    examples: list[Example],
    finder: Finder,
    options: DataOptions,
    named_splits: bool = True,
) -> list[Skipped]:
    """Let the tables overrule the layout. Returns the rows whose files are absent.

    With `named_splits`, what `test.csv` lists is the test split.
    """
    if options.label_column and not any(table.label_column for table in tables.values()):
        columns = ", ".join(column for table in tables.values() for column in table.columns)
        raise HfVitError(f"--label-column: no table has {options.label_column!r}, only: {columns}")
    absent, labelled, covered = [], dict[int, Example](), set()
    for file, table in tables.items():
        matches = [(row, finder.find(row, file)) for row in table.rows]
        missing = [row.file for row, example in matches if example is None]
        if 2 * len(missing) > len(matches) and table.label_column:
            raise _absent(file, missing, len(matches))
        absent += [Skipped(name, f"is named in {file.name} but was not found") for name in missing]
        own_split = _split_of(file) if named_splits else None
        for row, example in matches:
            if example is None:
                continue
            finder.used.add(id(example))
            # A folder called `val` is not undone by one `train_labels.csv` for everything.
            by_name = own_split if example.split == "train" else None
            example.split = row.split or by_name or example.split
            if table.label_column:
                covered.add(example.split)
                if id(example) not in labelled:
                    example.labels, example.problem = row.labels, None
                    labelled[id(example)] = example
                elif _keys(example.labels) != _keys(row.labels):
                    example.problem = "is listed twice with different labels (write several as a;b)"
            example.group = row.group or example.group
    classes = set().union(*(_keys(example.labels) for example in labelled.values()))
    for example in examples if labelled else ():
        # A split that no table speaks of may still be labelled by its folders or names.
        foreign = "train" in covered and not _keys(example.labels) <= classes
        if id(example) not in labelled and (example.split in covered or foreign):
            example.labels, example.problem = None, "has no label in the table"
    return absent


def _split_of(table: File) -> str | None:
    """`train_test.csv` speaks of both, and so of neither."""
    words = re.split(r"[\W_]+", posixpath.basename(table.name))
    splits = set(map(split_mentioned, words)) - {None}
    return splits.pop() if len(splits) == 1 else None


def _keys(labels: tuple[str, ...] | None) -> set[str]:
    return set(map(class_key, labels or ()))
