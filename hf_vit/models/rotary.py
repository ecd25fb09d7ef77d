"""Rotary positions along two axes, as DINOv3 has them (arXiv 2508.10104)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .layers import Attention, Context, Grid


@dataclass(frozen=True, kw_only=True)
class Rotation(Context):
    """Each is [batch or 1, 1, tokens, half the width of a head]."""

    cos: Tensor
    sin: Tensor


def rotation(
    grid: Grid, centres: Tensor, head_width: int, theta: float, bias: Tensor | None = None
) -> Rotation:
    """`centres` is [batch or 1, tokens, 2]. A token at 0 is not turned."""
    waves = head_width // 4  # for each axis
    frequencies = 1 / theta ** (torch.arange(waves, device=centres.device) / waves)
    angles = (2 * math.pi * centres[..., None] * frequencies).flatten(2)[:, None]
    return Rotation(grid, bias, cos=angles.cos(), sin=angles.sin())


class RotaryAttention(Attention[Rotation]):
    def positioned(self, x: Tensor, context: Rotation) -> Tensor:
        """Each channel of a head's first half turns in a plane with its twin in the second."""
        first, second = x.chunk(2, dim=-1)
        cos, sin = context.cos.to(x.dtype), context.sin.to(x.dtype)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
