"""DATA in any accepted form, as checked examples and an account of everything left out."""

import os
import sys
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from hf_vit.data.checking import Processes, check_images
from hf_vit.data.examples import VALIDATION_SHARE, DataOptions, Example
from hf_vit.data.files import File, Skipped
from hf_vit.data.images import EXTENSIONS
from hf_vit.data.names import ACCEPTED_LAYOUTS, class_key, in_natural_order, is_hub_id
from hf_vit.data.own import is_own_folder
from hf_vit.data.reader.local import read_frame, read_path
from hf_vit.data.reader.read import Layout
from hf_vit.data.sample import sample_examples
from hf_vit.data.scaling import Scaling, parse_channels
from hf_vit.data.slides.bags import Bag, gathered
from hf_vit.data.slides.expanding import expand
from hf_vit.data.slides.formats import are_slides
from hf_vit.data.slides.tiling import Scale
from hf_vit.data.splits import hold_out
from hf_vit.errors import HfVitError

MAX_VALIDATION_IMAGES = 5_000
NO_LABEL = ("has no label", "lies beside the folders")  # how those problems begin


@dataclass
class Catalog:
    name: str
    examples: list[Example]  # readable and labelled
    unlabelled: list[Example]  # readable; these are in `skipped` too
    skipped: list[Skipped]
    scaling: Scaling
    read_as: dict[str, str]  # where the labels, groups and splits came from
    warnings: list[str] = field(default_factory=list)
    class_order: tuple[str, ...] = ()  # where the data states one
    made_validation: bool = False
    # From `hf-vit teach`: images labelled by a model's suggestion, which are not in `examples`,
    # and the digests of all that it has kept out of those.
    accepted: list[Example] = field(default_factory=list)
    withdrawn: set[bytes] = field(default_factory=set)
    reviewed: list[Example] = field(default_factory=list)  # relabelled there, or left out
    passed_over: list[Example] = field(default_factory=list)  # unchecked, for want of a label
    scale: Scale = field(default_factory=Scale)  # of the tiles, if slides were cut

    def split(self, *names: str) -> list[Example]:
        return [example for example in self.examples if example.split in names]

    def classes(self, *splits: str) -> list[str]:
        """Those of some splits or of all, in the order of a model's logits."""
        place = {name: index for index, name in enumerate(self.class_order)}
        names = classes_of(self.split(*splits) if splits else self.examples)
        return sorted(names, key=lambda name: place.get(name, len(place)))

    @property
    def has_bags(self) -> bool:
        return any(isinstance(example.source, Bag) for example in self.examples[:1])

    @property
    def multi_label(self) -> bool:
        return any(len(example.labels or ()) != 1 for example in self.examples)

    def respell(self, spelling: dict[str, str]) -> None:
        """`spelling` has names by their `class_key`."""
        examples = self.examples + self.accepted
        respelt = {
            labels: tuple(spelling.get(class_key(label), label) for label in labels)
            for labels in {example.labels or () for example in examples}
        }
        for example in examples:
            example.labels = respelt[example.labels or ()]

    def require_labels(self, at_least: int) -> None:
        classes = self.classes("train") or self.classes()
        if len(classes) >= at_least:
            return
        if classes:
            cause = f"has only one class, {classes[0]!r}, and at least two are needed"
        elif self.unlabelled:
            cause = f"has {len(self.unlabelled)} images but no labels"
        else:
            cause = "has no usable images"
        if faults := [s for s in self.skipped if not s.reason.startswith("has no label")]:
            commonest = Counter(fault.reason for fault in faults).most_common(1)[0][0]
            file = next(fault.file for fault in faults if fault.reason == commonest)
            cause += f" ({len(faults)} skipped: {file} {commonest})"
        raise HfVitError(f"{self.name} {cause}.\n{[*self.warnings, ACCEPTED_LAYOUTS][0]}")

    def ensure_validation(
        self, share: float = VALIDATION_SHARE, seed: int = 0, seen: Collection[bytes] = ()
    ) -> None:
        """Move some training images to validation, unless the data has its own.

        Those whose digests a model has `seen` stay. A second call draws them anew.
        """
        for example in self.split("validation") if self.made_validation else ():
            example.split = "train"
        train = self.split("train")
        if train and not self.split("validation"):
            self.made_validation = True
            share = min(share, MAX_VALIDATION_IMAGES / len(train))
            unseen = sum(example.digest not in seen for example in train)
            share = min(0.5, share * len(train) / max(1, unseen))
            for example, held in zip(train, hold_out(train, share, seed, seen), strict=True):
                example.split = "validation" if held else "train"


def classes_of(examples: list[Example]) -> list[str]:
    return in_natural_order({label for example in examples for label in example.labels or ()})


def find_examples(data: Any, options: DataOptions) -> Layout:
    """List and label everything, and decode next to nothing."""
    if options.stream and (not is_hub_id(data) or os.path.exists(data)):
        raise HfVitError("--stream is for a data set on the Hub. Leave it out for this one.")
    if _is_frame(data) and not _holds_images(data):
        return read_frame(data, options)
    if not isinstance(data, str | os.PathLike):
        return _read_with_datasets(data, options)
    path = Path(data).expanduser()
    if path.exists():
        if _is_saved_dataset(path) or _parquet_files(path):
            return _read_with_datasets(path, options)
        return read_path(path, options)
    if data == "sample":
        read_as = {
            "labels": "the digits",
            "groups": "none were found",
            "splits": "the sample's own",
        }
        return Layout(sample_examples(), read_as)
    if not is_hub_id(data):
        raise HfVitError(f"{data} does not exist. Name a folder, zip, table or Hub data set.")
    return _read_with_datasets(data, options)


def _read_with_datasets(data: Any, options: DataOptions) -> Layout:
    from hf_vit.data.reader import hub  # `datasets` is slow to import

    if isinstance(data, Path):
        is_saved = _is_saved_dataset(data)
        data = hub.load_saved(data) if is_saved else hub.load_parquet(_parquet_files(data))
    elif isinstance(data, str):
        data = hub.load_from_hub(data, options)
    elif _is_frame(data):
        data = hub.from_frame(data)
    return hub.read_datasets(data, options)


def _is_frame(data: object) -> bool:
    return "pandas" in sys.modules and isinstance(data, sys.modules["pandas"].DataFrame)


def _holds_images(frame: Any) -> bool:
    """As opposed to their paths."""
    cells = frame.iloc[0] if len(frame) else ()
    return any(isinstance(cell, bytes | dict) or hasattr(cell, "getbands") for cell in cells)


def _is_saved_dataset(folder: Path) -> bool:
    is_one = (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    return is_one or (folder / "dataset_dict.json").is_file()


def _parquet_files(path: Path) -> list[Path]:
    """The shards of a data set saved as Parquet: the folder holds them and no images."""
    shards = [path] if path.suffix == ".parquet" and path.is_file() else []
    for parent, folders, files in os.walk(path):
        if parent != str(path) and is_own_folder(os.path.basename(parent), files + folders):
            folders.clear()
            continue
        folders[:] = [name for name in folders if not name.startswith(".")]
        if any(os.path.splitext(name)[1].lower() in EXTENSIONS for name in files):
            return []
        shards += [Path(parent, name) for name in files if name.endswith(".parquet")]
    return sorted(shards)


def load_catalog(
    data: Any,
    options: DataOptions | None = None,
    scaling: Scaling | None = None,
    needs_labels: bool = False,
    already_checked: set[bytes] | None = None,
    scale: Scale | None = None,
    processes: Processes | None = None,
) -> Catalog:
    """`scaling` and `scale` are those of a model that will read the images."""
    options, scaling = options or DataOptions(), scaling or Scaling()
    if channels := parse_channels(options.channels):
        if scaling.channels not in (None, channels):
            raise HfVitError(f"--channels: the model reads {','.join(map(str, scaling.channels))}.")
        scaling = replace(scaling, channels=channels)
    layout = find_examples(data, options)
    name = str(data) if isinstance(data, str | os.PathLike) else "The data set"
    has_slides = are_slides([e.source for e in layout.examples if isinstance(e.source, File)])
    if options.tile and not has_slides:
        raise HfVitError(f"--tile is for slides, and {name} has ordinary images.")
    scale = expand(layout, options, scale or Scale()) if has_slides else Scale()
    if needs_labels and layout.question:
        raise HfVitError(f"{name} has no labels that are clear. {layout.question}")
    if not has_slides:
        to_check = [example for example in layout.examples if example.problem is None]
        checked = set() if already_checked is None else already_checked
        scaling = check_images(to_check, scaling, checked, processes)
    readable = [example for example in layout.examples if example.problem is None]
    # No labels can be an answer in a multi-label task, but not for a whole split.
    with_labels = {example.split for example in readable if example.labels}
    labelled, unlabelled = [], []
    for example in readable:
        if example.labels is not None and example.split in with_labels:
            labelled.append(example)
        else:
            example.problem = "has no label"
            unlabelled.append(example)
    if not layout.class_order:
        _unify_spellings(labelled)
    faults = [Skipped(each.source.name, each.problem) for each in layout.examples if each.problem]
    skipped = sorted(layout.skipped + faults)
    unchecked = (each for each in layout.examples if not each.digest)
    return Catalog(
        name,
        gathered(labelled) if options.bags else labelled,
        unlabelled,
        skipped,
        scaling,
        layout.read_as,
        layout.warnings,
        layout.class_order,
        passed_over=[each for each in unchecked if str(each.problem).startswith(NO_LABEL)],
        scale=scale,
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
