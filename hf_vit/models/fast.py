"""Faster ways to the same numbers. Each steps aside under compilation, export and tracing.

This file is published with the weights and must outlive today's PyTorch. It reaches private names
only through `private`, and takes the plain path when one is missing.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, lru_cache, reduce, wraps
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

T = TypeVar("T")


def private(path: str, owner: Any = torch) -> Any:
    """A name that PyTorch does not promise to keep, or None once it has gone."""
    return reduce(lambda inner, name: getattr(inner, name, None), path.split("."), owner)


# PyTorch's default, MKL, leaves AVX-512 unused on AMD processors. With AVX2 alone it is the faster.
_ONEDNN = (
    torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
)
_supports_bf16 = private("cpu._is_avx512_bf16_supported")
CPU_HAS_BF16 = bool(_ONEDNN and _supports_bf16 and _supports_bf16())
_ONEDNN_DTYPES = (torch.float32, torch.bfloat16) if CPU_HAS_BF16 else (torch.float32,)
_LINEAR, _PACK = "ops.mkldnn._linear_pointwise", "ops.mkldnn._reorder_linear_weight"

# Token values in one slice of a batch. Larger activations fall out of the CPU's caches, and the
# allocator takes their pages anew from the system at every layer.
_SLICE_VALUES = 1_300_000
# Enough for a model that alternates between two image sizes.
_KEYS_KEPT = 2

# For each module, what was derived from its weights: packed copies, resized positions.
WeightCache = dict[nn.Module, dict[Hashable, Tensor]]
_cache: ContextVar[WeightCache | None] = ContextVar("cache", default=None)
_dtypes: ContextVar[tuple[torch.dtype, ...]] = ContextVar("dtypes", default=_ONEDNN_DTYPES)


def _eager() -> bool:
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    under_vmap = private("_C._are_functorch_transforms_active")
    return under_vmap is not None and not under_vmap()


def eager_cpu(x: Tensor) -> bool:
    return _eager() and x.is_cpu and type(x) in (Tensor, nn.Parameter)


def needs_grad(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def per_shape(function: Callable[..., T]) -> Callable[..., T]:
    """Remember a function of shapes and devices alone."""
    # Tensors made in inference mode could not take part in a later backward pass.
    remembered = lru_cache(maxsize=64)(torch.inference_mode(False)(function))

    @wraps(function)
    def choose(*args: Hashable) -> T:
        return remembered(*args) if _eager() else function(*args)

    return choose


@contextmanager
def frozen_weights(kept: WeightCache) -> Iterator[None]:
    """For a model's owner, who promises never to change the weights that need no gradient.

    What follows from those is then worked out once, and `kept`. Anywhere else nothing is kept, as
    no check short of reading every weight would notice a write through `.data`.
    """
    previous = _cache.set(kept)
    try:
        yield
    finally:
        _cache.reset(previous)


def _is_frozen(weight: Tensor) -> bool:
    return eager_cpu(weight) and not weight.requires_grad and _cache.get() is not None


def derived(owner: nn.Module, weight: Tensor, key: Hashable, make: Callable[[], Tensor]) -> Tensor:
    """`make()`, a function of `weight` and `key`. It is kept only within `frozen_weights`."""
    if not _is_frozen(weight) or (kept := _cache.get()) is None:
        return make()
    known = kept.get(owner, {})
    if key not in known:
        with torch.inference_mode(False), torch.no_grad():
            known = kept[owner] = dict([*known.items(), (key, make())][-_KEYS_KEPT:])
    return known[key]


def slice_size(pixels: Tensor, token_values: int) -> int | None:
    """How many images to run at a time, or None to run the batch whole."""
    if not eager_cpu(pixels) or torch.is_grad_enabled():
        return None
    size = max(1, _SLICE_VALUES // token_values)
    return size if size < len(pixels) else None


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None, gelu: str | None = None) -> Tensor:
    activation: tuple[str, list[float], str] = ("gelu", [], gelu) if gelu else ("none", [], "")
    return private(_LINEAR)(x, weight, bias, *activation)


@cache
def _gives_a_product(kernel: Any, pack: Any) -> bool:
    """Whether the private kernels still take these arguments and mean the same by them."""
    x = torch.linspace(-1, 1, 12, dtype=torch.float32, device="cpu").view(3, 4)
    weight, bias = x[:2].clone(), x[2, :2].clone()
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            expected = F.gelu(F.linear(x, weight, bias))
            results = [_onednn(x, each, bias, "none") for each in (weight, pack(weight, None))]
        return all(torch.allclose(result, expected, atol=1e-5) for result in results)
    except Exception:
        return False


def _has_onednn() -> bool:
    is_on = _ONEDNN and bool(torch.backends.mkldnn.enabled)
    return is_on and _gives_a_product(private(_LINEAR), private(_PACK))


class _Product(torch.autograd.Function):
    """`F.linear` on oneDNN, in both directions."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return _onednn(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        for_x, for_weight, for_bias = ctx.needs_input_grad
        rows = grad.flatten(0, -2)
        weight_grad = None
        if for_weight:
            # The left operand is copied to transpose it, so it should be the narrower one.
            x = x.flatten(0, -2)
            if x.shape[1] < rows.shape[1]:
                weight_grad = _Product.apply(x.T, rows.T, None).T
            else:
                weight_grad = _Product.apply(rows.T, x.T, None)
        x_grad = _Product.apply(grad, weight.T, None) if for_x else None
        return x_grad, weight_grad, rows.sum(0) if for_bias else None


def product(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T` in fp32, with no gradient."""
    return (
        _onednn(x, weight, None) if eager_cpu(x) and x.numel() and _has_onednn() else x @ weight.T
    )


def _is_plain(layer: nn.Module) -> bool:
    """Whether calling `layer` is `F.linear` and no more: no adapter, quantization or hook."""
    if type(layer) is not nn.Linear or type(layer.weight) is not nn.Parameter:
        return False
    hooks = [
        private(name, owner)
        for owner, prefix in ((layer, "_"), (nn.modules.module, "_global_"))
        for name in (
            f"{prefix}forward_hooks",
            f"{prefix}forward_pre_hooks",
            f"{prefix}backward_hooks",
        )
    ]
    return "forward" not in vars(layer) and all(each is not None and not each for each in hooks)


def linear(layer: nn.Linear, x: Tensor, gelu: str | None = None) -> Tensor:
    """`layer(x)` by the fastest path there is; then GELU, if its `approximate` is given."""
    if eager_cpu(x) and _has_onednn() and _is_plain(layer):
        weight = layer.weight
        bias: Tensor | None = layer.bias
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype
        usable = dtype in _dtypes.get() and weight.dtype in (dtype, torch.float32)
        if usable and not needs_grad(x, weight, bias):
            bias = bias if bias is None else bias.to(dtype)
            return _onednn(x.to(dtype), _operand(layer, dtype), bias, gelu)
        x = _Product.apply(x, weight, bias) if usable and dtype == torch.float32 else layer(x)
    else:
        x = layer(x)
    return F.gelu(x, approximate=gelu) if gelu else x


def _operand(layer: nn.Linear, dtype: torch.dtype) -> Tensor:
    """The weight, packed for the kernel where that can be done once."""
    weight: Tensor = layer.weight
    if not _is_frozen(weight):
        return weight.to(dtype)
    return derived(layer, weight, dtype, lambda: private(_PACK)(weight.to(dtype), None))


def with_stock_rounding(run: Callable[[], T]) -> T:
    """Call `run` with fp32 products left to PyTorch, in this thread only."""
    if not _eager():
        return run()
    previous = _dtypes.set(_ONEDNN_DTYPES[1:])
    try:
        return run()
    finally:
        _dtypes.reset(previous)
