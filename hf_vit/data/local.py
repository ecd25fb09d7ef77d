"""A folder, a zip or a table on disk, as examples."""

import os
import posixpath
import re
from collections import defaultdict
from pathlib import Path

from hf_vit.data.examples import DataOptions, Example
from hf_vit.data.files import File, Listing, Skipped, is_zip, list_files
from hf_vit.data.images import EXTENSIONS
from hf_vit.data.layout import read_layout
from hf_vit.data.names import ACCEPTED_LAYOUTS, class_key, fold, split_mentioned, split_named
from hf_vit.data.tables import AmbiguousLabels, Row, Table, read_table
from hf_vit.errors import HfVitError

TABLE_EXTENSIONS = (".csv", ".tsv")
_LABEL_TABLE = re.compile(r"label|metadata|annotation|ground.?truth|_classes")


def read_local(path: Path, options: DataOptions) -> tuple[list[Example], list[Skipped]]:
    if not path.is_dir() and not is_zip(path.name):
        if path.suffix.lower() not in (*TABLE_EXTENSIONS, ".txt"):
            raise HfVitError(f"{path} is not a folder, a zip or a CSV. {ACCEPTED_LAYOUTS}")
        return _read_lone_table(path, options)
    listing = list_files(path)
    examples = [Example(file) for file in listing.images]
    read_layout(examples)
    finder = Finder(examples)
    if options.labels:
        file = File(os.path.basename(options.labels), options.labels)
        tables = {file: read_table(file, options, finder.knows)}
    else:
        tables = _tables_within(listing, examples, options, finder)
    skipped = listing.skipped + _apply(tables, examples, finder)
    for file in listing.others:
        if file not in tables:
            reason = "is a zip that was left shut" if is_zip(file.name) else "is not an image"
            skipped.append(Skipped(file.name, reason))
    return examples, skipped


def _read_lone_table(path: Path, options: DataOptions) -> tuple[list[Example], list[Skipped]]:
    """The images that a table names, by their paths or else from anywhere below its folder."""
    file = File(path.name, str(path))

    def locate(cell: str) -> str | None:
        location = os.path.join(path.parent, cell.replace("\\", "/"))
        return location if os.path.isfile(location) else None

    try:
        table = read_table(file, options, lambda cell: locate(cell) is not None)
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
    skipped = _apply({file: read_table(file, options, finder.knows)}, examples, finder)
    return [example for example in examples if id(example) in finder.used], skipped


def _leaves(name: str) -> bool:
    return os.path.isabs(name) or name.startswith("..")


def _tables_within(
    listing: Listing, examples: list[Example], options: DataOptions, finder: "Finder"
) -> dict[File, Table]:
    """Tables named as label tables are, or any table if nothing else gives labels."""
    labelled = len({example.labels for example in examples} - {None}) > 1
    files = {
        file: name
        for file in listing.others
        if (name := file.name.rpartition("/")[2].lower()).endswith(TABLE_EXTENSIONS)
        and "submission" not in name
    }
    named = [f for f, name in files.items() if _LABEL_TABLE.search(name) or split_named(name[:-4])]
    tables, doubts = {}, []
    for file in named or ([] if labelled else files):
        try:
            tables[file] = read_table(file, options, finder.knows)
        except AmbiguousLabels as error:  # such as Kaggle's test.csv, which has features alone
            doubts.append(error)
    # A list of the class names, say, is no label table.
    naming = {f: t for f, t in tables.items() if any(finder.knows(row.file) for row in t.rows)}
    if doubts and not any(table.has_labels for table in naming.values()):
        raise doubts[0]
    return naming if naming or labelled else tables


def _parts(name: str) -> list[str]:
    """A path, less what a table may spell otherwise: case, extension and leading zeros."""
    stem, extension = posixpath.splitext(fold(name).replace("\\", "/"))
    *folders, last = (stem if extension in EXTENSIONS else stem + extension).split("/")
    last = last.lstrip("0") if last.isdigit() and last.strip("0") else last
    return [*(folder for folder in folders if folder.strip(".")), last or "/"]


class Finder:
    """Finds the image that a table's cell names."""

    def __init__(self, examples: list[Example]) -> None:
        self.examples = examples
        self.used: set[int] = set()
        self._by_ending: dict[str, list[Example]] = defaultdict(list)

    def _candidates(self, cell: str) -> list[Example]:
        """The images whose paths share the longest ending with the cell."""
        if not self._by_ending:
            for example in self.examples:
                parts = _parts(example.source.name)
                for start in range(len(parts)):
                    self._by_ending["/".join(parts[start:])].append(example)
        parts = _parts(cell)
        for start in range(len(parts)):
            found = self._by_ending.get("/".join(parts[start:]), [])
            # Only an absolute path, from another machine, may differ in its first folders.
            if start and not re.match(r"[/\\~]|[a-zA-Z]:", cell):
                found = [e for e in found if len(_parts(e.source.name)) == len(parts) - start]
            if found:
                return found
        return []

    def knows(self, cell: str) -> bool:
        return bool(cell and self._candidates(cell))

    def find(self, row: Row, table: File) -> Example | None:
        folder = posixpath.dirname(table.name)
        split = row.split or split_mentioned(posixpath.basename(table.name))
        found = self._candidates(posixpath.join(folder, row.file)) if folder else []
        found = found or self._candidates(row.file)
        cell = row.file.replace("\\", "/")
        for prefers in (
            lambda e: e.source.name == posixpath.join(folder, cell),
            lambda e: e.source.name.startswith(folder),
            lambda e: e.split == (split or "train"),
            lambda e: f"/{e.source.name}".endswith(f"/{cell}"),
            lambda e: posixpath.splitext(f"/{e.source.name}")[0].endswith(f"/{cell}"),
            lambda e: e.labels == row.labels,
        ):
            if len(found) > 1:
                found = list(filter(prefers, found)) or found
        if len(found) > 1:
            raise HfVitError(
                f"{table.name}: {row.file!r} could be {found[0].source.name} or "
                f"{found[1].source.name}. Give the paths in the table."
            )
        return found[0] if found else None


def _apply(tables: dict[File, Table], examples: list[Example], finder: Finder) -> list[Skipped]:
    """Let the tables overrule the layout. Returns the rows whose files are absent."""
    absent, labelled, covered = [], dict[int, Example](), set()
    for file, table in tables.items():
        matches = [(row, finder.find(row, file)) for row in table.rows]
        missing = [row.file for row, example in matches if example is None]
        if 2 * len(missing) > len(matches) and table.has_labels:
            raise HfVitError(
                f"{file.name} names {len(missing)} files, of {len(matches)}, that were not found, "
                f"such as {missing[0]!r}.\n{ACCEPTED_LAYOUTS}"
            )
        absent += [Skipped(name, f"is named in {file.name} but was not found") for name in missing]
        own_split = split_mentioned(posixpath.basename(file.name)) if len(tables) > 1 else None
        for row, example in matches:
            if example is None:
                continue
            finder.used.add(id(example))
            if table.has_labels:
                covered.add(example.split)
                if id(example) not in labelled:
                    example.labels, example.problem = row.labels, None
                    labelled[id(example)] = example
                elif _keys(example.labels) != _keys(row.labels):
                    example.problem = "is listed twice with different labels (write several as a;b)"
            example.split = row.split or own_split or example.split
            example.group = row.group or example.group
    classes = set().union(*(_keys(example.labels) for example in labelled.values()))
    for example in examples if labelled else ():
        # A split that no table speaks of may still be labelled by its folders or names.
        foreign = "train" in covered and not _keys(example.labels) <= classes
        if id(example) not in labelled and (example.split in covered or foreign):
            example.labels, example.problem = None, "has no label in the table"
    return absent


def _keys(labels: tuple[str, ...] | None) -> set[str]:
    return set(map(class_key, labels or ()))
