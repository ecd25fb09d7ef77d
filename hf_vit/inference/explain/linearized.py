"""A forward pass whose gradient is that of a linear network (after LibraGrad, arXiv 2411.16760).

A plain gradient is distorted wherever a token scales itself: in attention weights, in LayerNorm's
divisor and in an activation's gate. Here those are held constant.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hf_vit.errors import HfVitError
from hf_vit.models.attend import sliced_attention

# Functions that are linear already, or linear in pieces that meet at zero, as ReLU is. A product of
# queries and keys is here too, since only a softmax that is held constant reads it.
_LINEAR = frozenset(
    """get getitem setitem add avg_pool2d batch_norm cat chunk clone contiguous conv2d div dropout
    embedding expand flatten float gather index_select linear matmul max_pool2d mean mul neg pad
    permute relu repeat requires_grad reshape roll split squeeze stack sub sum to transpose unbind
    unflatten unsqueeze view view_as""".split()
)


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


def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    fixed = x.detach()
    if approximate == "tanh":
        swing = (math.sqrt(2 / math.pi) * (fixed + 0.044715 * fixed**3)).tanh_()
    else:
        swing = (fixed * 0.5**0.5).erf_()
    return x * swing.add_(1).mul_(0.5)


def _tanh(x: Tensor) -> Tensor:
    return x * (x.detach().tanh() / x.detach()).nan_to_num(1)


def _shared_product(first: Tensor, second: Any) -> Tensor:
    """Where both factors depend on the image, as in SwiGLU, each gets half of the credit."""
    if not (isinstance(second, Tensor) and second.grad_fn):
        return first * second
    return (first * second.detach() + first.detach() * second) / 2


def _fixed_weights(attention: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda query, key, *rest: attention(query.detach(), key.detach(), *rest)


_LINEARIZED: dict[Any, Callable[..., Tensor]] = {
    F.layer_norm: _layer_norm,
    F.gelu: _gelu,
    F.silu: lambda x, inplace=False: x * x.detach().sigmoid(),
    Tensor.tanh: _tanh,
    Tensor.mul: _shared_product,
    F.scaled_dot_product_attention: _fixed_weights(F.scaled_dot_product_attention),
    sliced_attention: _fixed_weights(sliced_attention),
    Tensor.softmax: lambda scores, dim: scores.detach().softmax(dim),
}


class Linearized(TorchFunctionMode):
    """Swaps those functions in the current thread alone, and leaves the model untouched."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _LINEARIZED and args[0].requires_grad:
            return _LINEARIZED[func](*args, **(kwargs or {}))
        result = func(*args, **(kwargs or {}))
        depends_on_image = isinstance(result, Tensor) and result.requires_grad
        if depends_on_image and func.__name__.strip("_") not in _LINEAR:
            raise HfVitError(
                f"Evidence cannot be traced through this model's `{func.__name__}`, and would be "
                "wrong. Use the method rollout."
            )
        return result
