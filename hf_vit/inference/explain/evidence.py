"""Evidence for a class: each token's contribution to its score, summed over the blocks.

A plain gradient is distorted wherever a token scales itself: in attention weights, in LayerNorm's
divisor and in GELU's gate. With those held constant the network is linear for this image, and
gradient × activation divides the score among the tokens (after LibraGrad, arXiv 2411.16760).
"""

from collections.abc import Callable
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hf_vit.heads.task import task_of
from hf_vit.inference.explain.attention import TokenMap, spread
from hf_vit.models.attend import sliced_attention
from hf_vit.models.base import EMBEDDINGS, Encoder, ImageClassifier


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


def evidence(model: ImageClassifier, pixels: Tensor, target: int | None) -> TokenMap:
    """For the predicted class, unless `target` names another."""
    grids = model.encoder.grids(*pixels.shape[-2:])
    first = _first_block(model.encoder)
    with torch.enable_grad(), Linearized():
        output = model(pixels, output_hidden_states=True, gradients_from=first)
    logits, states = output.logits[0].detach(), output.hidden_states[first + 1 :]
    target = int(logits.argmax()) if target is None else target
    direction = task_of(model.config).contrast(logits.float(), target)
    gradients = torch.autograd.grad(output.logits, states, direction[None].to(logits.dtype))
    grids = [grids[0], *grids][first + 1 :]
    shares = [
        spread((gradient[0].float() * state[0].detach()).sum(-1), grid, grids[0])
        for gradient, state, grid in zip(gradients, states, grids, strict=True)
    ]
    # Earlier blocks fade in: they draw finer lines, but some of their peaks lie in the background.
    total = sum(share * min(1, 1.5 * n / len(shares)) for n, share in enumerate(shares, 1))
    return logits, cast(Tensor, total), grids[0]
