"""An encoder on its device, giving each image's features."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from hf_vit.data.images import ImageInput
from hf_vit.data.preprocess import Preprocessing
from hf_vit.errors import HfVitError
from hf_vit.features.runtime import Batch, Runtime, pixel_batches, within_memory
from hf_vit.models.base import Encoder, Request
from hf_vit.models.config import Part
from hf_vit.models.fast import WeightCache, frozen_weights


class Embedder:
    """It takes the encoder over: the weights are moved, cast and packed, and must not be changed.

    Safe to share between threads.
    """

    def __init__(self, encoder: Encoder, preprocessing: Preprocessing, runtime: Runtime) -> None:
        self.encoder = encoder.eval().requires_grad_(False)
        self.preprocessing, self.runtime = preprocessing, runtime
        self._packed: WeightCache = {}
        with runtime.turn():
            runtime.place(encoder)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Around any call of the encoder."""
        with self.runtime.autocast(), frozen_weights(self._packed):
            yield

    def batches(self, images: Iterable[ImageInput], larger: int = 1) -> Iterator[Batch]:
        size = larger * self.runtime.batch_size(self.preprocessing)
        return pixel_batches(images, self.preprocessing, size)

    def embed(self, pixels: Tensor, parts: Sequence[Part] | None = None) -> np.ndarray:
        """[images, width] for a uint8 batch: `parts` side by side, or what the head reads."""

        def run(batch: Tensor) -> Tensor:
            request = Request(parts or self.encoder.config.read_out)
            encoded = self.encoder.encode(self.preprocessing.normalize(batch), request)
            if parts is None:
                return self.encoder.pooled(encoded)
            return torch.cat([encoded.parts[part] for part in parts], dim=1)

        with self.runtime.turn(), torch.inference_mode(), self.running():
            features = within_memory(run, self.runtime.send(pixels)).float().cpu().numpy()
        if not np.isfinite(features).all():
            raise HfVitError("The model's features are not finite. Try --dtype float32.")
        return features
