"""Working with features that may be too many for memory."""

import math
from collections.abc import Iterator
from typing import Any, Protocol

import torch
from torch import Tensor

from hf_vit.models.fast import product

ROWS_AT_A_TIME = 4096


class Matrix(Protocol):
    """[images, width], as a tensor or on disk."""

    def __len__(self) -> int: ...

    def __getitem__(self, rows: Any) -> Tensor: ...


def in_chunks(features: Matrix) -> Iterator[Tensor]:
    for start in range(0, max(1, len(features)), ROWS_AT_A_TIME):
        yield features[start : start + ROWS_AT_A_TIME].float()


def feature_scale(centred: Tensor) -> Tensor:
    """Each feature's spread, with a floor so that a nearly constant one is not blown up."""
    spread = centred.square().mean(0).sqrt()
    return spread + 0.1 * spread.mean() + 1e-6


def standardized_sample(features: Matrix) -> tuple[Tensor, Tensor, Tensor]:
    """Evenly spaced rows, standardized; and the mean and the scale that did it."""
    sample = features[:: math.ceil(len(features) / ROWS_AT_A_TIME)].float()
    mean = sample.mean(0)
    centred = sample - mean
    scale = feature_scale(centred)
    return centred.div_(scale), mean, scale


def leading_axes(centred: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The first principal axes [count, width], and the variance along each.

    This is a randomized SVD (Halko et al., 2011), on the CPU's fastest products.
    """
    size, chance = min(count + 16, *centred.shape), torch.Generator().manual_seed(0)
    axes = torch.randn(size, centred.shape[1], generator=chance)
    for _ in range(3):
        basis = torch.linalg.qr(product(centred, axes)).Q  # [images, size]
        axes = product(basis.T, centred.T)
    energy, turn = torch.linalg.eigh(product(axes, axes).double())
    energy, turn = energy.flip(0)[:count].clamp(min=0), turn.flip(1)[:, :count]
    # Axes that hold next to nothing are rounding noise.
    lengths = torch.where(energy > 1e-6 * energy[0], energy.sqrt(), torch.inf)
    return (turn / lengths).T.float() @ axes, energy.float() / len(centred)
