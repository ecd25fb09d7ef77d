"""transformers' DINOv2, with or without registers. Phikon-v2 and Midnight are too."""

import math

from hf_vit.models.vit import HFViTConfig
from hf_vit.weights.sources.common import (
    Checkpoint,
    Json,
    Tensors,
)
from hf_vit.weights.sources.transformers_format import (
    activation_of,
    own_names,
    vit_fields,
)


def from_transformers(saved: Json, tensors: Tensors) -> Checkpoint:
    tensors = own_names(tensors, [(r"^dinov2(_with_registers)?\.", "")])
    has_registers = saved["model_type"] == "dinov2_with_registers"
    fields = {"patch_size": 16 if has_registers else 14} | vit_fields(saved)
    fields["mlp_ratio"] = saved.get("mlp_ratio", 4)
    if is_gated := saved.get("use_swiglu_ffn"):
        # Two thirds of the width, rounded up to a multiple of 8.
        width = saved.get("hidden_size", 768)
        hidden = int(int(width * fields["mlp_ratio"]) * 2 / 3)
        fields["mlp_ratio"] = 8 * math.ceil(hidden / 8) / width
    config = HFViTConfig(
        **fields,
        activation="swiglu" if is_gated else activation_of(saved),
        num_register_tokens=saved.get("num_register_tokens", 4) if has_registers else 0,
        antialias_positions=has_registers,
        layer_scale=saved.get("layerscale_value", 1.0),
        stock_rounding=True,
        pooling="class+mean" if "head.weight" in tensors else "class",
    )
    return Checkpoint(config, tensors)
