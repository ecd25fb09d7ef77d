"""Reading a label table as people save and type them."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import compress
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
    label_column: str | None
    columns: dict[str, list[str]]  # those that could be the label, and their cells


def read_table(
    file: File,
    options: DataOptions,
    is_image: Callable[[str], bool],
    guess: bool,
    earlier: Sequence[str] = (),
) -> Table:
    """
    Args:
        is_image: Tells whether a cell names one of the images.
        guess: Take the one column that is left for the label, whatever it is called.
        earlier: The training table's label cells. A small table may not show how labels are parted.
    """
    columns = _columns(file, _cells(file), options, is_image)
    files = columns.pop(_image_column(file.name, columns, options, is_image))
    others = without_label(list(columns), options.label_column)
    group = group_column(others, options.group)
    split = names.find_column(others, names.SPLIT_COLUMNS)
    groups = columns.pop(group) if group else [""] * len(files)
    splits = read_splits(columns.pop(split), file.name) if split else [None] * len(files)
    if len(set(columns.get("column 1", ""))) == len(files) > 2:
        del columns["column 1"]  # the row numbers that pandas leaves behind
    label, labels = _labels(file.name, columns, options.label_column, guess, earlier)
    rows = zip(files, labels or [None] * len(files), splits, groups, strict=True)
    return Table([Row(*row[:3], row[3] or None) for row in rows if row[0]], label, columns)


def without_label(columns: list[str], label: str | None) -> list[str]:
    return [each for each in columns if names.column_key(each) != names.column_key(label or "")]


def group_column(columns: Sequence[str], chosen: str | None) -> str | None:
    """`--group` may name a column. If it doesn't, it is a pattern and no column counts."""
    usual = names.GROUP_COLUMNS if chosen is None else [names.column_key(chosen)]
    return names.find_column(columns, usual)


def read_splits(cells: Sequence[str], where: str) -> list[str | None]:
    splits = {cell: names.split_named(cell) for cell in set(cells)}
    unknown = sorted(cell for cell, split in splits.items() if cell and not split)
    if unknown:
        raise HfVitError(
            f"{where}: the split {unknown[0]!r} is not train, validation or test. "
            "Use those words, or rename the column."
        )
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
    # A header stays one even beside a file called image.jpg or label.png.
    titles = {*known, "label", *names.LABEL_COLUMNS, *names.GROUP_COLUMNS, *names.SPLIT_COLUMNS}
    cells_by_row = ([cell for cell in row if names.column_key(cell) not in titles] for row in top)
    start = next((n for n, row in enumerate(cells_by_row) if any(map(is_image, row))), len(top))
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
    where: str, columns: dict[str, list[str]], options: DataOptions, is_image: Callable[[str], bool]
) -> str:
    """Row numbers name images too, when the images are numbered."""
    if chosen := names.find_column(list(columns), [], options.image_column, "--image-column"):
        return chosen
    found = {name: sum(map(is_image, set(cells[:500]))) for name, cells in columns.items()}
    if not any(found.values()):
        return names.find_column(list(columns), names.FILE_COLUMNS) or next(iter(columns))
    fitting = [name for name in columns if found[name] >= 0.8 * max(found.values())]
    for prefers in (
        lambda name: not columns[name][0].isdigit(),
        lambda name: name != "column 1",
        lambda name: re.search("id$|im(g|age)|photo|pic|file|path", name.lower()) is not None,
        lambda name: not names.label_columns([name], None),
    ):
        fitting = list(filter(prefers, fitting)) or fitting
    numbers = [name for name in fitting if columns[name][0].isdigit()]
    if len({tuple(columns[name]) for name in numbers}) > 1:
        raise HfVitError(
            f"{where}: the image could be in {', '.join(numbers)}. Choose with --image-column."
        )
    return max(fitting, key=found.__getitem__)


def _labels(
    where: str,
    columns: dict[str, list[str]],
    chosen: str | None,
    guess: bool,
    earlier: Sequence[str],
) -> tuple[str | None, list[tuple[str, ...] | None] | None]:
    if chosen and len(without_label(list(columns), chosen)) == len(columns):
        return None, None  # as in Kaggle's test.csv
    candidates = names.label_columns(list(columns), chosen)
    flags = {
        "0": False,
        "1": True,
        "0.0": False,
        "1.0": True,
        "false": False,
        "true": True,
        "": False,
    }
    is_flags = all(cell.lower() in flags for cells in columns.values() for cell in cells)
    if not candidates and len(columns) > 1 and is_flags:
        return ", ".join(columns), [
            tuple(compress(columns, (flags[cell.lower()] for cell in row))) if any(row) else None
            for row in zip(*columns.values(), strict=True)
        ]
    candidates = candidates or (list(columns) if guess else [])
    if len(candidates) > 1:
        raise HfVitError(
            f"{where}: the label could be in {', '.join(candidates)}. Choose with --label-column."
        )
    if not candidates:
        return None, None
    column = candidates[0]
    return column, read_labels([*earlier, *columns[column]], column)[len(earlier) :]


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
    return [read.get(cell) if cell else empty for cell in cells]


def _parts_labels(values: set[str], separator: str, plural: bool) -> bool:
    """Whether `cat dog` is two labels, while `hot dog` and `Carcinoma, invasive` are one each."""
    split = [[part.strip() for part in re.split(separator, value)] for value in values]
    parts = {part for pieces in split if len(pieces) > 1 for part in pieces}
    if not parts:
        return False
    vocabulary = {part for pieces in split for part in pieces}
    alone = len(parts & values) / len(parts)
    # Tags combine freely, in any number. `ace of clubs` and its kin always have three words.
    combine = len(vocabulary) < len(values) and (alone > 0 or len(set(map(len, split))) > 2)
    return alone == 1 or (plural and (alone > 0.5 or combine))
