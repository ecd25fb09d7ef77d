"""The record of the images that a model was trained on, so that they are never scored as new."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from hf_vit.data.own import RUN_SUFFIX
from hf_vit.errors import HfVitError
from hf_vit.models.base import ImageClassifier
from hf_vit.weights.drafts import draft_file
from hf_vit.weights.folder import run_folder
from hf_vit.weights.load import identity

RECORD_FILE = "trained.json"


class Record(NamedTuple):
    digests: frozenset[bytes] = frozenset()
    # Those that the encoder itself learnt from. Format version 1 does not say.
    tuned_on: frozenset[bytes] | None = frozenset()
    is_complete: bool = True  # False if the model continued one whose record was absent
    # Those on which an optimized form learnt the model's answers. Scoring them could hide a loss.
    imitated: frozenset[bytes] = frozenset()


def find_record(folder: Path | None, model: ImageClassifier) -> Record | None:
    """This very model's. It may have been renamed or moved since it was trained."""
    if folder is None:
        return None
    own, wanted = run_folder(folder), identity(model)
    for file in _candidates(own):
        with file.open("rb") as stream:
            is_wanted = wanted.encode() in stream.read(200)
        if is_wanted:
            try:
                saved = json.loads(file.read_bytes())
                digests = frozenset(map(bytes.fromhex, saved["images"]))
                tuned_on = saved.get("tuned_on")
                tuned_on = None if tuned_on is None else frozenset(map(bytes.fromhex, tuned_on))
                imitated = frozenset(map(bytes.fromhex, saved.get("imitated", ())))
            except (ValueError, KeyError):
                raise HfVitError(f"{file} is damaged. Delete it to go on without it.") from None
            return Record(digests, tuned_on, saved.get("complete", True), imitated)
    return None


def _candidates(own: Path) -> Iterator[Path]:
    yield from own.glob("trained*.json")
    for place in dict.fromkeys([own.parent, Path.cwd()]):
        yield from place.glob(f"*{RUN_SUFFIX}/trained*.json")


def prepare_record(out: Path, model: ImageClassifier, record: Record) -> Path:
    """Beside the record of the model that is still in `out`, which holds until it is replaced."""
    name = identity(model)
    saved = {
        "model": name,
        "complete": record.is_complete,
        "images": sorted(map(bytes.hex, record.digests)),
        "tuned_on": None if record.tuned_on is None else sorted(map(bytes.hex, record.tuned_on)),
        "imitated": sorted(map(bytes.hex, record.imitated)),
    }
    file = run_folder(out) / f"trained-{name[:16]}.json"
    with draft_file(file) as draft:
        draft.write_text(json.dumps(saved))
    return file


def settle_record(prepared: Path) -> None:
    """Once the model has replaced the earlier one."""
    prepared.replace(prepared.with_name(RECORD_FILE))
    for outdated in prepared.parent.glob("trained-" + "[0-9a-f]" * 16 + ".json"):
        outdated.unlink()
