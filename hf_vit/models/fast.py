"""Faster ways to the same numbers. Each steps aside under compilation, export and tracing."""

from collections.abc import Callable, Hashable
from contextvars import ContextVar
from functools import lru_cache, wraps
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn

T = TypeVar("T")

# PyTorch's default, MKL, leaves AVX-512 unused on AMD processors. With AVX2 alone it is the faster.
_ONEDNN = (
    torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
)
CPU_HAS_BF16 = _ONEDNN and torch.cpu._is_avx512_bf16_supported()
_ONEDNN_DTYPES = (torch.float32, torch.bfloat16) if CPU_HAS_BF16 else (torch.float32,)

# Token values in one slice of a batch. Larger activations fall out of the CPU's caches, and the
# allocator takes their pages anew from the system at every layer.
_SLICE_VALUES = 1_300_000
# Enough for a model that alternates between two image sizes.
_KEYS_KEPT = 2

# Kept outside the modules, so that copying, pickling and saving never see it.
_derived: WeakKeyDictionary[nn.Module, tuple[Hashable, Tensor, dict[Hashable, Tensor]]]
_derived = WeakKeyDictionary()
_dtypes: ContextVar[tuple[torch.dtype, ...]] = ContextVar("dtypes", default=_ONEDNN_DTYPES)


def _eager() -> bool:
    return not (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
    )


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


def derived(owner: nn.Module, weight: Tensor, key: Hashable, make: Callable[[], Tensor]) -> Tensor:
    """`make()`, a function of `weight` and `key`, remembered until either changes."""
    if not eager_cpu(weight) or needs_grad(weight):
        return make()
    # Writes through `.data`, as in LoRA merging and weight averaging, leave the version counter
    # alone, so a sample of the values is compared too.
    sample = weight.reshape(-1)[:: weight.numel() // 128 | 1]
    stamp = (weight.data_ptr(), weight.dtype, weight.is_inference() or weight._version)
    entry = _derived.get(owner)
    fresh = entry is not None and entry[0] == stamp and torch.equal(entry[1], sample)
    known = entry[2] if entry and fresh else {}
    if key not in known:
        with torch.inference_mode(False), torch.no_grad():
            known = dict([*known.items(), (key, make())][-_KEYS_KEPT:])
            _derived[owner] = (stamp, sample.clone(), known)
    return known[key]


def slice_size(pixels: Tensor, token_values: int) -> int | None:
    """How many images to run at a time, or None to run the batch whole."""
    if not eager_cpu(pixels) or torch.is_grad_enabled():
        return None
    size = max(1, _SLICE_VALUES // token_values)
    return size if size < len(pixels) else None


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool = False) -> Tensor:
    activation: tuple[str, list[float], str] = ("gelu", [], "none") if gelu else ("none", [], "")
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, *activation)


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


def _is_plain(layer: nn.Module) -> bool:
    """Whether calling `layer` is `F.linear` and no more: no adapter, quantization or hook."""
    return (
        type(layer) is nn.Linear
        and type(layer.weight) is nn.Parameter
        and "forward" not in vars(layer)
        and not (layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks)
    )


def linear(layer: nn.Linear, x: Tensor, gelu: bool = False) -> Tensor:
    """`layer(x)`, then GELU if asked, by the fastest matrix path there is."""
    if _ONEDNN and eager_cpu(x) and torch.backends.mkldnn.enabled and _is_plain(layer):
        weight, bias = layer.weight, layer.bias
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype
        usable = dtype in _dtypes.get() and weight.dtype in (dtype, torch.float32)
        if usable and not needs_grad(x, weight, bias):
            pack = torch.ops.mkldnn._reorder_linear_weight
            packed = derived(layer, weight, dtype, lambda: pack(weight.to(dtype), None))
            return _onednn(x.to(dtype), packed, bias if bias is None else bias.to(dtype), gelu)
        x = _Product.apply(x, weight, bias) if usable and dtype == torch.float32 else layer(x)
    else:
        x = layer(x)
    return F.gelu(x) if gelu else x


def with_stock_rounding(run: Callable[[], T]) -> T:
    """Call `run` with fp32 products left to PyTorch, in this thread only."""
    if not _eager():
        return run()
    previous = _dtypes.set(_ONEDNN_DTYPES[1:])
    try:
        return run()
    finally:
        _dtypes.reset(previous)
