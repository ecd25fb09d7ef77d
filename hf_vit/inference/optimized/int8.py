"""Linear layers in int8, on oneDNN."""

import copy

import torch
from torch import Tensor, nn

from hf_vit.features.runtime import Runtime
from hf_vit.models.base import Encoder


def has_int8(runtime: Runtime) -> bool:
    """Without VNNI, int8 products can saturate, and are hardly faster."""
    usable = runtime.device.type == "cpu" and runtime.dtype != torch.float16
    return usable and torch.backends.mkldnn.is_available() and torch.cpu._is_vnni_supported()


def quantize_weight(layer: nn.Linear, input_scales: Tensor) -> tuple[Tensor, Tensor]:
    """Integer weights for inputs with these scales, and each row's scale."""
    weight = layer.weight.detach().float() * input_scales
    scales = weight.abs().amax(1).clamp(min=1e-12) / 127
    return (weight / scales[:, None]).round(), scales


class Int8Linear(nn.Module):
    """Each input channel has its own scale and zero point, or a few huge ones would drown the rest.

    Args:
        quantization: [2, inputs]: each channel's inverse scale and zero point. An input x becomes
            round(x * inverse scale + zero point), from 0 to 255.
    """

    def __init__(self, layer: nn.Linear, quantization: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        self.inverse_scale, self.zero_point = quantization.to(dtype)
        weight, self.scales = quantize_weight(layer, 1 / self.inverse_scale.float())
        self.bias = -(weight @ self.zero_point.float()) * self.scales
        if layer.bias is not None:
            self.bias += layer.bias.detach()
        self.packed = torch.ops.onednn.qlinear_prepack(weight.to(torch.int8), None)
        self.no_offsets = torch.zeros(len(weight), dtype=torch.long)

    def forward(self, x: Tensor) -> Tensor:
        codes = (
            torch.addcmul(self.zero_point, x, self.inverse_scale)
            .round_()
            .clamp_(0, 255)
            .to(torch.uint8)
        )
        weight = (self.packed, self.scales, self.no_offsets)
        return torch.ops.onednn.qlinear_pointwise(
            codes, 1.0, 0, *weight, self.bias, 1.0, 0, x.dtype, "none", [], ""
        )


def quantized(encoder: Encoder, quantization: dict[str, Tensor], dtype: torch.dtype) -> Encoder:
    """A copy of an fp32 encoder with the named layers in int8 and the rest in `dtype`."""
    layers = {name: encoder.get_submodule(name) for name in quantization}
    # deepcopy takes these in place of the layers, whose float weights are so never copied.
    swaps = {
        id(layer): Int8Linear(layer, quantization[name], dtype) for name, layer in layers.items()
    }
    return copy.deepcopy(encoder, swaps).to(dtype)
