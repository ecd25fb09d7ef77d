"""DATA in any accepted form, as checked examples and an account of everything left out."""

import hashlib
import os
import re
import unicodedata
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hf_vit.console import progress
from hf_vit.data.examples import VALIDATION_SHARE, DataOptions, Example
from hf_vit.data.files import Skipped
from hf_vit.data.images import EXTENSIONS, UnreadableImage, decode
from hf_vit.data.local import read_local
from hf_vit.data.names import ACCEPTED_LAYOUTS, class_key, is_hub_id
from hf_vit.data.parallel import map_ahead
from hf_vit.data.sample import sample_examples
from hf_vit.data.splits import hold_out
from hf_vit.errors import HfVitError

MAX_VALIDATION_IMAGES = 5_000


@dataclass
class Catalog:
    name: str
    examples: list[Example]  # readable and labelled
    unlabelled: list[Example]  # readable; these are in `skipped` too
    skipped: list[Skipped]
    bit_depth: int | None
    made_validation: bool = False

    def split(self, *names: str) -> list[Example]:
        return [example for example in self.examples if example.split in names]

    @property
    def classes(self) -> list[str]:
        return classes_of(self.examples)

    @property
    def multi_label(self) -> bool:
        return any(len(example.labels or ()) != 1 for example in self.examples)

    def require_labels(self, at_least: int) -> None:
        classes = classes_of(self.split("train") or self.examples)
        if len(classes) >= at_least:
            return
        if classes:
            cause = f"has only one class, {classes[0]!r}, and at least two are needed"
        elif self.unlabelled:
            cause = f"has {len(self.unlabelled)} images but no labels"
        else:
            cause = "has no usable images"
        if faults := [s for s in self.skipped if not s.reason.startswith("has no label")]:
            cause += f" ({len(faults)} skipped: {faults[0].file} {faults[0].reason})"
        raise HfVitError(f"{self.name} {cause}.\n{ACCEPTED_LAYOUTS}")

    def ensure_validation(self, share: float = VALIDATION_SHARE, seed: int = 0) -> None:
        """Move some training images to validation, unless the data has its own."""
        train = self.split("train")
        if train and not self.split("validation"):
            self.made_validation = True
            share = min(share, MAX_VALIDATION_IMAGES / len(train))
            for example, held in zip(train, hold_out(train, share, seed), strict=True):
                example.split = "validation" if held else "train"


def classes_of(examples: list[Example]) -> list[str]:
    return sorted({label for example in examples for label in example.labels or ()})


def find_examples(data: Any, options: DataOptions) -> tuple[list[Example], list[Skipped]]:
    """List and label everything, and decode nothing."""
    if options.stream and (not is_hub_id(data) or os.path.exists(data)):
        raise HfVitError("--stream is for a data set on the Hub. Leave it out for this one.")
    shards = []
    if isinstance(data, str | os.PathLike):
        path = Path(data).expanduser()
        if path.exists():
            shards = [path] if path.suffix == ".parquet" else _parquet_files(path)
            if not shards:
                return read_local(path, options)
        elif data == "sample":
            return sample_examples(), []
        elif not is_hub_id(data):
            raise HfVitError(f"{data} does not exist. Name a folder, zip, CSV or Hub data set.")
    if options.labels:
        raise HfVitError("--labels is for a folder or a zip of images. Use --label-column.")
    from hf_vit.data import hub  # `datasets` is slow to import

    if shards:
        data = hub.load_parquet(shards)
    elif isinstance(data, str):
        data = hub.load_from_hub(data, options.stream)
    return hub.read_datasets(data, options), []


def _parquet_files(folder: Path) -> list[Path]:
    """The shards of a data set saved as Parquet: the folder holds them and no images."""
    shards = []
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        if any(os.path.splitext(name)[1].lower() in EXTENSIONS for name in files):
            return []
        shards += [Path(parent, name) for name in files if name.endswith(".parquet")]
    return sorted(shards)


def load_catalog(data: Any, options: DataOptions | None = None) -> Catalog:
    options = options or DataOptions()
    examples, skipped = find_examples(data, options)
    if options.group:
        _group_by_pattern(examples, options.group)
    to_check = [example for example in examples if example.problem is None]
    checks = progress("Checking images", map_ahead(_check, to_check, 32), len(to_check))
    bit_depth = max(filter(None, checks), default=None)
    readable = [example for example in to_check if example.problem is None]
    # No labels can be an answer in a multi-label task, but not for a whole split.
    with_labels = {example.split for example in readable if example.labels}
    labelled, unlabelled = [], []
    for example in readable:
        if example.labels is not None and example.split in with_labels:
            labelled.append(example)
        else:
            example.problem = "has no label"
            unlabelled.append(example)
    _unify_spellings(labelled)
    skipped += [Skipped(each.source.name, each.problem) for each in examples if each.problem]
    name = str(data) if isinstance(data, str | os.PathLike) else "The data set"
    return Catalog(name, labelled, unlabelled, sorted(skipped), bit_depth)


def _check(example: Example) -> int | None:
    """Decode and hash one image, and return the bit depth that it needs."""
    try:
        depth = decode(example.source, min_side=1).bit_depth
    except UnreadableImage as error:
        example.problem = error.reason
        return None
    with example.source.stream() as stream:
        example.digest = hashlib.file_digest(stream, "sha256").digest()[:16]  # type: ignore[call-overload]
    return depth if example.split != "test" else None


def _group_by_pattern(examples: list[Example], pattern: str) -> None:
    if any(example.group for example in examples):
        return  # It named a column.
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise HfVitError(f"--group {pattern!r} is not a regular expression: {error}.") from None
    for example in examples:
        if match := compiled.search(example.source.name):
            example.group = match[1] if compiled.groups else match[0]
    if examples and len({example.group for example in examples} - {None}) < 2:
        raise HfVitError(
            f"--group {pattern!r} is no column, and finds fewer than two groups in paths such as "
            rf"{examples[0].source.name}. Give a pattern like 'patient(\d+)'."
        )


def _unify_spellings(examples: list[Example]) -> None:
    """Give each class its commonest spelling, and one shared tuple to equal sets of labels."""
    counts = Counter(example.labels or () for example in examples)
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for labels, count in counts.items():
        for label in labels:
            spellings[class_key(label)][unicodedata.normalize("NFC", label).strip()] += count
    best = {key: seen.most_common(1)[0][0] for key, seen in spellings.items()}
    unified = {labels: tuple(sorted({best[class_key(x)] for x in labels})) for labels in counts}
    for example in examples:
        example.labels = unified[example.labels or ()]
