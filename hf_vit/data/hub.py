"""A Hub data set, Parquet files or a `datasets` object, as examples."""

import glob
import io
from collections.abc import Sequence
from itertools import compress
from pathlib import Path
from typing import IO, Any, NamedTuple

import datasets
from datasets.utils.file_utils import xopen

from hf_vit.data import names
from hf_vit.data.examples import DataOptions, Example
from hf_vit.data.tables import group_column, read_labels, read_splits, without_label
from hf_vit.errors import HfVitError


class Cell(NamedTuple):
    """An image in a data set whose one column is left undecoded."""

    name: str
    images: Any
    row: int

    def stream(self) -> IO[bytes]:
        [image] = self.images[self.row].values()
        if image is None:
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


def load_from_hub(name: str, stream: int | None) -> dict[str, datasets.Dataset]:
    try:
        splits = datasets.load_dataset(name, streaming=stream is not None)
    except (OSError, ValueError) as error:
        raise HfVitError(
            f"{name} is not a file or folder here, and did not load as a Hub data set: "
            + str(error).partition("\n")[0]
        ) from None
    if stream is None:
        return splits
    # Spooled to the `datasets` cache, since training passes over them more than once.
    return {
        split: datasets.Dataset.from_generator(
            rows.decode(False).shuffle(seed=0, buffer_size=stream).take(stream).__iter__,
            features=rows.features,
        )
        for split, rows in splits.items()
    }


def read_datasets(data: Any, options: DataOptions) -> list[Example]:
    splits = {"train": data} if isinstance(data, datasets.Dataset) else data
    if not isinstance(splits, dict) or not all(
        isinstance(rows, datasets.Dataset) for rows in splits.values()
    ):
        raise HfVitError(f"Data must be a path, a Hub id or a Dataset, not {type(data).__name__}.")
    examples = []
    for name, rows in splits.items():
        split = names.split_named(str(name)) or ("train" if len(splits) == 1 else None)
        for example in _read_split(rows.with_format(None), str(name), split or "train", options):
            example.problem = None if split else f"is in the split {name!r}, which is not used"
            examples.append(example)
    return examples


def _only(candidates: list[str], what: str, columns: list[str]) -> str:
    if len(candidates) != 1:
        raise HfVitError(
            f"Cannot tell the {what} column among {', '.join(candidates or columns)}. "
            f"Choose with --{what}-column."
        )
    return candidates[0]


def _read_split(rows: Any, name: str, split: str, options: DataOptions) -> list[Example]:
    columns, features = rows.column_names, rows.features

    def values(column: str) -> list[Any]:
        return rows.select_columns(column).to_dict()[column]

    def texts(column: str) -> list[str]:
        return ["" if value is None else str(value).strip() for value in values(column)]

    def class_names(column: str) -> list[str] | None:
        return getattr(getattr(features[column], "feature", features[column]), "names", None)

    image = names.find_column(columns, [], options.image_column, "--image-column") or _only(
        [
            column
            for column, kind in features.items()
            if isinstance(kind, datasets.Image) or (isinstance(kind, dict) and "bytes" in kind)
        ],
        "image",
        columns,
    )
    others = without_label(columns, options.label_column)
    group = group_column(others, options.group)
    split_column = names.find_column(others, names.SPLIT_COLUMNS)
    rest = [column for column in columns if column not in (image, group, split_column)]
    typed = [] if options.label_column else [column for column in rest if class_names(column)]
    # A test split often has no label column at all.
    is_bare = (
        split == "test"
        and not typed
        and (others == columns if options.label_column else not names.label_columns(rest, None))
    )
    labels: list[tuple[str, ...] | None] = [None] * len(rows)
    if rest and not is_bare:
        named = names.label_columns(typed or rest, options.label_column)
        label = _only(named or typed or rest, "label", columns)
        known = class_names(label)
        if known or hasattr(features[label], "feature"):
            labels = _named(values(label), known)
        else:
            labels = read_labels(texts(label), label)
    groups = texts(group) if group else [""] * len(rows)
    splits = read_splits(texts(split_column), name) if split_column else [None] * len(rows)
    images = rows.select_columns(image).cast_column(image, datasets.Image(decode=False))
    return [
        Example(Cell(f"{name}/{n}", images, n), labels[n], splits[n] or split, groups[n] or None)
        for n in range(len(rows))
    ]


def _named(values: list[Any], known: list[str] | None) -> list[tuple[str, ...] | None]:
    """From a class id each, a list of them, or a list with a 0 or 1 for every class."""
    # Data sets hide their test labels as -1.
    rows = [None if v in (None, -1) else v if isinstance(v, list) else [v] for v in values]
    given = [row for row in rows if row is not None]
    width = len(given[0]) if given else 0
    if width > 1 and all(len(row) == width and set(row) <= {0, 1} for row in given):
        rows = [row and list(compress(range(width), row)) for row in rows]
        known = known if known and len(known) == width else None
    return [
        None if row is None else tuple(known[each] if known else str(each) for each in row)
        for row in rows
    ]
