"""Features on disk, in DIR.run, by encoder, preprocessing and image content.

Each encoder and preprocessing has one file of fixed-size rows, which is only ever appended to. A
row ends with its image's digest, so a row that a kill cut short is never found.
"""

import hashlib
import json
import os
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hf_vit.data.checking import DIGEST_BYTES
from hf_vit.data.preprocess import Preprocessing
from hf_vit.errors import HfVitError
from hf_vit.features.runtime import Runtime
from hf_vit.models.base import Encoder
from hf_vit.models.config import Part
from hf_vit.weights.drafts import draft_file
from hf_vit.weights.load import weights_digest

# Raise it whenever the same encoder and preprocessing would give other features.
STORE_VERSION = 1
# So that `fast`, `balanced` and the tuned encoder can take turns.
STORES_KEPT = 3
# Config fields that have no bearing on the features.
_HEAD_FIELDS = frozenset(
    "id2label label2id problem_type pooling extra_pooled_blocks architectures partly_new dropout "
    "attention_dropout drop_path_rate dtype transformers_version _name_or_path bag_pooling "
    "bag_sharpness".split()
)
_CHECKED_IMAGES = "checked-images.bin"


@dataclass(frozen=True)
class Features:
    """Some images' features, read from the disk as they are indexed: fp32 [images, width]."""

    stored: np.ndarray  # fp16 [rows, all parts side by side]
    rows: np.ndarray  # each image's row
    columns: dict[Part, slice]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, images: Any) -> Tensor:
        rows = self.subset(images).rows
        parts = [self.stored[rows, columns] for columns in self.columns.values()]
        return torch.from_numpy(np.concatenate(parts, axis=1)).float()

    def subset(self, images: Any) -> "Features":
        return replace(
            self, rows=self.rows[images.numpy() if isinstance(images, Tensor) else images]
        )

    def read_out(self, parts: Sequence[Part]) -> "Features":
        return replace(self, columns={part: self.columns[part] for part in parts})


class FeatureStore:
    """One process writes to it at a time, as the run's lock sees to."""

    def __init__(
        self,
        folder: Path,
        encoder: Encoder,
        parts: Sequence[Part],
        preprocessing: Preprocessing,
        runtime: Runtime,
        read_only: bool = False,
    ) -> None:
        widths = [encoder.config.block_widths[part.block] for part in parts]
        starts = accumulate(widths, initial=0)
        self.columns = {
            p: slice(at, at + n) for p, at, n in zip(parts, starts, widths, strict=False)
        }
        self.row_type = np.dtype([("features", "<f2", sum(widths)), ("digest", f"V{DIGEST_BYTES}")])
        self.file = folder / f"{_key(encoder, parts, preprocessing, runtime)}.f16"
        if read_only:
            return
        folder.mkdir(parents=True, exist_ok=True)
        self.file.touch()
        size = self.file.stat().st_size
        if size % self.row_type.itemsize:
            os.truncate(self.file, size - size % self.row_type.itemsize)

    def _rows(self) -> np.ndarray:
        rows = self.file.stat().st_size // self.row_type.itemsize if self.file.exists() else 0
        if not rows:
            return np.zeros(0, self.row_type)
        return np.memmap(self.file, self.row_type, "r", shape=rows)

    def _places(self) -> dict[bytes, int]:
        return {digest: row for row, digest in enumerate(self._rows()["digest"].tolist())}

    def missing(self, digests: Collection[bytes]) -> list[bytes]:
        """Sorted, so that the same images make the same batches however they are filed."""
        return sorted(set(digests) - self._places().keys())

    def add(self, digests: Sequence[bytes], features: np.ndarray) -> None:
        rows = np.zeros(len(digests), self.row_type)
        largest = np.finfo(np.float16).max
        rows["features"], rows["digest"] = features.clip(-largest, largest), digests
        try:
            with self.file.open("ab") as stream:
                stream.write(rows.tobytes())
        except OSError as error:
            raise HfVitError(
                f"{self.file} could not be written ({error.strerror}).\n"
                "If the disk is full, make room and run the same command to resume."
            ) from None

    def get(self, digests: Sequence[bytes]) -> Features:
        places = self._places()
        rows = np.array([places[digest] for digest in digests], dtype=np.int64)
        return Features(self._rows()["features"], rows, self.columns)

    def forget_others(self, digests: Collection[bytes]) -> None:
        """Once most rows are of images that have left the data set."""
        places = self._places()
        kept = [row for digest, row in places.items() if digest in digests]
        if 2 * len(kept) < len(places):
            with draft_file(self.file) as draft, draft.open("wb") as stream:
                rows = self._rows()
                stream.writelines(rows[row].tobytes() for row in kept)
                del rows


def _key(
    encoder: Encoder, parts: Sequence[Part], preprocessing: Preprocessing, runtime: Runtime
) -> str:
    config = {k: v for k, v in encoder.config.to_dict().items() if k not in _HEAD_FIELDS}
    arithmetic = (runtime.device.type, runtime.dtype)
    facts = [
        STORE_VERSION,
        weights_digest(encoder),
        config,
        parts,
        asdict(preprocessing),
        arithmetic,
    ]
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()[:16]


def remove_old_stores(folder: Path) -> None:
    stores = sorted(folder.glob("[0-9a-f]" * 16 + ".f16"), key=os.path.getmtime)
    for file in stores[:-STORES_KEPT]:
        file.unlink()


def checked_images(folder: Path) -> set[bytes]:
    """The digests of images that an earlier run found readable, and in no need of scaling."""
    file = folder / _CHECKED_IMAGES
    content = file.read_bytes() if file.exists() else b""
    return {content[at : at + DIGEST_BYTES] for at in range(0, len(content), DIGEST_BYTES)}


def save_checked_images(folder: Path, digests: Collection[bytes]) -> None:
    with draft_file(folder / _CHECKED_IMAGES) as draft:
        draft.write_bytes(b"".join(digests))
