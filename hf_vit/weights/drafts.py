"""Outputs appear whole or not at all: each is written as a hidden draft, and then renamed."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import psutil
from safetensors import SafetensorError

from hf_vit.errors import HfVitError

_DRAFT = re.compile(r"\.hf-vit-draft-(\d+)-\w+")


@cache
def _sweep_once(folder: Path) -> None:
    """Writing many files into one folder must not list it each time."""
    remove_abandoned_drafts(folder)


def remove_abandoned_drafts(folder: Path) -> None:
    """Those of processes that were killed."""
    for draft in folder.glob(".hf-vit-draft-*"):
        if (match := _DRAFT.fullmatch(draft.name)) and not psutil.pid_exists(int(match[1])):
            shutil.rmtree(draft, ignore_errors=True)


@contextmanager
def draft_folder(parent: Path, out: Path) -> Iterator[Path]:
    """A hidden folder for what is to become `out`. What is left in it at the end is removed."""
    draft = None
    try:
        parent.mkdir(parents=True, exist_ok=True)
        _sweep_once(parent)
        draft = tempfile.mkdtemp(prefix=f".hf-vit-draft-{os.getpid()}-", dir=parent)
        yield Path(draft)
    except (OSError, SafetensorError) as error:
        reason = getattr(error, "strerror", None) or " ".join(str(error).split())
        raise HfVitError(
            f"{out} could not be written ({reason}). If the disk is full, make room and try again."
        ) from None
    finally:
        if draft:
            shutil.rmtree(draft, ignore_errors=True)


@contextmanager
def draft_file(file: Path) -> Iterator[Path]:
    """A path to write to, which replaces `file` at the end."""
    target = file.resolve()
    with draft_folder(target.parent, file) as folder:
        yield folder / target.name
        (folder / target.name).replace(target)
