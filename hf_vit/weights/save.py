"""Writing a model's files."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from safetensors.torch import save as serialize
from torch import Tensor

from hf_vit.errors import HfVitError
from hf_vit.models.base import ImageClassifier
from hf_vit.weights.card import model_card
from hf_vit.weights.folder import (
    CARD_FILE,
    CONFIG_FILE,
    MANIFEST,
    METRICS_FILE,
    MODEL,
    carry_card_edits,
    claimed,
    generated_card,
    staged,
    write_json,
)
from hf_vit.weights.load import (
    OPTIMIZED_FILES,
    PROCESSOR_FILE,
    STATISTICS_FILE,
    Loaded,
    identity,
    load_model,
    read_json,
)
from hf_vit.weights.record import Record, find_record, prepare_record, settle_record


def write_model(loaded: Loaded, folder: Path) -> None:
    loaded.model.save_pretrained(folder)
    # safetensors makes its file private to the user, unlike the rest of the folder.
    shutil.copymode(folder / CONFIG_FILE, folder / "model.safetensors")
    with_code = {"auto_map": {"AutoImageProcessor": "processor.ViTImageProcessor"}}
    processor = loaded.preprocessing.to_processor() | loaded.scale.to_saved()
    write_json(folder / PROCESSOR_FILE, processor | with_code)
    describe_model(loaded, folder, None)


def describe_model(loaded: Loaded, folder: Path, metrics: dict[str, Any] | None) -> None:
    (folder / CARD_FILE).write_text(model_card(loaded, metrics), encoding="utf-8")
    if metrics is not None:
        write_json(folder / METRICS_FILE, metrics)


def write_companion(file: Path, tensors: dict[str, Tensor], model: ImageClassifier) -> None:
    """For `read_companion`."""
    own = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    file.write_bytes(serialize(own, {"model": identity(model)}))


def copy_model(loaded: Loaded, folder: Path) -> None:
    """`write_model` for unchanged weights, whose card, metrics and optimized form still hold."""
    write_model(loaded, folder)
    for name in (CARD_FILE, METRICS_FILE, STATISTICS_FILE, *OPTIMIZED_FILES):
        if loaded.is_ours and loaded.folder and (loaded.folder / name).exists():
            shutil.copyfile(loaded.folder / name, folder / name)


def saved_metrics(folder: Path | None) -> dict[str, Any] | None:
    return read_json(folder / METRICS_FILE) if folder and (folder / METRICS_FILE).exists() else None


def record_of(loaded: Loaded) -> Record | None:
    has_one = loaded.is_ours and isinstance(loaded.model, ImageClassifier)
    return find_record(loaded.folder, loaded.require_head()) if has_one else None


def _card_as_written(folder: Path) -> str | None:
    """From the manifest or, in format version 1, as it follows from the model."""
    if (card := generated_card(folder)) or not MODEL.recognize(folder):
        return card
    with suppress(HfVitError, KeyError):
        return model_card(load_model(folder), saved_metrics(folder))
    return None


@contextmanager
def new_model(loaded: Loaded, out: Path, record: Record | None) -> Iterator[Path]:
    """A folder for the model's files, which then replace those in `out`, with their `record`."""
    prepared = None
    with staged(out, MODEL, _card_as_written(out)) as folder:
        yield folder
        if record:
            prepared = prepare_record(out, loaded.require_head(), record)
    if prepared:
        settle_record(prepared)


@contextmanager
def new_copy(loaded: Loaded, out: Path) -> Iterator[Path]:
    """`new_model`, already holding a copy. The user's edits to the card stay known as theirs."""
    with new_model(loaded, out, record_of(loaded)) as folder:
        copy_model(loaded, folder)
        if loaded.is_ours and loaded.folder and (card := _card_as_written(loaded.folder)):
            write_json(folder / MANIFEST, {"card": card})
        yield folder


@contextmanager
def new_version(
    source: Loaded, loaded: Loaded, out: Path, record: Record | None, metrics: dict[str, Any]
) -> Iterator[Path]:
    """`new_model`, already holding `loaded`, with the user's edits to the card of `source`."""
    card = model_card(loaded, metrics)
    with new_model(loaded, out, record) as folder:
        write_model(loaded, folder)
        describe_model(loaded, folder, metrics or None)
        if source.is_ours and source.folder and (as_written := _card_as_written(source.folder)):
            # In place, they are carried over as the old card is replaced.
            if (source.folder / CARD_FILE).exists() and source.folder.resolve() != out.resolve():
                carry_card_edits(source.folder / CARD_FILE, folder / CARD_FILE, as_written)
            write_json(folder / MANIFEST, {"card": card})
        yield folder


def save_model(loaded: Loaded, out: Path, record: Record | None = None) -> None:
    with new_model(loaded, out, record) as folder:
        write_model(loaded, folder)


def convert(model: str | os.PathLike, out: str | os.PathLike, overwrite: bool = False) -> None:
    """Save any supported checkpoint in our format."""
    with claimed(Path(out), overwrite), new_copy(load_model(model), Path(out)):
        pass
