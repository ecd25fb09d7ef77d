"""Decoding each image once for all the passes of a run."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hf_vit.data.images import ImageInput
from hf_vit.data.preprocess import Preprocessing

# For a small model or a large photo, decoding costs as much as learning.
KEPT_BYTES = 2**28


@dataclass(frozen=True)
class Keeping(Preprocessing):
    """Keeps the first images that it loads."""

    # Arrays, since each tensor would need a file of shared memory to reach a worker.
    kept: dict[Any, np.ndarray] = field(default_factory=dict, init=False, compare=False, repr=False)

    @classmethod
    def of(cls, plain: Preprocessing) -> "Keeping":
        return plain if isinstance(plain, cls) else cls(**vars(plain))

    @property
    def room(self) -> int:
        """For how many more images."""
        return max(0, KEPT_BYTES // (3 * math.prod(self.size)) - len(self.kept))

    def load(self, source: ImageInput) -> Tensor:
        if source in self.kept:
            return torch.from_numpy(self.kept[source])
        pixels = super().load(source)
        if self.room:
            self.kept[source] = pixels.numpy()
        return pixels
