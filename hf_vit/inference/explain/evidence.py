"""Evidence for a class: each token's contribution to its score, summed over the blocks.

A plain gradient is distorted wherever a token scales itself: in attention weights, in LayerNorm's
divisor and in GELU's gate. With those held constant the network is linear for this image, and
gradient × activation divides the score among the tokens (after LibraGrad, arXiv 2411.16760).
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hf_vit.heads.task import task_of
from hf_vit.inference.explain.attention import TokenMap, spread
from hf_vit.models.attend import sliced_attention
from hf_vit.models.base import EMBEDDINGS, Encoder, ImageClassifier

# A block counts in full from two thirds of the way up.
FADE_IN = 1.5


def _layer_norm(
    x: Tensor,
    shape: Any,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    return _FixedDivisor.apply(x, weight, bias, eps)


class _FixedDivisor(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
    ) -> Tensor:
        normed, _, inverse_spread = torch.native_layer_norm(x, x.shape[-1:], weight, bias, eps)
        ctx.save_for_backward(inverse_spread.to(x.dtype), weight)
        return normed

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inverse_spread, weight = ctx.saved_tensors
        grad = grad * inverse_spread if weight is None else (grad * weight).mul_(inverse_spread)
        return grad.sub_(grad.mean(-1, keepdim=True)), None, None, None


def _gelu(x: Tensor) -> Tensor:
    return x * (x.detach() * 0.5**0.5).erf_().add_(1).mul_(0.5)


def _fixed_weights(attention: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda query, key, *rest: attention(query.detach(), key.detach(), *rest)


_LINEARIZED: dict[Any, Callable[..., Tensor]] = {
    F.layer_norm: _layer_norm,
    F.gelu: _gelu,
    F.scaled_dot_product_attention: _fixed_weights(F.scaled_dot_product_attention),
    sliced_attention: _fixed_weights(sliced_attention),
    Tensor.softmax: lambda scores, dim: scores.detach().softmax(dim),
}


class Linearized(TorchFunctionMode):
    """Swaps those functions in the current thread alone, and leaves the model untouched."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _LINEARIZED and args[0].requires_grad:
            func = _LINEARIZED[func]
        return func(*args, **(kwargs or {}))


def _first_block(encoder: Encoder) -> int:
    """Where the backward pass ends.

    The first blocks add more noise than evidence, so they are left out unless the head reads them.
    """
    a_quarter_in = len(encoder.blocks) // 4
    return min([a_quarter_in if a_quarter_in else EMBEDDINGS, *encoder.config.extra_pooled_blocks])


def evidence(
    model: ImageClassifier, pixels: Tensor, targets: Sequence[int | None]
) -> list[TokenMap]:
    """For each image's target class or, where that is None, its predicted one."""
    first, task = _first_block(model.encoder), task_of(model.config)
    with torch.enable_grad(), Linearized():
        output = model(pixels, output_hidden_states=True, gradients_from=first)
    logits, states = output.logits.detach(), output.hidden_states[first + 1 :]
    contrasts = [
        task.contrast(own.float(), int(own.argmax()) if target is None else target)
        for own, target in zip(logits, targets, strict=True)
    ]
    gradients = torch.autograd.grad(output.logits, states, torch.stack(contrasts).to(logits.dtype))
    grids = model.encoder.grids(*pixels.shape[-2:])
    grids = [grids[0], *grids][first + 1 :]  # one for each state
    maps = logits.new_zeros(len(pixels), grids[0].tokens, dtype=torch.float32)
    for place, (gradient, state, grid) in enumerate(zip(gradients, states, grids, strict=True), 1):
        # Earlier blocks fade in: they draw finer lines, but may peak in the background.
        weight = min(1, FADE_IN * place / len(states))
        for total, shares in zip(maps, (gradient.float() * state.detach()).sum(-1), strict=True):
            total += weight * spread(shares, grid, grids[0])
    return [(own, values, grids[0]) for own, values in zip(logits, maps, strict=True)]
