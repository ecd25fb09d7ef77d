"""transformers' DINOv3 ViTs."""

from hf_vit.models.vit import HFViTConfig
from hf_vit.weights.sources.common import Checkpoint, Json, Tensors, copied, require
from hf_vit.weights.sources.transformers_format import activation_of, own_names, vit_fields

_DEFAULTS = {
    "hidden_size": 384,
    "intermediate_size": 1536,
    "num_attention_heads": 6,
    "layer_norm_eps": 1e-5,
}


def from_transformers(saved: Json, tensors: Tensors) -> Checkpoint:
    saved, tensors = _DEFAULTS | saved, own_names(tensors, [(r"^dinov3_vit\.", "")])
    require(saved, proj_bias=True, mlp_bias=True)
    if is_gated := saved.get("use_gated_mlp"):
        require({"hidden_act": "gelu"} | saved, hidden_act="silu")
    config = HFViTConfig(
        **vit_fields(saved) | copied(saved, "num_register_tokens rope_theta"),
        activation="swiglu" if is_gated else activation_of(saved),
        qkv_bias="blocks.0.attn.qkv.bias" in tensors,
        positions="rotary",
        layer_scale=saved.get("layerscale_value", 1.0),
    )
    return Checkpoint(config, tensors)
