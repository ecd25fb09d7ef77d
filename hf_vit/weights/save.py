"""Writing a model folder, whole or not at all."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hf_vit.errors import HfVitError
from hf_vit.weights.card import model_card
from hf_vit.weights.load import OPTIMIZED_FILES, PROCESSOR_FILE, Loaded, load_model

METRICS_FILE = "metrics.json"
EXAMPLES_FOLDER = "examples"  # in the run folder
# Everything that a model folder may hold besides the model's code.
MODEL_FILES = (
    "config.json",
    "model.safetensors",
    PROCESSOR_FILE,
    "README.md",
    METRICS_FILE,
    *OPTIMIZED_FILES,
)


def run_folder(model_folder: Path) -> Path:
    """Where everything goes that shows or names the user's files."""
    folder = Path(os.path.abspath(model_folder))
    return folder.with_name(f"{folder.name}.run")


def check_output(out: Path, overwrite: bool) -> None:
    if out.exists() and not out.is_dir():
        raise HfVitError(f"{out} is a file. Choose a folder with --out.")
    if not overwrite and out.exists() and any(out.iterdir()):
        raise HfVitError(f"{out} already exists. Choose another --out, or add --overwrite.")


def write_json(file: Path, content: Any) -> None:
    file.write_text(json.dumps(content, indent=2, allow_nan=False) + "\n")


@contextmanager
def staged(out: Path) -> Iterator[Path]:
    """A folder to write to, whose files reach `out` only once all are written.

    They replace an earlier model's files. Any others in `out` stay.
    """
    out.parent.mkdir(parents=True, exist_ok=True)
    holder = Path(tempfile.mkdtemp(prefix=f".{out.name}-", dir=out.parent))
    try:
        (stage := holder / "new").mkdir()
        yield stage
        if not out.exists():
            stage.rename(out)
            return
        # config.json goes first and comes last, so that a mixture of two models never loads.
        if (stage / "config.json").exists():
            for name in MODEL_FILES:
                (out / name).unlink(missing_ok=True)
        for file in sorted(stage.iterdir(), key=lambda file: file.name == "config.json"):
            shutil.move(file, out / file.name)
    finally:
        shutil.rmtree(holder)


def write_model(loaded: Loaded, folder: Path) -> None:
    loaded.model.save_pretrained(folder)
    # safetensors makes its file private to the user, unlike the rest of the folder.
    shutil.copymode(folder / "config.json", folder / "model.safetensors")
    with_code = {"auto_map": {"AutoImageProcessor": "processor.ViTImageProcessor"}}
    write_json(folder / PROCESSOR_FILE, loaded.preprocessing.to_processor() | with_code)
    describe_model(loaded, folder, None)


def describe_model(loaded: Loaded, folder: Path, metrics: dict[str, Any] | None) -> None:
    (folder / "README.md").write_text(model_card(loaded, metrics), encoding="utf-8")
    if metrics is not None:
        write_json(folder / METRICS_FILE, metrics)


def copy_model(loaded: Loaded, folder: Path) -> None:
    """`write_model` for unchanged weights, whose card and metrics still hold."""
    write_model(loaded, folder)
    for name in ("README.md", METRICS_FILE):
        if loaded.is_ours and loaded.folder and (loaded.folder / name).exists():
            shutil.copyfile(loaded.folder / name, folder / name)


def save_model(loaded: Loaded, out: Path) -> None:
    with staged(out) as folder:
        write_model(loaded, folder)


def convert(model: str | os.PathLike, out: str | os.PathLike, overwrite: bool = False) -> None:
    """Save any supported checkpoint in our format."""
    check_output(Path(out), overwrite)
    with staged(Path(out)) as folder:
        copy_model(load_model(model), folder)
