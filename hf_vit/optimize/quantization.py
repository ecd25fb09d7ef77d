"""Choosing each layer's int8 scales and zero points from what it sees on real images."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hf_vit.inference.optimized.int8 import FUSED_GELUS, Quantization, quantize_weight
from hf_vit.models.base import Encoder
from hf_vit.models.layers import Mlp

# How much of the inputs' unevenness moves into the weights (SmoothQuant, arXiv 2211.10438).
MIGRATIONS = (0.5, 0.7, 0.9)
# A layer whose output would be further off than this, relatively, stays in floats.
WORST_ERROR = 0.08
# One scale for all channels after GELU lets the kernel fuse it. That is worth this much more error.
FUSED_ERROR = 1.5
ROWS_A_BATCH = 96
GELU_MINIMUM = -0.17


def _quantization(
    layer: nn.Linear, low: Tensor, high: Tensor, migration: float, sparse: bool
) -> Tensor:
    # After GELU, a channel that was silent on these images may fire on the next, and decide its
    # class. There, all but the wildest channels get the same wide range.
    span = (high - low).clamp(min=(high - low).quantile(0.97 if sparse else 0.25).item() + 1e-8)
    scale = span**migration / layer.weight.abs().amax(0).clamp(min=1e-6) ** (1 - migration)
    scale = scale * (span / scale).max() / 250
    # Codes start low, where bf16 counts most finely, with room below for new images.
    room = 2 if sparse else torch.minimum(span / scale, 255 - (high - low) / scale) / 2
    return torch.stack([1 / scale, (room - low / scale).round()]).bfloat16().float()


def _one_scale(high: Tensor) -> Tensor:
    """For all the channels after GELU."""
    inverse_scale = (250 / (high.max().clamp(min=1) - GELU_MINIMUM)).bfloat16().float()
    zero_point = (-GELU_MINIMUM * inverse_scale).ceil()
    return torch.stack([inverse_scale, zero_point])[:, None].repeat(1, len(high))


def _error(layer: nn.Linear, quantization: Tensor, bits: int, x: Tensor, exact: Tensor) -> float:
    inverse_scale, zero_point = quantization
    weight, scales = quantize_weight(layer, 1 / inverse_scale, bits)
    codes = (x * inverse_scale + zero_point).round().clamp(0, 255) - zero_point
    off = F.linear(codes, weight) * scales - exact
    return (off.norm(dim=1) / exact.norm(dim=1).clamp(min=1e-9)).square().mean().sqrt().item()


@torch.no_grad()
def choose_quantization(encoder: Encoder, batches: list[Tensor], bits: int) -> Quantization:
    """For the layers of an fp32 encoder that bear int8, from batches of normalized pixels."""
    layers = {
        n: m for n, m in encoder.blocks.named_modules(prefix="blocks") if type(m) is nn.Linear
    }
    seen: dict[nn.Module, list[tuple[Tensor, ...]]] = {layer: [] for layer in layers.values()}
    chance = torch.Generator().manual_seed(0)

    def note(layer: nn.Module, inputs: tuple[Tensor]) -> None:
        rows = inputs[0].flatten(0, -2)
        sample = rows[torch.randint(len(rows), (ROWS_A_BATCH,), generator=chance)]
        seen[layer].append((rows.amin(0)[None], rows.amax(0)[None], sample))

    hooks = [layer.register_forward_pre_hook(note) for layer in layers.values()]
    for batch in batches:
        encoder(batch)
    for hook in hooks:
        hook.remove()
    mlps = [each for each in encoder.modules() if isinstance(each, Mlp)]
    chosen, after_gelu = {}, {mlp.fc2 for mlp in mlps if mlp.activation != "swiglu"}
    fusable = {mlp.fc2 for mlp in mlps if mlp.activation in FUSED_GELUS}
    for name, layer in layers.items():
        lows, highs, rows = map(torch.cat, zip(*seen[layer], strict=True))
        rows = rows[:: -(-len(rows) // 256)]
        exact = F.linear(rows, layer.weight)
        low, high, sparse = lows.amin(0), highs.amax(0), layer in after_gelu
        tried = [
            _quantization(layer, low.clamp(max=GELU_MINIMUM) if sparse else low, high, each, sparse)
            for each in MIGRATIONS
        ]
        errors = [_error(layer, each, bits, rows, exact) for each in tried]
        best, error = tried[errors.index(min(errors))], min(errors)
        if layer in fusable:
            shared_error = _error(layer, _one_scale(high), bits, rows, exact)
            if shared_error <= min(WORST_ERROR, FUSED_ERROR * error):
                best = _one_scale(high)
        if error <= WORST_ERROR:
            chosen[name] = best
    return Quantization(chosen, bits)
