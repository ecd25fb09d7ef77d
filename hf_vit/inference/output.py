"""Writing results: files that replace nothing unasked, and CSV that runs nothing."""

import csv
import os
import re
import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import imagecodecs
import numpy as np
from PIL import Image

from hf_vit.data.own import SOFTWARE
from hf_vit.errors import HfVitError
from hf_vit.weights.drafts import draft_file
from hf_vit.weights.folder import check_not_published

Table = tuple[Sequence[str], Iterable[Sequence[Any]]]  # headings and rows

_PNG_HEADER_BYTES = 33  # the signature and IHDR, which must come first
_FORMULA = re.compile(r"(?![+-]?\d+(\.\d+)?$)\s*[=+\-@]|[\t\r]")


class Id(str):
    """Must reach Kaggle unchanged. Random ids can start with a dash, and can run nothing."""


def as_text(cell: object) -> object:
    """What a spreadsheet would run as a formula gets the apostrophe that marks text."""
    if isinstance(cell, Id) and re.fullmatch(r"[\w-]+", cell):
        return cell
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def from_text(cell: str) -> str:
    """Undoes `as_text`."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell[1:]) else cell


def write_csv(stream: IO[str], columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow(map(as_text, columns))
    for row in rows:
        writer.writerow(map(as_text, row))


def save_png(image: Image.Image, file: Path) -> None:
    """With one filter and run-length coding: a fifth of Pillow's time, for a tenth more bytes.

    It names hf-vit as its maker, so that it is never taken for data.
    """
    coding = {"filter": imagecodecs.PNG.FILTER.SUB, "strategy": imagecodecs.PNG.STRATEGY.RLE}
    encoded = imagecodecs.png_encode(np.asarray(image), level=1, **coding)
    text = f"Software\0{SOFTWARE}".encode()
    chunk = (
        struct.pack(">I", len(text))
        + b"tEXt"
        + text
        + struct.pack(">I", zlib.crc32(b"tEXt" + text))
    )
    with draft_file(file) as draft:
        draft.write_bytes(
            b"".join([encoded[:_PNG_HEADER_BYTES], chunk, encoded[_PNG_HEADER_BYTES:]])
        )


def check_free(outputs: Iterable[Path], inputs: Iterable[str | Path], overwrite: bool) -> None:
    """An input is never an output, under any name or link."""
    existing = {}
    for file in outputs:
        check_not_published(file)
        if file.is_dir():
            raise HfVitError(f"{file} is a folder. Name a file with --out.")
        if file.exists():
            existing[_identity(file)] = file
    for source in filter(os.path.exists, inputs) if existing else ():
        if _identity(source) in existing:
            raise HfVitError(f"{existing[_identity(source)]} is an input. Choose another --out.")
    for file in () if overwrite else existing.values():
        raise HfVitError(f"{file} already exists. Choose another --out, or add --overwrite.")


def _identity(file: str | Path) -> tuple[int, int]:
    status = os.stat(file)
    return status.st_dev, status.st_ino


@contextmanager
def new_text_file(file: Path) -> Iterator[IO[str]]:
    """It takes its place only once it is whole."""
    with (
        draft_file(file) as draft,
        draft.open("w", encoding="utf-8", errors="surrogateescape", newline="") as stream,
    ):
        yield stream
