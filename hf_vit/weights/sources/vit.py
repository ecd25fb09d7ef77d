"""transformers' ViT. Phikon is one."""

from hf_vit.models.vit import HFViTConfig
from hf_vit.weights.sources.common import Checkpoint, Json, Tensors, require
from hf_vit.weights.sources.transformers_format import activation_of, own_names, vit_fields


def from_transformers(saved: Json, tensors: Tensors) -> Checkpoint:
    tensors = own_names(tensors, [(r"^vit\.", ""), (r"^pooler\.dense\.", "pooler.")])
    has_pooler = "pooler.weight" in tensors
    if has_pooler:
        require(saved, pooler_act="tanh")
    fields = {"layer_norm_eps": 1e-12} | vit_fields(saved)
    config = HFViTConfig(**fields, activation=activation_of(saved), tanh_pooler=has_pooler)
    return Checkpoint(config, tensors)
