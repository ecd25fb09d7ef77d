"""The image tower of transformers' CLIP, up to the projection that serves to compare with text."""

import torch

from hf_vit.errors import HfVitError
from hf_vit.models.vit import HFViTConfig
from hf_vit.weights.sources.common import Checkpoint, Json, Tensors
from hf_vit.weights.sources.transformers_format import activation_of, own_names, vit_fields

_DEFAULTS = {"hidden_act": "quick_gelu", "layer_norm_eps": 1e-5, "patch_size": 32}
_NAMES = [
    (r"^vision_model\.", ""),
    (r"^embeddings\.class_embedding", "cls_token"),
    (r"^pre_layrnorm\.", "embed_norm."),  # as it is spelt there
]


def from_transformers(saved: Json, tensors: Tensors) -> Checkpoint:
    tower, tensors = _DEFAULTS | saved.get("vision_config", saved), own_names(tensors, _NAMES)
    if "head.weight" in tensors:
        raise HfVitError(
            "a CLIPForImageClassification is not supported, as its head skips the last norm. "
            "Train from the CLIP model that it was made from."
        )
    tensors.pop("visual_projection.weight", None)
    tower.pop("id2label", None)
    config = HFViTConfig(**vit_fields(tower), activation=activation_of(tower), pre_norm=True)
    for name in {"cls_token", "pos_embed"} & tensors.keys():
        tensors[name] = tensors[name].view(1, -1, tensors[name].shape[-1])
    tensors["patch_embed.proj.bias"] = torch.zeros(config.hidden_size)
    return Checkpoint(config, tensors)
