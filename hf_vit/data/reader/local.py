"""A folder, a zip, a table on disk or a DataFrame, as examples."""

import os
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from hf_vit.data.examples import DataOptions
from hf_vit.data.files import File, Listing, Skipped, is_zip, list_files
from hf_vit.data.images import EXTENSIONS
from hf_vit.data.names import ACCEPTED_LAYOUTS, split_mentioned
from hf_vit.data.own import OWN_OUTPUT, is_own_table
from hf_vit.data.reader import columns as roles
from hf_vit.data.reader.extras import find_extras
from hf_vit.data.reader.file_names import stem
from hf_vit.data.reader.finder import Finder
from hf_vit.data.reader.folders import Folders
from hf_vit.data.reader.matching import Match, match_tables, require_image_column
from hf_vit.data.reader.read import Layout, Sources, read
from hf_vit.data.reader.tables import (
    TABLE_EXTENSIONS,
    UNREAD_SPREADSHEETS,
    IsImage,
    Table,
    as_text,
    read_tables,
    read_text,
)
from hf_vit.errors import HfVitError

NAMES_SOUGHT = 20
_NO_TABLE = re.compile(r"submi|sample.?sub|^licen[cs]e|^readme", re.I)


def read_path(path: Path, options: DataOptions) -> Layout:
    if path.is_dir() or is_zip(path.name):
        return _read_listing(list_files(path), options)
    if path.suffix.lower() not in TABLE_EXTENSIONS + UNREAD_SPREADSHEETS:
        raise HfVitError(f"{path} is not a folder, a zip or a table.\n{ACCEPTED_LAYOUTS}")
    file = File(path.name, str(path))

    def tables(is_image: IsImage) -> list[Table]:
        return read_tables(file, is_image, options.image_column)

    return _read_lone_table(tables, path.parent, options)


def frame_table(frame: Any) -> Table:
    """A pandas DataFrame. An index that has a name is a column."""
    frame = frame.reset_index() if any(frame.index.names) else frame
    cells = frame.astype(object).where(frame.notna(), None)
    columns = {str(name): list(map(as_text, values)) for name, values in cells.items()}
    return Table("the DataFrame", columns)


def read_frame(frame: Any, options: DataOptions) -> Layout:
    """Its paths start from the current folder."""
    table = frame_table(frame)
    return _read_lone_table(lambda _: [table], Path(), options)


def _sources(images: Sequence[File]) -> tuple[Sources, Finder]:
    paths = [image.name for image in images]
    folders = Folders(paths)
    sources = Sources(images, [], folders, folders.splits())
    return sources, Finder(paths, sources.splits.values)


def _read_listing(listing: Listing, options: DataOptions) -> Layout:
    extras = find_extras(listing.images)
    sources, finder = _sources([file for n, file in enumerate(listing.images) if n not in extras])
    named, others = _named_table(options, listing, finder)
    tables, reasons = [*named], {}
    for file in _table_files(others, sources.images):
        try:
            found = read_tables(file, finder.knows, options.image_column)
        except HfVitError as error:
            promise = Table(file.name, {})
            is_promising = promise.is_called_labels or promise.is_called_metadata
            if is_promising or split_mentioned(promise.title) or "damaged" in str(error):
                sources.faults.append(str(error))
            reasons[file.name] = "is not a readable table"
            continue
        if any(is_own_table(table.columns) for table in found):
            reasons[file.name] = OWN_OUTPUT
        else:
            tables += found
    require_image_column(tables, options.image_column)
    sources.matches = match_tables(tables, finder, options.image_column)
    sources.chosen = _fullest(sources.matches[: len(named)])
    matched = {match.table.name for match in sources.matches if match.pairs}
    sources.faults += _unread_json([f for f in others if f.name not in matched], sources.images)
    layout = read(sources, options)
    layout.skipped += listing.skipped
    layout.skipped += [Skipped(listing.images[n].name, why) for n, why in extras.items()]
    used = {name.partition("#")[0] for name in layout.tables_used} | layout.tables_used
    layout.skipped += [
        Skipped(file.name, reasons.get(file.name) or _why_unused(file))
        for file in others
        if file.name not in used
    ]
    return layout


def _extension(file: File) -> str:
    return posixpath.splitext(file.name)[1].lower()


def _why_unused(file: File) -> str:
    if is_zip(file.name):
        return "is a zip that was left shut"
    is_table = _extension(file) in (".csv", ".tsv", ".xlsx", ".jsonl")
    return "is not a label table for these images" if is_table else "is not an image"


def _fullest(matches: list[Match]) -> Match | None:
    """Of a workbook's sheets, the one that says most of the images."""
    return max(matches, key=lambda match: (len(match.images), len(match.columns)), default=None)


def _named_table(
    options: DataOptions, listing: Listing, finder: Finder
) -> tuple[list[Table], list[File]]:
    """What `--labels` names, and the listing's other files."""
    if options.labels is None:
        return [], listing.others
    if not isinstance(options.labels, str | os.PathLike):
        return [frame_table(options.labels)], listing.others
    wanted = os.path.expanduser(options.labels)
    path, _, sheet = (wanted, "", "") if os.path.exists(wanted) else wanted.partition("#")
    if os.path.isfile(path):
        alike = (f for f in listing.others if _extension(f) == os.path.splitext(path)[1].lower())
        inside = (f for f in alike if not f.member and os.path.samefile(f.path, path))
        file = next(inside, File(os.path.basename(path), path))
    elif (found := next((f for f in listing.others if f.name == path), None)) is not None:
        file = found
    else:
        raise HfVitError(f"--labels {wanted}: there is no such file, here or in the data.")
    tables = read_tables(file, finder.knows, options.image_column)
    if sheet and not (tables := [table for table in tables if table.sheet == sheet]):
        raise HfVitError(f"--labels {wanted}: {file.name} has no sheet called {sheet!r}.")
    return tables, [other for other in listing.others if other != file]


def _table_files(others: list[File], images: Sequence[Any]) -> Iterator[File]:
    """Not the caption or the boxes that each image may have in a file of the same name."""
    candidates = [f for f in others if _extension(f) in TABLE_EXTENSIONS + UNREAD_SPREADSHEETS]
    stems = {stem(posixpath.basename(image.name)) for image in images} if candidates else set()
    for file in candidates:
        name = posixpath.basename(file.name)
        is_sidecar = _extension(file) in (".txt", ".json") and stems & {
            stem(name),
            stem(stem(name)),
        }
        has_a_title = split_mentioned(name) or Table(name, {}).is_called_labels
        is_lock = name.startswith("~$")  # of a workbook that is open
        if (has_a_title or not is_sidecar) and not is_lock and not _NO_TABLE.search(name):
            yield file


def _unread_json(files: list[File], images: Sequence[Any]) -> Iterator[str]:
    """Nested JSON, such as COCO's, that names most of the images."""
    spread = images[:: max(1, len(images) // NAMES_SOUGHT)]
    sought = [posixpath.basename(image.name) for image in spread]
    for file in _table_files([file for file in files if _extension(file) == ".json"], images):
        text = read_text(file)
        if 2 * sum(name in text for name in sought) > len(sought):
            yield (
                f"{file.name} names most of the images, but is nested. For its labels, save it as "
                "a table with one row for each image."
            )


def _read_lone_table(
    load: Callable[[IsImage], list[Table]], folder: Path, options: DataOptions
) -> Layout:
    """The images that a table names, by their paths or else from anywhere below its folder."""
    if options.labels is not None:
        raise HfVitError("DATA is a table itself. With --labels, name the images' folder.")

    def locate(cell: str) -> File | None:
        name = cell.replace("\\", "/")
        path = os.path.join(folder, os.path.expanduser(name))
        return File(name, path) if cell and os.path.isfile(path) else None

    tables = load(lambda cell: locate(cell) is not None)
    paths = _column_of_paths(tables, locate, options.image_column)
    found = {cell: locate(cell) for cell in paths if cell}
    images = sorted(set(filter(None, found.values())))
    if not found or not all(found.values()):
        outside = [
            file for file in images if os.path.isabs(file.name) or file.name.startswith("..")
        ]
        is_elsewhere = len(outside) == len(images) > 0
        images = outside + ([] if is_elsewhere else list_files(folder).images)
        finder = _sources(images)[1]
        tables = load(finder.knows)
        match = _fullest(match_tables(tables, finder, options.image_column))
        if match and not match.pairs:
            _refuse_pixel_table(match.table)
        images = [images[n] for n in sorted(match.images if match else ())]
    require_image_column(tables, options.image_column)
    sources, finder = _sources(images)
    sources.matches = match_tables(tables, finder, options.image_column)
    sources.chosen, sources.lists_are_splits = _fullest(sources.matches), len(tables) > 1
    if sources.chosen is None:
        raise HfVitError(f"The table is empty.\n{ACCEPTED_LAYOUTS}")
    return read(sources, options)


def _column_of_paths(
    tables: list[Table], locate: Callable[[str], File | None], image_column: str | None
) -> list[str]:
    cells = []
    for table in tables:
        chosen = image_column and roles.find(table.columns, image_column)
        for name in [chosen] if chosen else table.columns:
            if any(map(locate, table.columns[name][:NAMES_SOUGHT])):
                cells += table.columns[name]
                break
    return cells


def _refuse_pixel_table(table: Table) -> None:
    first_row = " ".join(cells[0] for cells in table.columns.values())
    has_names = any(extension in first_row.lower() for extension in EXTENSIONS)
    if len(re.findall(r"\d+", first_row)) >= 64 and not has_names:
        raise HfVitError(
            f"{table.name} holds pixel values, and names no image files. Save each row as an "
            "image, or pass the images in a `datasets.Dataset`."
        )
