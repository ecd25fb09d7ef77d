"""Decoding each image once for all the passes of a run."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hf_vit.data.images import ImageInput
from hf_vit.data.preprocess import Preprocessing

# For a small model or a large photo, decoding costs as much as learning.
CACHE_BYTES = 2**28


@dataclass(frozen=True)
class CachedPreprocessing(Preprocessing):
    """Keeps the pixels of the first images that it loads."""

    @classmethod
    def of(cls, plain: Preprocessing) -> "CachedPreprocessing":
        return plain if isinstance(plain, cls) else cls(**vars(plain))

    @cached_property
    def pixels(self) -> dict[Any, np.ndarray]:
        """Arrays, since each tensor would need a file of shared memory to reach a worker."""
        return {}

    @property
    def room(self) -> int:
        """For how many more images."""
        return max(0, CACHE_BYTES // (3 * math.prod(self.size)) - len(self.pixels))

    def load(self, source: ImageInput) -> Tensor:
        if source in self.pixels:
            return torch.from_numpy(self.pixels[source])
        pixels = super().load(source)
        if self.room:
            self.pixels[source] = pixels.numpy()
        return pixels
