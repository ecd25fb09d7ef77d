"""The one owner of DIR and DIR.run: what may be written there, and what may be replaced.

Each folder that hf-vit fills has a manifest of the files that it wrote. No other file is ever
replaced, and one that the user has edited since is kept.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from hf_vit import models
from hf_vit.console import is_first_process, say
from hf_vit.data.own import MARKER, RUN_SUFFIX
from hf_vit.errors import HfVitError
from hf_vit.weights.card import merge_edits
from hf_vit.weights.drafts import draft_folder, remove_abandoned_drafts
from hf_vit.weights.load import OPTIMIZED_FILES, PROCESSOR_FILE, STATISTICS_FILE

MANIFEST, LOCK = ".hf-vit.json", ".lock"
CARD_FILE, CONFIG_FILE, METRICS_FILE = "README.md", "config.json", "metrics.json"
ONNX_FILE, CLASSIFIER_FILE, LABELS_FILE = "model.onnx", "classifier.onnx", "labels.json"
REPORT_FILE, DATA_FILE, SOURCE_FILE = "report.html", "data.json", "source.json"
PREDICTIONS_FILE, SUSPECTS_FILE, GROUPS_FILE = "predictions.csv", "suspects.csv", "groups.csv"
EXAMPLES_FOLDER, DEMO_EXAMPLES = "examples", 5
# Everything that a model folder may hold besides the model's code.
MODEL_FILES = (
    CONFIG_FILE,
    "model.safetensors",
    PROCESSOR_FILE,
    CARD_FILE,
    METRICS_FILE,
    STATISTICS_FILE,
    *OPTIMIZED_FILES,
)
_CODE = tuple(file.name for file in Path(models.__file__).parent.glob("[a-z]*.py"))
_EDITABLE = (".md", ".py", ".json", ".csv")
_CLASSIFIER_FILES = (CLASSIFIER_FILE, f"{CLASSIFIER_FILE}.data")
_SINCE_MANIFESTS = (
    *_CLASSIFIER_FILES,
    DATA_FILE,
    SOURCE_FILE,
    PREDICTIONS_FILE,
    SUSPECTS_FILE,
    GROUPS_FILE,
)


class Contents(NamedTuple):
    """What one command writes into a folder."""

    name: str
    files: tuple[str, ...]  # all that it may write
    # Tells that a folder with no manifest, as early ones are, has these contents.
    recognize: Callable[[Path], bool]


def _json(file: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        if isinstance(content := json.loads(file.read_bytes()), dict):
            return content
    return {}


def _holds_a_model(folder: Path) -> bool:
    return str(_json(folder / CONFIG_FILE).get("model_type")).startswith("hf_vit")


MODEL = Contents("model", (*MODEL_FILES, *_CODE), _holds_a_model)
RUN = Contents(
    "run",
    (
        REPORT_FILE,
        DATA_FILE,
        SOURCE_FILE,
        PREDICTIONS_FILE,
        SUSPECTS_FILE,
        GROUPS_FILE,
        *(f"{EXAMPLES_FOLDER}/{n}.png" for n in range(DEMO_EXAMPLES)),
    ),
    lambda folder: "images" in _json(folder / "trained.json"),
)
EVALUATION = Contents(
    "evaluation",
    (METRICS_FILE, REPORT_FILE),
    lambda folder: "skipped_files" in _json(folder / METRICS_FILE),
)
EXPORT = Contents(
    "export",
    (ONNX_FILE, f"{ONNX_FILE}.data", *_CLASSIFIER_FILES, LABELS_FILE, PROCESSOR_FILE),
    lambda folder: "multi_label" in _json(folder / LABELS_FILE),
)


def run_folder(model_folder: Path) -> Path:
    """Where everything goes that shows or names the user's files."""
    folder = Path(os.path.abspath(model_folder))
    return folder.with_name(folder.name + RUN_SUFFIX)


def features_folder(model_folder: Path) -> Path:
    return run_folder(model_folder) / "features"


def write_json(file: Path, content: Any) -> None:
    file.write_text(json.dumps(content, indent=2, allow_nan=False) + "\n")


def _digest(file: Path) -> str | None:
    if file.suffix not in _EDITABLE:
        return None
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _written(folder: Path, contents: Contents) -> dict[str, str | None]:
    """The files that we wrote there, with a digest of those that people edit."""
    if (listed := _json(folder / MANIFEST).get(contents.name)) is not None:
        # A manifest may come with a download, and is trusted for our own names alone.
        return {name: digest for name, digest in listed.items() if name in contents.files}
    known = (name for name in contents.files if name not in _SINCE_MANIFESTS)
    return dict.fromkeys(known) if contents.recognize(folder) else {}


def check_output(out: Path, contents: Contents, overwrite: bool) -> None:
    if out.exists() and not out.is_dir():
        raise HfVitError(f"{out} is a file. Choose a folder with --out.")
    if contents is EVALUATION:
        check_not_published(out)
    ours = _written(out, contents)
    in_the_way = [n for n in contents.files if n not in ours and os.path.lexists(out / n)]
    if in_the_way:
        raise HfVitError(
            f"{out / in_the_way[0]} already exists, and hf-vit replaces only what it wrote itself. "
            "Choose another --out, or move that file."
        )
    remove_abandoned_drafts(out)
    if not overwrite and out.exists() and any(out.iterdir()):
        raise HfVitError(f"{out} already exists. Choose another --out, or add --overwrite.")


def check_not_published(out: Path) -> None:
    """For a file or folder that shows or names the user's images."""
    folder = Path(os.path.abspath(out))
    for each in (folder, *folder.parents):
        # After `train --out .` the user's own files lie beside the model, and more may join them.
        is_the_workplace = each != folder and Path.cwd().is_relative_to(each)
        if not is_the_workplace and _holds_a_model(each):
            raise HfVitError(
                f"{each} is a model folder, which holds only what is safe to publish. "
                f"Choose an --out elsewhere, such as in {run_folder(each)}."
            )


@contextmanager
def claimed(out: Path, overwrite: bool) -> Iterator[None]:
    """Around all the work on a model folder. Meanwhile, no other command can write to it."""
    if not is_first_process():
        yield
        return
    run = run_folder(out)
    check_not_published(run)
    check_output(run, RUN, overwrite=True)
    run.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(run / LOCK).acquire(timeout=0)
    except Timeout:
        raise HfVitError(
            f"Another hf-vit is writing {out}. Wait for it to end, or choose another --out."
        ) from None
    try:
        with lock:
            check_output(out, MODEL, overwrite)
            if {each.name for each in run.iterdir()} <= {LOCK}:
                (run / MARKER).touch()
            _remove_hidden_copies(out)
            yield
    finally:
        if {each.name for each in run.iterdir()} <= {LOCK, MARKER}:
            shutil.rmtree(run, ignore_errors=True)


def _remove_hidden_copies(out: Path) -> None:
    """What killed saves left. Before drafts had one name, those were `.NAME-xxxxxxxx/new`."""
    out = Path(os.path.abspath(out))
    remove_abandoned_drafts(out.parent)
    for copy in out.parent.glob(".*-" + "?" * 8):
        if copy.name[1:-9] == out.name and copy.is_dir() and os.listdir(copy) == ["new"]:
            shutil.rmtree(copy)


def work_folder(out: Path, fingerprint: str) -> Path:
    """For one run's checkpoints. Of other unfinished runs, the latest is kept until this ends."""
    work = run_folder(out) / f"work-{fingerprint}"
    if is_first_process():
        others = [each for each in _work_folders(out) if each != work]
        if others and not work.exists():
            say("An unfinished run had other images, options or another hf-vit. Starting anew.")
        for abandoned in sorted(others, key=os.path.getmtime)[:-1]:
            shutil.rmtree(abandoned)
    work.mkdir(parents=True, exist_ok=True)
    os.utime(work)
    return work


def _work_folders(out: Path) -> list[Path]:
    return list(run_folder(out).glob("work-" + "[0-9a-f]" * 16))


def remove_work(out: Path) -> None:
    for folder in _work_folders(out):
        shutil.rmtree(folder)


@contextmanager
def staged(out: Path, contents: Contents, old_card: str | None = None) -> Iterator[Path]:
    """A folder to write to, whose files reach `out` only once all are written.

    They replace what the same command wrote there before. `old_card` is the card as hf-vit wrote
    it, where the manifest does not have it.
    """
    exists = out.exists()
    with draft_folder(out if exists else Path(os.path.abspath(out)).parent, out) as draft:
        (stage := draft / "new").mkdir()
        yield stage
        files = sorted(f.relative_to(stage).as_posix() for f in stage.rglob("*") if f.is_file())
        new = {name: _digest(stage / name) for name in files if name != MANIFEST}
        manifest = _json(out / MANIFEST) | {contents.name: new}
        if CARD_FILE in new:
            manifest["card"] = generated_card(stage) or _text(stage / CARD_FILE)
        write_json(stage / MANIFEST, manifest)
        if out.exists():
            _replace(out, stage, contents, list(new), generated_card(out) or old_card or "")
        else:
            stage.rename(out)


def generated_card(folder: Path) -> str | None:
    """The card as hf-vit wrote it, before any edits."""
    return _json(folder / MANIFEST).get("card")


def _text(file: Path) -> str:
    return file.read_text(encoding="utf-8", errors="surrogateescape")


def _replace(out: Path, stage: Path, contents: Contents, names: list[str], old_card: str) -> None:
    written = _written(out, contents)
    present = [name for name in {*written, *names} if (out / name).is_file()]
    for name in present:
        file, new = out / name, stage / name
        if name == CARD_FILE and name in written:
            is_lost = carry_card_edits(file, new, old_card)
        else:
            is_lost = name not in written or written[name] not in (None, _digest(file))
        if is_lost and not (new.exists() and new.read_bytes() == file.read_bytes()):
            _keep_a_copy(file)
    # Until the end, the manifest has both the old files and the new.
    final = _json(stage / MANIFEST)
    interim = stage / f"{MANIFEST}.interim"
    write_json(interim, final | {contents.name: written | final[contents.name]})
    interim.replace(out / MANIFEST)
    # config.json goes first and comes last, so that a mixture of two models never loads.
    for name in sorted(present, key=lambda name: name != CONFIG_FILE):
        (out / name).unlink()
    for name in [*sorted(names, key=lambda name: name == CONFIG_FILE), MANIFEST]:
        (out / name).parent.mkdir(exist_ok=True)
        (stage / name).replace(out / name)


def carry_card_edits(file: Path, new: Path, as_written: str) -> bool:
    """Returns whether any edit did not fit the new card."""
    edited = _text(file)
    if edited in (as_written, _text(new)):
        return False
    merged, all_fit = merge_edits(as_written, edited, _text(new))
    new.write_text(merged, encoding="utf-8", errors="surrogateescape")
    return not all_fit


def _keep_a_copy(file: Path) -> None:
    names = (f"{file.stem}.edited{f'-{n}' if n > 1 else ''}{file.suffix}" for n in count(1))
    copy = next(path for name in names if not (path := file.with_name(name)).exists())
    shutil.copy2(file, copy)
    say(f"You had edited {file}. Your version is kept as {copy.name}.")
