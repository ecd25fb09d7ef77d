"""From pictures to explanations: runs a method, and places its map on the picture."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from hf_vit.data.images import Decoded, ImageInput
from hf_vit.errors import HfVitError
from hf_vit.features.embedder import Embedder
from hf_vit.inference.explain import attention, evidence
from hf_vit.inference.explain.attention import TokenMap
from hf_vit.inference.explain.explanation import Explanation
from hf_vit.models.base import ImageClassifier

METHODS = ("evidence", "rollout", "attention")


@dataclass
class Explainer:
    model: ImageClassifier
    embedder: Embedder
    labels: list[str]
    # From a method's own logits and the picture, to the class and probabilities of `predict`.
    as_predicted: Callable[[Tensor, Image.Image], tuple[int, np.ndarray]]

    def evidence(
        self, images: Sequence[ImageInput], targets: Sequence[int | None]
    ) -> list[Explanation]:
        decoded = list(map(self.embedder.preprocessing.decode, images))
        with torch.inference_mode(False), self.embedder.running():
            found = evidence.evidence(self.model, self._input(decoded), targets)
        explanations = list(map(self._placed, images, decoded, found, targets))
        for place, explanation in enumerate(explanations):
            own_logits = found[place][0]
            if targets[place] is None and explanation.label_id != own_logits.argmax():
                [explanations[place]] = self.evidence([images[place]], [explanation.label_id])
        return explanations

    def rollout(self, image: ImageInput, target: int | None) -> Explanation:
        decoded = self.embedder.preprocessing.decode(image)
        with torch.inference_mode(False), self.embedder.running():
            found = attention.rollout(self.model, self._input([decoded]))
        return self._placed(image, decoded, found, target)

    def attention(
        self,
        image: ImageInput,
        target: int | None,
        block: int,
        head: int | None,
        point: tuple[float, float] | None,
    ) -> Explanation:
        decoded = self.embedder.preprocessing.decode(image)
        box = self.embedder.preprocessing.seen_box(*decoded.image.size)
        place = point and _within(point, decoded.full_size, box)
        with torch.inference_mode(False), self.embedder.running():
            found = attention.one_block(self.model, self._input([decoded]), block, head, place)
        return self._placed(image, decoded, found, target)

    def _input(self, decoded: list[Decoded]) -> Tensor:
        preprocessing = self.embedder.preprocessing
        pixels = torch.stack([preprocessing.fit(each.image) for each in decoded])
        return preprocessing.normalize(pixels.to(self.embedder.runtime.device))

    def _placed(
        self, image: ImageInput, decoded: Decoded, found: TokenMap, target: int | None
    ) -> Explanation:
        logits, cells, grid = found
        predicted, probabilities = self.as_predicted(logits, decoded.image)
        target = predicted if target is None else target
        preprocessing = self.embedder.preprocessing
        left, top, right, bottom = preprocessing.seen_box(*decoded.image.size)
        height, width = preprocessing.size
        extent = (
            left,
            top,
            left + (right - left) * grid.columns * grid.cell / width,
            top + (bottom - top) * grid.rows * grid.cell / height,
        )
        return Explanation(
            label=self.labels[target],
            label_id=target,
            probabilities=probabilities,
            cells=cells[grid.prefix :].view(grid.rows, grid.columns).float().cpu().numpy(),
            extent=extent,
            seen=(left, top, min(right, extent[2]), min(bottom, extent[3])),
            size=decoded.full_size,
            preview=decoded.image,
            source=image,
            scaling=preprocessing.scaling,
        )


def _within(
    point: tuple[float, float], size: tuple[int, int], box: tuple[float, ...]
) -> tuple[float, float]:
    """A pixel of the picture, as shares of the model's input."""
    x, y = ((point[n] / size[n] - box[n]) / (box[n + 2] - box[n]) for n in (0, 1))
    if not (0 <= x <= 1 and 0 <= y <= 1):
        raise HfVitError("That point lies outside the part of the picture that the model sees.")
    return x, y
