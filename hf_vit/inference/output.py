"""Writing results: files that replace nothing unasked, and CSV that runs nothing."""

import csv
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import imagecodecs
import numpy as np
from PIL import Image

from hf_vit.errors import HfVitError

_FORMULA = re.compile(r"(?![+-]?\d+(\.\d+)?$)\s*[=+\-@]|[\t\r]")


class Id(str):
    """Must reach Kaggle unchanged. Random ids can start with a dash, and can run nothing."""


def _as_text(cell: object) -> object:
    """What a spreadsheet would run as a formula gets the apostrophe that marks text."""
    if isinstance(cell, Id) and re.fullmatch(r"[\w-]+", cell):
        return cell
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def write_csv(stream: IO[str], columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow(columns)
    for row in rows:
        writer.writerow(map(_as_text, row))


def save_png(image: Image.Image, file: Path) -> None:
    """With one filter and run-length coding: a fifth of Pillow's time, for a tenth more bytes."""
    coding = {"filter": imagecodecs.PNG.FILTER.SUB, "strategy": imagecodecs.PNG.STRATEGY.RLE}
    file.write_bytes(imagecodecs.png_encode(np.asarray(image), level=1, **coding))


def check_free(file: Path, overwrite: bool) -> None:
    if file.is_dir():
        raise HfVitError(f"{file} is a folder. Name a file with --out.")
    if file.exists() and not overwrite:
        raise HfVitError(f"{file} already exists. Choose another --out, or add --overwrite.")
    file.parent.mkdir(parents=True, exist_ok=True)


@contextmanager
def new_file(file: Path | None, overwrite: bool) -> Iterator[IO[str] | None]:
    """A text file that takes its place only once it is whole."""
    if file is None:
        yield None
        return
    check_free(file, overwrite)
    with tempfile.TemporaryDirectory(prefix=".", dir=file.parent) as folder:
        draft = Path(folder, file.name)
        with draft.open("w", encoding="utf-8", errors="surrogateescape", newline="") as stream:
            yield stream
        draft.replace(file)
