"""`predict --sort-into`: a copy of each image in a folder for its class."""

import os
import re
import shutil
from collections.abc import Iterator
from itertools import count
from pathlib import Path

from hf_vit.data.checking import digest_of
from hf_vit.data.files import File
from hf_vit.data.own import MARKER
from hf_vit.errors import HfVitError
from hf_vit.heads.verdicts import UNKNOWN
from hf_vit.inference.classifier import Answer
from hf_vit.inference.inputs import Answers, Inputs
from hf_vit.weights.drafts import draft_file
from hf_vit.weights.folder import check_not_published

NO_CLASS, UNFAMILIAR = "no class", "unknown to the model"
LONGEST_NAME = 60  # in characters; file systems allow 255 bytes


def sorted_into(inputs: Inputs, answers: Answers, folder: Path, overwrite: bool) -> Answers:
    """The same answers. As each passes, its image is copied. No file is ever replaced."""
    check_not_published(folder)
    if any(path.resolve() == folder.resolve() for path in inputs.paths):
        raise HfVitError(f"{folder} is an input. Choose another folder for --sort-into.")
    is_new = not folder.exists() or not os.listdir(folder)
    if not is_new and not overwrite:
        raise HfVitError(
            f"{folder} already exists. Choose another, or add --overwrite to add to it."
        )

    def copying() -> Iterator[tuple[File, Answer]]:
        folder.mkdir(parents=True, exist_ok=True)
        if is_new:
            (folder / MARKER).touch()
        for file, answer in answers:
            labels = inputs.classifier.chosen_labels(answer.probabilities) or [NO_CLASS]
            for label in [UNFAMILIAR] if answer.verdict == UNKNOWN else labels:
                _copy(file, folder / _folder_name(label))
            yield file, answer

    return copying()


def _folder_name(label: str) -> str:
    """A class name may be any text, and must not lead out of the folder."""
    return re.sub(r'[\x00-\x1f<>:"/\\|?*]', "_", label)[:LONGEST_NAME].strip(". ") or "_"


def _copy(file: File, folder: Path) -> None:
    name, extension = os.path.splitext(os.path.basename(file.name))
    for number in count(1):
        copy = folder / f"{name}{f' ({number})' if number > 1 else ''}{extension}"
        if not os.path.lexists(copy):
            break
        if digest_of(File(copy.name, str(copy))) == digest_of(file):
            return
    with draft_file(copy) as draft, file.stream() as source, draft.open("wb") as out:
        shutil.copyfileobj(source, out)
