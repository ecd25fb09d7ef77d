"""Linear layers in int8, on oneDNN."""

import copy
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hf_vit.features.runtime import Runtime
from hf_vit.models.base import Encoder
from hf_vit.models.layers import Mlp

# The activations that the kernel can apply by itself, and its name for each.
FUSED_GELUS = {"gelu": "none", "gelu_tanh": "tanh"}


class Quantization(NamedTuple):
    """How an encoder runs in int8."""

    # By the layer's name, [2, inputs]: each input channel's inverse scale and zero point. An input
    # x becomes round(x * inverse scale + zero point), from 0 to 255.
    layers: dict[str, Tensor]
    weight_bits: int = 8


def usable_weight_bits(runtime: Runtime) -> int:
    """The widest weights that this device multiplies exactly, or 0 where int8 does not pay.

    Without VNNI, pairs of products are summed in 16 bits, which only 7-bit weights cannot overflow.
    """
    is_cpu = runtime.device.type == "cpu" and runtime.dtype != torch.float16
    if not (is_cpu and torch.backends.mkldnn.is_available()):
        return 0
    if torch.cpu._is_vnni_supported():
        return 8
    return 7 if torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512") else 0


def quantize_weight(layer: nn.Linear, input_scales: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Integer weights for inputs with these scales, and each row's scale."""
    weight = layer.weight.detach().float() * input_scales
    scales = weight.abs().amax(1).clamp(min=1e-12) / (2 ** (bits - 1) - 1)
    return (weight / scales[:, None]).round(), scales


class Int8Linear(nn.Module):
    """Each input channel has its own scale and zero point, or a few huge ones drown the rest."""

    def __init__(self, layer: nn.Linear, inputs: Tensor, bits: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.inverse_scale, self.zero_point = inputs.to(dtype)
        weight, self.scales = quantize_weight(layer, 1 / self.inverse_scale.float(), bits)
        self.bias = -(weight @ self.zero_point.float()) * self.scales
        if layer.bias is not None:
            self.bias += layer.bias.detach()
        self.packed = torch.ops.onednn.qlinear_prepack(weight.to(torch.int8), None)
        self.no_offsets = torch.zeros(len(weight), dtype=torch.long)

    def codes(self, x: Tensor) -> Tensor:
        levels = torch.addcmul(self.zero_point, x, self.inverse_scale)
        return levels.round_().clamp_(0, 255).to(torch.uint8)

    def product(
        self,
        codes: Tensor,
        dtype: torch.dtype | None,
        scale: float = 1.0,
        zero_point: int = 0,
        gelu: str | None = None,
    ) -> Tensor:
        """With no `dtype`, the result is codes too, at this scale and zero point."""
        weight = (self.packed, self.scales, self.no_offsets, self.bias)
        activation: tuple[str, list[float], str] = ("gelu", [], gelu) if gelu else ("none", [], "")
        return torch.ops.onednn.qlinear_pointwise(
            codes, 1.0, 0, *weight, scale, zero_point, dtype, *activation
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.product(self.codes(x), x.dtype)


class Int8Mlp(nn.Module):
    """The first product applies GELU and writes the second's codes, so no wide floats are stored.

    The kernel has one output scale, so all of the second layer's inputs must share theirs.
    """

    def __init__(self, first: Int8Linear, second: Int8Linear, gelu: str) -> None:
        super().__init__()
        self.first, self.second, self.gelu = first, second, gelu
        self.hidden_scale = 1 / float(second.inverse_scale[0])
        self.hidden_zero_point = int(second.zero_point[0])

    def forward(self, x: Tensor) -> Tensor:
        codes = self.first.codes(x)
        hidden = self.first.product(
            codes, None, self.hidden_scale, self.hidden_zero_point, self.gelu
        )
        return self.second.product(hidden, x.dtype)


def quantized(encoder: Encoder, quantization: Quantization, dtype: torch.dtype) -> Encoder:
    """A copy of an fp32 encoder with the named layers in int8 and the rest in `dtype`."""
    layers, bits = quantization
    linears = {}
    for name, inputs in layers.items():
        layer = encoder.get_submodule(name)
        assert isinstance(layer, nn.Linear)
        linears[id(layer)] = Int8Linear(layer, inputs, bits, dtype)
    mlps = {}
    for name, mlp in encoder.named_modules():
        if isinstance(mlp, Mlp) and {f"{name}.fc1", f"{name}.fc2"} <= layers.keys():
            hidden = layers[f"{name}.fc2"]
            if mlp.activation in FUSED_GELUS and (hidden == hidden[:, :1]).all():
                pair = linears[id(mlp.fc1)], linears[id(mlp.fc2)]
                mlps[id(mlp)] = Int8Mlp(*pair, FUSED_GELUS[mlp.activation])
    # deepcopy takes these in place of the layers, whose float weights are so never copied.
    return copy.deepcopy(encoder, {**linears, **mlps}).to(dtype)
