"""Reading a label table as people save and type them."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from hf_vit.data import names
from hf_vit.data.examples import DataOptions
from hf_vit.data.files import File
from hf_vit.errors import HfVitError

SEPARATORS = ",;\t|"
MISSING = {"", "na", "n/a", "#n/a", "nan", "null"}


class Row(NamedTuple):
    file: str
    labels: tuple[str, ...] | None
    split: str | None
    group: str | None


class Table(NamedTuple):
    rows: list[Row]
    has_labels: bool


def read_table(file: File, options: DataOptions, is_image: Callable[[str], bool]) -> Table:
    """`is_image` tells whether a cell names one of the images."""
    columns = _columns(file, _cells(file), options, is_image)
    image = _image_column(columns, options, is_image)
    files = columns.pop(image)
    group = group_column(list(columns), options.group)
    split = names.find_column(list(columns), names.SPLIT_COLUMNS)
    nothing = [""] * len(files)
    groups = columns.pop(group) if group else nothing
    splits = read_splits(columns.pop(split), file.name) if split else [None] * len(files)
    labels = _labels(file.name, columns, options.label_column)
    rows = zip(files, labels or [None] * len(files), splits, groups, strict=True)
    return Table(
        [Row(name, label, side, unit or None) for name, label, side, unit in rows if name],
        labels is not None,
    )


def group_column(columns: Sequence[str], chosen: str | None) -> str | None:
    """`--group` may name a column. If it doesn't, it is a pattern and no column counts."""
    usual = names.GROUP_COLUMNS if chosen is None else [names.column_key(chosen)]
    return names.find_column(columns, usual)


def read_splits(cells: Sequence[str], where: str) -> list[str | None]:
    splits = {cell: names.split_named(cell) for cell in set(cells)}
    unknown = sorted(cell for cell, split in splits.items() if cell and not split)
    if unknown and any(splits.values()):
        raise HfVitError(f"{where}: the split {unknown[0]!r} is not train, validation or test.")
    return [splits[cell] for cell in cells]


def _cells(file: File) -> list[list[str]]:
    try:
        with file.stream() as stream:
            text = stream.read().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise HfVitError(f"{file.name} is not UTF-8 text. Save it as CSV UTF-8.") from None

    def parse(text: str, separator: str) -> list[list[str]]:
        reader = csv.reader(io.StringIO(text, None), delimiter=separator, skipinitialspace=True)
        rows = ([cell.strip() for cell in row] for row in reader)
        return [row for row in rows if any(row)]

    def fitness(separator: str) -> tuple[int, int]:
        """Rows as wide as most are. The header counts, so `;` inside labels loses to `,`."""
        widths = Counter(len(row) for row in parse(text[:50_000], separator) if len(row) > 1)
        width, rows = widths.most_common(1)[0] if widths else (0, 0)
        return rows, width

    try:
        return parse(text, max(SEPARATORS, key=fitness))
    except csv.Error as error:
        raise HfVitError(f"{file.name} is not a readable table: {error}.") from None


def _columns(
    file: File, rows: list[list[str]], options: DataOptions, is_image: Callable[[str], bool]
) -> dict[str, list[str]]:
    """Find the header below any title, and drop empty columns and repeated headers."""
    if not rows:
        raise HfVitError(f"{file.name} is empty. {names.ACCEPTED_LAYOUTS}")
    top = rows[:30]
    known = {*names.FILE_COLUMNS, names.column_key(options.image_column or "file")}
    start = next((n for n, row in enumerate(top) if any(map(is_image, row))), len(top))
    wide = [n for n in range(start) if sum(map(bool, top[n])) > 1]
    named = [n for n in range(start) if known & set(map(names.column_key, top[n]))]
    header: list[str] = []
    if candidates := [n for n in named if n in wide] or named or wide:
        place = candidates[-1] if start < len(top) else candidates[0]
        header, start = top[place], place + 1
    body = [row for row in rows[start:] if row != header]
    columns: dict[str, list[str]] = {}
    for index in range(max(map(len, body), default=0)):
        cells = [row[index] if index < len(row) else "" for row in body]
        name = header[index] if index < len(header) else ""
        if not any(cells):
            continue
        if header and index >= len(header):
            row = next(row for row in body if any(row[index:]))
            raise HfVitError(
                f"{file.name}: the row of {row[0]!r} has more cells than the header. "
                "Put several labels in one cell, as cat;dog."
            )
        if name in columns:
            raise HfVitError(f"{file.name} has two columns called {name!r}. Rename one.")
        columns[name or f"column {index + 1}"] = cells
    if not columns:
        raise HfVitError(f"{file.name} has no rows that name images. {names.ACCEPTED_LAYOUTS}")
    return columns


def _image_column(
    columns: dict[str, list[str]], options: DataOptions, is_image: Callable[[str], bool]
) -> str:
    if chosen := names.find_column(list(columns), [], options.image_column, "--image-column"):
        return chosen
    usual = names.find_column(list(columns), names.FILE_COLUMNS)

    def matches(name: str) -> tuple[bool, int]:
        found = sum(map(is_image, set(columns[name][:500])))
        return name == usual and found > 0, found

    best = max(columns, key=matches)
    return best if matches(best)[1] else usual or best


def _labels(
    where: str, columns: dict[str, list[str]], chosen: str | None
) -> list[tuple[str, ...] | None] | None:
    # A nameless column of row numbers is what pandas leaves behind.
    columns = {
        name: cells
        for name, cells in columns.items()
        if not (name == "column 1" and len(set(cells)) == len(cells))
    }
    candidates = names.label_columns(list(columns), chosen)
    if not candidates and len(columns) > 1:
        flags = {"0": False, "1": True, "0.0": False, "1.0": True, "false": False, "true": True}
        if all(cell.lower() in flags or not cell for cells in columns.values() for cell in cells):
            return [
                tuple(
                    name for name, cell in zip(columns, row, strict=True) if flags.get(cell.lower())
                )
                for row in zip(*columns.values(), strict=True)
            ]
    candidates = candidates or list(columns)
    if len(candidates) > 1:
        raise AmbiguousLabels(
            f"{where}: the label could be in {', '.join(candidates)}. Choose with --label-column."
        )
    return read_labels(columns[candidates[0]], candidates[0]) if candidates else None


class AmbiguousLabels(HfVitError):
    """No one column stands out as the label."""


def read_labels(cells: Sequence[str], column: str) -> list[tuple[str, ...] | None]:
    """Each cell's labels. `;` and `|` always part labels; a comma or space does when it must."""
    values = {cell for cell in cells if cell.lower() not in MISSING}
    plural = names.column_key(column) in ("labels", "tags", "classes", "categories", "targets")
    pattern = r"[;|]"
    if values and all(value[0] + value[-1] == "[]" for value in values):
        pattern = r"[\[\],]"
    elif not any(re.search(pattern, value) for value in values):
        pattern = next((p for p in (",", r"\s+") if _parts_labels(values, p, plural)), pattern)

    def parts(value: str) -> tuple[str, ...]:
        pieces = (piece.strip() for piece in re.split(pattern, value))
        pieces = (piece.strip("'\"") if "[" in value else piece for piece in pieces)
        return tuple(
            dict.fromkeys(re.sub(r"^(\d+)\.0$", r"\1", piece) for piece in pieces if piece)
        )

    read = {value: parts(value) for value in values}
    empty = () if any(len(labels) > 1 for labels in read.values()) else None
    return [read.get(cell, empty) for cell in cells]


def _parts_labels(values: set[str], separator: str, plural: bool) -> bool:
    """Whether `cat dog` is two labels, while `hot dog` and `Carcinoma, invasive` are one each."""
    split = [[part.strip() for part in re.split(separator, value)] for value in values]
    parts = {part for pieces in split if len(pieces) > 1 for part in pieces}
    if not parts:
        return False
    vocabulary = {part for pieces in split for part in pieces}
    alone = len(parts & values) / len(parts)
    return alone == 1 or (plural and (alone > 0.5 or len(vocabulary) < len(values)))
