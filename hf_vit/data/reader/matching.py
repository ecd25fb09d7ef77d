"""Which rows of a table speak of which images."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from hf_vit.data.names import split_mentioned, split_named
from hf_vit.data.reader import columns as roles
from hf_vit.data.reader.finder import Finder, part_key
from hf_vit.data.reader.offers import flag
from hf_vit.data.reader.tables import Table
from hf_vit.errors import HfVitError

CELLS_TRIED = 500


@dataclass(eq=False)
class Match:
    table: Table
    key: str | None  # the column that names the images
    pairs: list[tuple[int, int]]  # a row and an image
    names_files: bool = True  # as opposed to folders or patients
    missing: list[str] = field(default_factory=list)  # cells that name nothing
    fault: str | None = None
    through: list["Match"] = field(default_factory=list)  # the tables that lead to the images

    @cached_property
    def images(self) -> set[int]:
        return {image for _, image in self.pairs}

    @property
    def columns(self) -> dict[str, list[str]]:
        """Those besides the key."""
        return {name: cells for name, cells in self.table.columns.items() if name != self.key}

    @property
    def table_names(self) -> tuple[str, ...]:
        return (self.table.name, *(match.table.name for match in self.through))

    def origin(self, *columns: str) -> str:
        if len(columns) > 1:
            shown = ", ".join(columns[:3]) + (", …" if len(columns) > 3 else "")
            return f"the columns {shown} of {self.table.name}"
        name = f"the column {columns[0]!r}" if self.table.has_header else columns[0]
        return f"{name} of {self.table.name}"

    def values(self, cells: Sequence[str | None]) -> dict[int, str]:
        """Each image's cell, where it has one."""
        return {image: cell for row, image in self.pairs if (cell := cells[row])}


def match_tables(tables: list[Table], finder: Finder, image_column: str | None) -> list[Match]:
    """A table that names no image has a match with no pairs."""
    by_file = [_by_file(table, finder, image_column) for table in tables]
    direct = [match for match in by_file if _is_sound(match)]
    matches = []
    for match in by_file:
        other = None
        if match not in direct:
            other = _by_join(match.table, direct) or _by_part(match.table, finder, image_column)
        matches.append(other or match)
    return matches


def _is_sound(match: Match) -> bool:
    is_group = match.key is not None and roles.is_group(match.key)
    return len(match.pairs) >= max(1, len(match.missing)) and not match.fault and not is_group


def _spread(cells: Sequence[str]) -> Sequence[str]:
    return cells[:: max(1, len(cells) // CELLS_TRIED)]


def _by_file(table: Table, finder: Finder, image_column: str | None) -> Match:
    if not len(table):
        return Match(table, None, [])
    key = image_column and roles.find(table.columns, image_column)
    fault = None
    if not key:
        key, fault = _file_column(table, finder)
    match = Match(table, key, [], fault=fault)
    folder, listed_split = posixpath.dirname(table.name), split_mentioned(table.title) or "train"
    splits = next((cells for name, cells in match.columns.items() if roles.is_split(name)), None)
    others = list(match.columns.values())
    for row, cell in enumerate(table.columns[key]):
        if not cell:
            continue
        split = (splits and split_named(splits[row])) or listed_split
        found = finder.files(cell, folder, split, (cells[row] for cells in others))
        if len(found) > 1:
            first, second = (finder.paths[image] for image in found[:2])
            match.fault = match.fault or (
                f"{table.name}: {cell!r} could be {first} or {second}. Give the paths in the table."
            )
        if found:
            match.pairs.append((row, found[0]))
        else:
            match.missing.append(cell)
    return match


def _file_column(table: Table, finder: Finder) -> tuple[str, str | None]:
    """The column, and any doubt about it. Row numbers name images too, when those are numbered."""
    columns = table.columns
    found = {name: sum(map(finder.knows, set(_spread(cells)))) for name, cells in columns.items()}
    if not any(found.values()):
        return next(filter(roles.is_file, columns), next(iter(columns))), None
    fitting = [name for name in columns if found[name] >= 0.8 * max(found.values())]
    for prefers in (
        lambda name: not columns[name][0].isdigit(),
        lambda name: name != "column 1" or not table.has_header,
        lambda name: not roles.is_group(name),
        lambda name: re.search("id$|im(g|age)|photo|pic|file|path", name.lower()) is not None,
        lambda name: not roles.label_name(name),
    ):
        fitting = list(filter(prefers, fitting)) or fitting
    numbers = [name for name in fitting if columns[name][0].isdigit()]
    fault = None
    if len({tuple(columns[name]) for name in numbers}) > 1:
        flags = " or ".join(flag("image-column", name) for name in numbers)
        fault = f"{table.name}: the image could be in {', '.join(numbers)}. Choose with {flags}"
    return max(fitting, key=found.__getitem__), fault


def _key_columns(table: Table) -> Iterator[str]:
    """Those that could say whom a row is about, the likeliest first."""
    for name in sorted(table.columns, key=lambda name: not roles.is_group(name)):
        cells = table.columns[name]
        is_distinct = len(set(cells)) >= 0.9 * len(cells)
        is_row_number = name == "column 1" and table.has_header
        if roles.is_group(name) or (
            is_distinct and not roles.label_name(name) and not is_row_number
        ):
            yield name


def _rows_by_key(cells: Sequence[str]) -> dict[tuple[str, ...], list[int]]:
    rows = defaultdict(list)
    for row, cell in enumerate(cells):
        if key := part_key(cell):
            rows[key].append(row)
    return rows


def _by_join(table: Table, direct: list[Match]) -> Match | None:
    """Through an id that a table of the images has too, such as `patient_id`."""
    for key in _key_columns(table):
        rows, joined = _rows_by_key(table.columns[key]), Match(table, key, [], names_files=False)
        for match in direct:
            if column := roles.find(match.columns, key):
                ids = match.values(match.columns[column])
                keys = {cell: part_key(cell) for cell in set(ids.values())}
                if 2 * sum(each in rows for each in keys.values()) > len(keys):
                    joined.through.append(match)
                    joined.pairs += [
                        (row, image)
                        for image, cell in ids.items()
                        for row in rows.get(keys[cell], ())
                    ]
        if joined.pairs:
            return joined
    return None


def _sole_id(table: Table) -> str | None:
    keys = list(_key_columns(table))
    return keys[0] if len(keys) == 1 else None


def _by_part(table: Table, finder: Finder, image_column: str | None) -> Match | None:
    """Each row names a folder, or a part of several files' names."""
    chosen = image_column and roles.find(table.columns, image_column)
    everything = range(len(finder.paths))
    for key in [chosen] if chosen else list(_key_columns(table))[:3]:
        rows, bare_numbers = _rows_by_key(table.columns[key]), roles.is_group(key)
        if not finder.sharing(rows, everything[:: max(1, len(everything) // 5000)], bare_numbers):
            continue
        found = finder.sharing(rows, everything, bare_numbers)
        used = set(found.values())
        # Most rows must find images, or most images a row: a few would be chance.
        is_most = 2 * len(used) >= len(rows) or (2 * len(found) > len(everything) and len(used) > 1)
        if is_most and (len(found) > len(used) or bare_numbers or key == _sole_id(table)):
            pairs = [(row, image) for image, part in found.items() for row in rows[part]]
            missing = [table.columns[key][rows[part][0]] for part in rows.keys() - used]
            return Match(table, key, pairs, names_files=False, missing=sorted(missing))
    return None


def require_image_column(tables: list[Table], image_column: str | None) -> None:
    if image_column and not any(roles.find(table.columns, image_column) for table in tables):
        columns = dict.fromkeys(name for table in tables for name in table.columns)
        there_are = f"only {', '.join(columns)}" if columns else "as there is no table"
        raise HfVitError(f"--image-column: there is no column {image_column!r}, {there_are}.")
