"""Muon (Jordan et al., 2024), which learns far more than AdamW from a few thousand steps.

`torch.optim.Muon` takes neither convolutions nor the parameters that need AdamW.
"""

from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.95
# Five rounds of this odd polynomial bring every singular value from (0, 1] to about 1.
ROUNDS, POLYNOMIAL = 5, (3.4445, -4.775, 2.0315)
# The size of AdamW's usual step, so that one learning rate suits both (arXiv 2502.16982).
ADAMW_RMS = 0.2


def orthogonalized(matrix: Tensor) -> Tensor:
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalized(matrix.T).T
    linear, cubic, quintic = POLYNOMIAL
    matrix = matrix / matrix.norm().clamp(min=1e-12)
    for _ in range(ROUNDS):
        gram = matrix @ matrix.T
        matrix = matrix.addmm(
            gram.addmm(gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear
        )
    return matrix


class Muon(torch.optim.AdamW):
    """Groups marked `orthogonal` step along their orthogonalized momentum; the rest are AdamW's."""

    def __init__(self, groups: Any, dtype: torch.dtype, **settings: Any) -> None:
        # The fused kernel would take over unscaling fp16 gradients, for its own groups alone.
        settings["fused"] = dtype != torch.float16
        super().__init__(groups, **settings)
        self.dtype = torch.bfloat16 if dtype == torch.bfloat16 else torch.float32

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"] if group["orthogonal"] else ():
                if weight.grad is None:
                    continue
                if not (state := self.state[weight]):
                    state.update(step=torch.zeros(()), momentum=torch.zeros_like(weight))
                momentum = state["momentum"].lerp_(weight.grad, 1 - MOMENTUM)
                ahead = weight.grad.lerp(momentum, MOMENTUM).flatten(1).to(self.dtype)
                rate = group["lr"] * ADAMW_RMS * max(ahead.shape) ** 0.5
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(orthogonalized(ahead).reshape_as(weight), alpha=rate)
                weight.grad = None  # so that AdamW passes it over
        return super().step(closure)
