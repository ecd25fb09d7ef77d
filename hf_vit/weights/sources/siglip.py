"""The image tower of transformers' SigLIP, and of SigLIP2 at a fixed resolution."""

from hf_vit.models.vit import HFViTConfig
from hf_vit.weights.sources.common import Checkpoint, Json, Tensors, copied
from hf_vit.weights.sources.transformers_format import activation_of, own_names, vit_fields

_NAMES = [
    (r"^vision_model\.", ""),
    (r"^head\.probe", "attention_pool.latent"),
    (r"^head\.attention\.in_proj_", "attention_pool.qkv."),
    (r"^head\.attention\.out_proj\.", "attention_pool.proj."),
    (r"^head\.layernorm\.", "attention_pool.norm."),
    (r"^head\.mlp\.", "attention_pool.mlp."),
]


def from_transformers(saved: Json, tensors: Tensors) -> Checkpoint:
    tower = {"hidden_act": "gelu_pytorch_tanh"} | saved.get("vision_config", saved)
    tensors = own_names(tensors, _NAMES)
    if "pos_embed" in tensors:
        tensors["pos_embed"] = tensors["pos_embed"][None]
    for kind in ("weight", "bias"):
        if (qkv := tensors.pop(f"attention_pool.qkv.{kind}", None)) is not None:
            query, key_and_value = qkv.tensor_split([len(qkv) // 3])
            tensors[f"attention_pool.q.{kind}"] = query.clone()
            tensors[f"attention_pool.kv.{kind}"] = key_and_value.clone()
    has_pool = "attention_pool.latent" in tensors
    config = HFViTConfig(
        **vit_fields(tower | copied(saved, "id2label problem_type")),
        activation=activation_of(tower),
        class_token=False,
        attention_pool=has_pool,
        # transformers' classifier passes the pool by.
        pooling="attention" if has_pool and "head.weight" not in tensors else "mean",
    )
    return Checkpoint(config, tensors)
