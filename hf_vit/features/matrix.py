"""Working with features that may be too many for memory."""

import math
from collections.abc import Iterator
from typing import Any, Protocol

import torch
from torch import Tensor

ROWS_AT_A_TIME = 4096


class Matrix(Protocol):
    """[images, width], as a tensor or on disk."""

    def __len__(self) -> int: ...

    def __getitem__(self, rows: Any) -> Tensor: ...


def in_chunks(features: Matrix) -> Iterator[Tensor]:
    for start in range(0, max(1, len(features)), ROWS_AT_A_TIME):
        yield features[start : start + ROWS_AT_A_TIME].float()


def spread_sample(features: Matrix) -> Tensor:
    return features[:: math.ceil(len(features) / ROWS_AT_A_TIME)].float()


def feature_scale(sample: Tensor) -> Tensor:
    """Each feature's spread, with a floor so that a nearly constant one is not blown up."""
    spread = sample.std(0, correction=0)
    return spread + 0.1 * spread.mean() + 1e-6


def leading_axes(centred: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The first principal axes [count, width], and the variance along each."""
    with torch.random.fork_rng(devices=()):
        torch.default_generator.manual_seed(0)
        _, lengths, axes = torch.svd_lowrank(centred, min(count + 16, *centred.shape), niter=2)
    return axes[:, :count].T.contiguous(), lengths[:count].square() / len(centred)
