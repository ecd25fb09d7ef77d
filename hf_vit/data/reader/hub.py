"""A Hub data set, Parquet files, a `save_to_disk` folder or a `datasets` object, as examples."""

import glob
import io
import os
import random
import tempfile
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple

import datasets
from datasets.utils.file_utils import xopen

from hf_vit.console import progress
from hf_vit.data import names
from hf_vit.data.examples import DataOptions
from hf_vit.data.files import Skipped, scratch_folder
from hf_vit.data.hub_timeouts import cap_hub_timeouts
from hf_vit.data.reader import columns as roles
from hf_vit.data.reader.matching import Match
from hf_vit.data.reader.offers import Evidence, Offer, flag
from hf_vit.data.reader.read import Layout, Sources, read
from hf_vit.data.reader.tables import Table, text_columns
from hf_vit.errors import HfVitError

# A set in this many shards is sampled from some of them, in random order. One in fewer has to be
# passed over whole, as its classes may be sorted.
SHARDS_TO_SAMPLE = 100
ROWS_SEEN_FOR_ONE_TAKEN, FEWEST_ROWS_SEEN = 20, 20_000


class Cell(NamedTuple):
    """An image in a data set whose one column is left undecoded."""

    name: str
    images: Any
    row: int

    def stream(self) -> IO[bytes]:
        [image] = self.images[self.row].values()
        return _open(image)


def _open(image: dict[str, Any] | None) -> IO[bytes]:
    if image is None or not (image["bytes"] or image["path"]):
        return io.BytesIO()
    return io.BytesIO(image["bytes"]) if image["bytes"] else xopen(image["path"], "rb")


def load_parquet(files: Sequence[Path]) -> dict[str, datasets.Dataset]:
    by_split: dict[str, list[str]] = {}
    for file in files:
        split = names.split_mentioned(file.name) or names.split_named(file.parent.name) or "train"
        by_split.setdefault(split, []).append(glob.escape(str(file.resolve())))
    try:
        return {split: datasets.Dataset.from_parquet(paths) for split, paths in by_split.items()}
    except (ValueError, datasets.exceptions.DatasetGenerationError) as error:
        raise HfVitError(f"{files[0]} is not readable Parquet: {error}") from None


def load_saved(folder: Path) -> Any:
    try:
        return datasets.load_from_disk(str(folder))
    except (ValueError, OSError, KeyError) as error:
        raise HfVitError(f"{folder} is not a whole `save_to_disk` folder: {error}") from None


def from_frame(frame: Any) -> datasets.Dataset:
    """A DataFrame that holds the images themselves."""
    rows = datasets.Dataset.from_dict({str(n): cells.tolist() for n, cells in frame.items()})
    for name, kind in rows.features.items():
        if getattr(kind, "dtype", None) == "binary":
            rows = rows.cast_column(name, datasets.Image())
    return rows


def load_from_hub(name: str, options: DataOptions) -> dict[str, datasets.Dataset]:
    cap_hub_timeouts()
    try:
        splits = datasets.load_dataset(name, streaming=options.stream is not None)
    except (OSError, ValueError) as error:
        raise HfVitError(
            f"{name} is not a file or folder here, and did not load as a Hub data set: "
            + str(error).partition("\n")[0]
        ) from None
    if options.stream is None:
        return splits
    return {split: _sample(rows, options.stream, options) for split, rows in splits.items()}


def _sample(stream: Any, count: int, options: DataOptions) -> datasets.Dataset:
    """A reservoir sample. Its images are fetched once, into the temporary folder."""
    stream = stream if stream.features else stream._resolve_features()
    features, column = stream.features, _image_column(stream.features, options)
    stream, most = stream.reshard().decode(False), None
    if stream.num_shards >= SHARDS_TO_SAMPLE:
        stream = stream.shuffle(seed=0, buffer_size=1)
        most = max(ROWS_SEEN_FOR_ONE_TAKEN * count, FEWEST_ROWS_SEEN)
    folder, chance = tempfile.mkdtemp(dir=scratch_folder()), random.Random(0)
    kept: dict[int, dict[str, Any]] = {}

    def keep(place: int, row: dict[str, Any]) -> None:
        path = os.path.join(folder, str(place))
        with _open(row[column]) as image:
            Path(path).write_bytes(image.read())
        kept[place] = row | {column: {"bytes": None, "path": path}}

    for seen, row in enumerate(progress("Sampling", islice(stream, most))):
        place = seen if seen < count else chance.randrange(seen + 1)
        if place < count and row[column] and row[column]["bytes"]:
            keep(place, row)
        elif place < count:  # Only its address has come, and it may yet be replaced.
            kept[place] = row
    for place, row in progress("Fetching", list(kept.items())):
        if row[column] and not row[column]["path"].startswith(folder):
            keep(place, row)
    return datasets.Dataset.from_list(list(kept.values()), features=features)


def read_datasets(data: Any, options: DataOptions) -> Layout:
    parts = {"train": data} if isinstance(data, datasets.Dataset) else data
    if not isinstance(parts, dict) or not all(
        isinstance(rows, datasets.Dataset) for rows in parts.values()
    ):
        raise HfVitError(
            f"Data must be a path, a Hub id, a Dataset or a DataFrame, not {type(data).__name__}."
        )
    if options.labels is not None:
        raise HfVitError("--labels is for a folder or a zip of images. Use --label-column.")
    images, matches, splits, skipped = list[Cell](), [], dict[int, str](), []
    for name, rows in parts.items():
        split = names.split_named(str(name)) or ("train" if len(parts) == 1 else None)
        if split is None:
            why = f"is in the split {name!r}, which is not used"
            skipped += [Skipped(f"{name}/{row}", why) for row in range(len(rows))]
            continue
        rows, first = rows.with_format(None), len(images)
        column = _image_column(rows.features, options)
        undecoded = rows.select_columns(column).cast_column(column, datasets.Image(decode=False))
        images += [Cell(f"{name}/{row}", undecoded, row) for row in range(len(rows))]
        pairs = [(row, first + row) for row in range(len(rows))]
        matches.append(Match(_table(rows, str(name), column), None, pairs))
        splits |= dict.fromkeys(range(first, len(images)), split)
    own = Offer(
        "the data set's own",
        splits if len(parts) > 1 or "train" not in parts else {},
        Evidence.LIKELY,
    )
    layout = read(Sources(images, matches, None, own, lists_are_splits=False), options)
    layout.skipped += skipped
    return layout


def _image_column(features: Any, options: DataOptions) -> str:
    if options.image_column:
        if column := roles.find(features, options.image_column):
            return column
        raise HfVitError(
            f"--image-column: there is no column {options.image_column!r}, "
            f"only {', '.join(features)}."
        )
    holders = [
        name
        for name, kind in features.items()
        if isinstance(kind, datasets.Image) or (isinstance(kind, dict) and "bytes" in kind)
    ]
    paths = [n for n, kind in features.items() if "string" in str(getattr(kind, "dtype", ""))]
    candidates = holders or [name for name in paths if roles.is_file(name) and name != "id"]
    if len(candidates) > 1:
        candidates = [name for name in candidates if roles.is_file(name)] or candidates
    if len(candidates) != 1:
        shown = candidates or list(features)
        raise HfVitError(
            f"Cannot tell the image column among {', '.join(shown)}.\n"
            f"Choose with {' or '.join(flag('image-column', name) for name in shown[:4])}"
        )
    return candidates[0]


def _table(rows: Any, split: str, image_column: str) -> Table:
    """The columns that hold a value or a list of values: no images, and no nested records."""
    plain, classes = [], {}
    for name, kind in rows.features.items():
        item = getattr(kind, "feature", kind)
        is_value = isinstance(item, datasets.Value) and "binary" not in item.dtype
        is_embedding = item is not kind and is_value and "float" in item.dtype
        if isinstance(item, datasets.ClassLabel):
            classes[name] = item.names
        elif name == image_column or not is_value or (is_embedding and not roles.label_name(name)):
            continue
        plain.append(name)
    columns = text_columns(rows.select_columns(plain).to_dict()) if plain else {}
    return Table(f"the {split} split", columns, classes=classes)
