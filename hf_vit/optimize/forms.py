"""The cheaper forms of a model: what each answers, and how long it takes."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_vit.inference.cascade import Stage, encode
from hf_vit.inference.classifier import Classifier
from hf_vit.models.base import Encoder

SCALES = (1, 6 / 7, 5 / 7, 4 / 7, 1 / 2, 3 / 7, 3 / 8, 5 / 16)
RIDGES = (1e-4, 1e-3, 1e-2, 1e-1, 1, 1e3)


@dataclass
class Form:
    stage: Stage
    logits: Tensor  # for each search image, from a head that was not fitted to it
    seconds: float  # an image


def sizes(classifier: Classifier) -> list[tuple[int, int]]:
    """The model's own size, then smaller ones in whole cells."""
    own = classifier.preprocessing.size
    cell = classifier.model.encoder.grids(*own)[-1].cell
    smaller = {tuple(round(side * scale / cell) * cell for side in own) for scale in SCALES[1:]}
    return [own, *sorted(((h, w) for h, w in smaller if 2 * cell <= h < own[0]), reverse=True)]


def batches(classifier: Classifier, pixels: Tensor) -> Iterator[Tensor]:
    runtime = classifier.runtime
    return map(runtime.send, pixels.split(runtime.batch_size(classifier.preprocessing)))


@torch.inference_mode()
def timed_features(
    classifier: Classifier, encoder: Encoder, pixels: Tensor, size: tuple[int, int]
) -> tuple[Tensor, float]:
    """The median batch's time stands for all, as the first also packs weights."""
    parts, times = [], []
    for batch in [next(batches(classifier, pixels)), *batches(classifier, pixels)]:
        start = time.perf_counter()
        with classifier.runtime.autocast():
            parts.append(encode(encoder, classifier.preprocessing, batch, size).float().cpu())
        times.append((time.perf_counter() - start) / len(batch))
    return torch.cat(parts[1:]), sorted(times[1:])[(len(times) - 2) // 2]


def refit(
    weight: Tensor, bias: Tensor, features: Tensor, wanted: Tensor, folds: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Correct a head, by ridge regression, so that it gives the `wanted` logits from these features.

    Returns its weight and bias, and cross-validated logits.
    """
    plain = F.linear(features, weight, bias)
    spread = features.std(0, correction=0)
    spread = (spread + 0.1 * spread.mean() + 1e-6) * features.shape[1] ** 0.5
    inputs = F.pad((features - features.mean(0)) / spread, (0, 1), value=1.0)
    kernel, residual = (inputs @ inputs.T).double(), (wanted - plain).double()

    def solve(rows: Tensor, ridge: float) -> Tensor:
        system = kernel[rows][:, rows] + ridge * len(rows) * torch.eye(len(rows))
        return torch.linalg.solve(system, residual[rows])

    def held_out(ridge: float) -> Tensor:
        predicted = torch.zeros_like(residual)
        for fold in folds.unique():
            rest = (folds != fold).nonzero()[:, 0]
            predicted[folds == fold] = kernel[folds == fold][:, rest] @ solve(rest, ridge)
        return predicted

    ridge, correction = min(
        ((ridge, held_out(ridge)) for ridge in RIDGES), key=lambda pair: (pair[1] - residual).norm()
    )
    change = solve(torch.arange(len(inputs)), ridge).float().T @ inputs
    slope = change[:, :-1] / spread
    return (
        weight + slope,
        bias + change[:, -1] - slope @ features.mean(0),
        plain + correction.float(),
    )
