"""softmax(query × key) × value, for [batch, heads, tokens, width], by the fastest way there is."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import wrap_torch_function

from .fast import CPU_HAS_BF16, eager_cpu, needs_grad, private

# Up to this many scores a head, all are computed at once and kept for the backward pass.
_SHORT = 400 * 400
# Past it they are computed in slices that stay in the CPU's caches, of this many for each thread.
_SLICE_SCORES = 1_000_000


def attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, drop: float) -> Tensor:
    """`bias` has four dimensions. Its first may be shorter than the batch, and then repeats."""
    if query.is_cpu and query.shape[0] != 0 and not drop:
        # Plain matrix products are twice as fast as the fused kernel in bf16. That kernel also has
        # no gradient for a bias, and exports one with checks for masked rows.
        bf16 = CPU_HAS_BF16 and query.dtype == torch.bfloat16
        plain = bf16 or needs_grad(bias) or (bias is not None and torch.compiler.is_exporting())
        if plain and query.shape[-2] * key.shape[-2] <= _SHORT:
            return softmax_product(attention_scores(query, key, bias), value)
        if bf16 and bias is None and eager_cpu(query):
            return sliced_attention(query, key, value)
    if bias is not None and bias.shape[0] > 1:
        bias = bias.expand(query.shape[0] // bias.shape[0], *bias.shape).flatten(0, 1)
    return F.scaled_dot_product_attention(query, key, value, bias, drop)


def _scaled(query: Tensor) -> Tensor:
    return query.clone(memory_format=torch.contiguous_format).mul_(query.shape[-1] ** -0.5)


def attention_scores(query: Tensor, key: Tensor, bias: Tensor | None) -> Tensor:
    scores = _scaled(query) @ key.contiguous().mT
    if bias is None:
        return scores
    # Writing to a view would cost the backward pass a copy.
    add = Tensor.add if needs_grad(scores, bias) else Tensor.add_
    return add(scores.unflatten(0, (-1, bias.shape[0])), bias).flatten(0, 1)


def softmax_product(scores: Tensor, value: Tensor) -> Tensor:
    """`scores.softmax(-1) @ value`, on a CPU."""
    if eager_cpu(scores) and not needs_grad(scores, value):
        # Most of a softmax's time goes into each row's maximum, which only guards the range.
        # bf16 has the range of fp32, so it is cheaper to check afterwards.
        weights = scores.exp()
        totals = weights.sum(-1, keepdim=True)
        lowest, highest = totals.aminmax()
        if lowest > 1e-30 and highest < 1e30:
            return (weights @ value).div_(totals)
    return scores.softmax(-1) @ value


@wrap_torch_function(lambda *tensors: tensors)  # so that explanations can swap it
def sliced_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """In memory that grows with the tokens, and not with their square."""
    by_head = (each.contiguous().flatten(0, 1) for each in (_scaled(query), key, value))
    return _Sliced.apply(*by_head).view(query.shape)


def _slices(query: Tensor, key: Tensor) -> Iterator[tuple[slice, slice]]:
    """Heads and queries: several whole heads or, where one is too large, part of it."""
    rows = max(1, _SLICE_SCORES * torch.get_num_threads() // key.shape[1])
    heads = max(1, rows // query.shape[1])
    for head, row in product(range(0, len(query), heads), range(0, query.shape[1], rows)):
        yield slice(head, head + heads), slice(row, row + rows)


def _softmax_gradient(grad: Tensor, weights: Tensor) -> Tensor:
    if fused := private("_softmax_backward_data"):
        return fused(grad, weights, -1, weights.dtype)
    mean = (grad.float() * weights).sum(-1, keepdim=True)
    return (weights * (grad - mean)).to(weights.dtype)


class _Sliced(torch.autograd.Function):
    """The backward pass computes each slice's weights again."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        ctx.save_for_backward(query, key, value)
        out = torch.empty_like(query)
        for heads, rows in _slices(query, key):
            out[heads, rows] = softmax_product(query[heads, rows] @ key[heads].mT, value[heads])
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        query, key, value = ctx.saved_tensors
        grad, for_query = grad.contiguous(), torch.zeros_like(query)
        # Summed in fp32, and transposed, so that the large factor of each product never is.
        for_key, for_value = (torch.zeros(key.mT.shape) for _ in range(2))
        for heads, rows in _slices(query, key):
            weights = (query[heads, rows] @ key[heads].mT).softmax(-1)
            for_value[heads] += grad[heads, rows].mT @ weights
            if any(ctx.needs_input_grad[:2]):
                for_weights = grad[heads, rows] @ value[heads].mT
                for_scores = _softmax_gradient(for_weights, weights)
                for_query[heads, rows] = for_scores @ key[heads]
                for_key[heads] += query[heads, rows].mT @ for_scores
        return for_query, for_key.to(key.dtype).mT, for_value.to(value.dtype).mT
