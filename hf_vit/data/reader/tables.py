"""A table as people save and type it, as columns of text."""

import csv
import io
import json
import posixpath
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from hf_vit.data.files import File
from hf_vit.data.images import EXTENSIONS
from hf_vit.data.names import words
from hf_vit.data.reader import columns as roles
from hf_vit.errors import HfVitError

TEXT_TABLES = (".csv", ".tsv", ".txt", ".lst")
TABLE_EXTENSIONS = (*TEXT_TABLES, ".jsonl", ".json", ".xlsx", ".parquet")
UNREAD_SPREADSHEETS = (".xls", ".ods", ".numbers")
SEPARATORS = ",;\t|"
MAX_TITLE_ROWS, MAX_NESTING = 30, 8
_EXTENSION = "|".join(map(re.escape, sorted(EXTENSIONS)))
_NAME_WITH_SPACES = re.compile(rf"(\d+ +(?=\S*/))?(.*?(?:{_EXTENSION}))(?: +(.*))?", re.I)
_NOT_SPACE = re.compile(r"\S")

Rows = list[list[str]]
IsImage = Callable[[str], bool]


@dataclass(eq=False)
class Table:
    name: str  # its place in the data set
    columns: dict[str, list[str]]
    location: str = ""  # as an option names it
    has_header: bool = True
    classes: dict[str, Sequence[str]] = field(default_factory=dict)  # of each ClassLabel column
    fault: str | None = None  # why its cells cannot be trusted
    sheet: str = ""  # of a workbook

    @property
    def title(self) -> str:
        """Its name, without folders and extension."""
        name, _, sheet = posixpath.basename(self.name).partition("#")
        return f"{posixpath.splitext(name)[0]} {sheet}".strip()

    @property
    def is_called_labels(self) -> bool:
        title = "_".join(words(self.title))
        return bool(re.search(r"label|annotation|ground_?truth|_classes|^train(ing)?$", title))

    @property
    def is_called_metadata(self) -> bool:
        return "metadata" in self.title.lower()

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))


def as_text(value: Any) -> str:
    """A cell of a typed table. A list keeps its brackets."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict) or (
        isinstance(value, list) and any(isinstance(v, dict) for v in value)
    ):
        value = _gist(value)
    if value is None or (isinstance(value, float) and value != value):
        return ""
    if isinstance(value, list | tuple | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def _gist(nested: Any) -> Any:
    """Of a labelling tool's record: the classes that were chosen in it, or else its one value."""
    if labels := list(_chosen_classes(nested)):
        return labels[0] if len(labels) == 1 else ";".join(labels)
    values = list(nested.values()) if isinstance(nested, dict) else []
    return values[0] if len(values) == 1 and not isinstance(values[0], dict) else None


def _chosen_classes(nested: Any, depth: int = 0) -> Iterator[str]:
    is_record = isinstance(nested, dict)
    if depth < MAX_NESTING and (is_record or isinstance(nested, list)):
        for name, value in nested.items() if is_record else enumerate(nested):
            if name in ("choices", "label", "labels") and isinstance(value, str | list):
                yield from map(str, [value] if isinstance(value, str) else value)
            else:
                yield from _chosen_classes(value, depth + 1)


def _unnested(cell: str) -> str:
    if cell.startswith(("{", "[{")):
        with suppress(ValueError, RecursionError):
            return as_text(json.loads(cell))
    return cell


def text_columns(columns: Mapping[Any, Iterable[Any]]) -> dict[str, list[str]]:
    texts = {str(name): list(map(as_text, cells)) for name, cells in columns.items()}
    return {name: cells for name, cells in texts.items() if any(cells) or roles.label_name(name)}


def read_text(file: File) -> str:
    """UTF-8, or what Excel writes: UTF-16 with a byte-order mark, or Windows-1252."""
    from bs4 import UnicodeDammit

    with file.stream() as stream:
        return UnicodeDammit(stream.read(), user_encodings=["utf-8", "cp1252"]).unicode_markup or ""


def read_tables(file: File, is_image: IsImage, image_column: str | None) -> list[Table]:
    """One table, or one for each sheet. `is_image` tells whether a cell names one of the images."""
    extension = posixpath.splitext(file.name)[1].lower()
    location = file.name if file.member else file.path
    if extension in UNREAD_SPREADSHEETS:
        raise HfVitError(f"{file.name} cannot be read. Save it as .xlsx or CSV.")
    try:
        if extension in (".json", ".jsonl", ".parquet"):
            return [Table(file.name, text_columns(_records(file, extension, is_image)), location)]
        sheets = (
            _sheets(file) if extension == ".xlsx" else {"": text_rows(read_text(file), is_image)}
        )
    except MemoryError:
        raise
    except HfVitError as error:
        raise HfVitError(f"{file.name} {error}.") from None
    except Exception as error:  # Parsers report damage with errors of every type.
        detail = getattr(error, "strerror", None) or error
        raise HfVitError(f"{file.name} is not a readable table: {detail}.") from None
    tables = []
    for sheet, rows in sheets.items():
        suffix = f"#{sheet}" if len(sheets) > 1 else ""
        tables.append(Table(file.name + suffix, {}, location + suffix, sheet=sheet))
        _fill(tables[-1], rows, is_image, image_column)
    return tables


def _lists_files(mapping: dict[str, Any], is_image: IsImage) -> bool:
    firsts = [each[0] if isinstance(each, list) and each else None for each in mapping.values()]
    return all(isinstance(first, str) for first in firsts) and any(map(is_image, map(str, firsts)))


def _json_values(text: str) -> Iterator[Any]:
    """One value or many: `datasets` and pandas write JSON lines under any extension."""
    decoder, end = json.JSONDecoder(), 0
    while start := _NOT_SPACE.search(text, end):
        value, end = decoder.raw_decode(text, start.start())
        yield value


def _records(file: File, extension: str, is_image: IsImage) -> dict[str, list[Any]]:
    if extension == ".parquet":
        import pyarrow.parquet

        with file.stream() as stream:
            return pyarrow.parquet.read_table(stream).to_pydict()
    records: Any = list(_json_values(read_text(file)))
    if len(records) == 1 and (extension == ".json" or isinstance(records[0], list)):
        [records] = records
    if isinstance(records, dict) and _lists_files(records, is_image):  # {"cat": ["1.jpg"]}
        records = [{"file": name, "label": label} for label in records for name in records[label]]
    elif isinstance(records, dict):  # {"1.jpg": "cat"}
        records = [
            {"file": name, **(value if isinstance(value, dict) else {"label": value})}
            for name, value in records.items()
        ]
    if not isinstance(records, list) or not all(isinstance(each, dict) for each in records):
        raise HfVitError("is not a list of records")
    names = dict.fromkeys(name for record in records for name in record)
    if len(names) > roles.MOST_COLUMNS:
        raise HfVitError(f"has more than the limit of {roles.MOST_COLUMNS:,} columns")
    return {name: [record.get(name) for record in records] for name in names}


def _sheets(file: File) -> dict[str, Rows]:
    from openpyxl import load_workbook

    with file.stream() as stream:
        book = load_workbook(stream, read_only=True, data_only=True)
        sheets = {}
        for sheet in book:
            sheet.reset_dimensions()  # Many programs write wrong ones.
            rows = (list(map(as_text, row)) for row in sheet.iter_rows(values_only=True))
            sheets[sheet.title] = list(filter(any, rows))
    return {name: rows for name, rows in sheets.items() if rows}


def text_rows(text: str, is_image: IsImage = lambda cell: False) -> Rows:
    text = re.sub(r"\Asep=.\s*\n", "", text)

    def parse(text: str, separator: str) -> Rows:
        reader = csv.reader(io.StringIO(text, None), delimiter=separator, skipinitialspace=True)
        return list(filter(any, ([cell.strip() for cell in row] for row in reader)))

    def fitness(separator: str) -> tuple[int, int]:
        """Rows as wide as most are. The header counts, so `;` inside labels loses to `,`."""
        widths = Counter(len(row) for row in parse(text[:50_000], separator) if len(row) > 1)
        width, rows = widths.most_common(1)[0] if widths else (0, 0)
        return rows, width

    separator = max(SEPARATORS, key=fitness)
    top = [line.strip() for line in text[:50_000].splitlines() if line.strip()]
    after_name = Counter(re.findall(rf"(?im)(?:{_EXTENSION})( +(?=[^\s,;|])|)", text[:50_000]))
    has_space_after_names = 2 * (after_name.total() - after_name[""]) > max(
        len(top), after_name[""]
    )
    is_rare = 2 * sum(separator in line for line in top) <= len(top)
    if is_rare or (has_space_after_names and separator not in top[0].partition(" ")[0]):
        return list(
            _spaced_rows([line.strip() for line in text.splitlines() if line.strip()], is_image)
        )
    return parse(text, separator)


def _spaced_rows(lines: list[str], is_image: IsImage) -> Iterator[list[str]]:
    """`images/my cat.jpg 3`. Where rows differ in length, all after the name is one cell."""
    rows = []
    for line in (line for line in lines if not line.startswith("#")):
        match = _NAME_WITH_SPACES.fullmatch(line)
        if match and " " in match[2] and (is_image(match[2]) or not is_image(match[2].split()[-1])):
            rows.append([*(match[1] or "").split(), match[2], *(match[3] or "").split()])
        else:
            rows.append(line.split())
    is_ragged = len({len(row) for row in rows[2:]}) > 1  # past a count and a header
    for row in rows:
        yield [row[0], " ".join(row[1:])] if is_ragged else row


def _header_place(top: Rows, is_image: IsImage, image_column: str | None) -> tuple[int | None, int]:
    """The header's row, if there is one, and the first row of data. A title may stand above."""

    def is_file_heading(cell: str) -> bool:
        return roles.is_file(cell) or roles.key(cell) == roles.key(image_column or "file")

    def names_an_image(row: list[str]) -> bool:
        if len(row) == 1 < len(top[-1]):  # a title, or the number of rows
            return False
        # A header stays one even beside a file called image.jpg or label.png.
        return any(is_image(c) and not is_file_heading(c) and not roles.is_usual(c) for c in row)

    start = next((n for n, row in enumerate(top) if names_an_image(row)), None)
    above = top if start is None else top[:start]
    named = [n for n, row in enumerate(above) if any(map(is_file_heading, row))]
    usual = [n for n, row in enumerate(above) if any(map(roles.is_usual, row))]
    # Rows whose images are absent may stand above the first that is found.
    wide = [n for n, row in enumerate(above) if sum(map(bool, row)) > 1 and not _is_data(row)]
    candidates = [n for n in named if n in wide] or [n for n in usual if n in wide] or named or wide
    if start is None and not named and not usual and len(candidates) > 1:
        candidates = [] if _is_data(top[candidates[0]]) else candidates
    if not candidates:
        return None, next((n for n, row in enumerate(above) if _is_data(row)), start or 0)
    place = candidates[0] if start is None else candidates[-1]
    return place, place + 1


def _is_data(row: list[str]) -> bool:
    cells = list(filter(None, row))
    is_numbers = len(cells) > 1 and all(re.search(r"\d", cell) for cell in cells[:2])
    return is_numbers or any(posixpath.splitext(cell)[1].lower() in EXTENSIONS for cell in cells)


def _fill(table: Table, rows: Rows, is_image: IsImage, image_column: str | None) -> None:
    """Repeated headers are dropped, and so are empty columns unless they are for labels."""
    place, start = _header_place(rows[:MAX_TITLE_ROWS], is_image, image_column)
    header = [] if place is None else rows[place]
    table.has_header = bool(header)
    body = [row for row in rows[start:] if row != header]
    is_unnamed = header and not any(map(roles.is_file, header))
    if is_unnamed and all(len(row) == len(header) + 1 for row in body):
        header = ["", *header]  # R leaves the column of row names without a heading.
    width = max(map(len, [header, *body])) if body else 0
    if width > roles.MOST_COLUMNS:
        raise HfVitError(f"{table.name} has more than the limit of {roles.MOST_COLUMNS:,} columns.")
    for index in range(width):
        cells = [row[index] if index < len(row) else "" for row in body]
        name = header[index] if index < len(header) else ""
        if not any(cells) and (not roles.label_name(name) or header.count(name) > 1):
            continue
        if header and index >= len(header):
            row = next(row for row in body if any(row[index:]))
            table.fault = (
                f"{table.name}: the row of {row[0]!r} has more cells than the header. "
                "Put text with commas in quotes, and several labels in one cell, as cat;dog."
            )
        elif name in table.columns:
            table.fault = f"{table.name} has two columns called {name!r}. Rename one."
        else:
            table.columns[name or f"column {index + 1}"] = list(map(_unnested, cells))
