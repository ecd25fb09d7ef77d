"""What transformers' checkpoints have in common."""

from hf_vit.errors import HfVitError
from hf_vit.weights.sources.common import (
    Json,
    Rules,
    Tensors,
    copied,
    join,
    rename,
    require,
    square,
)

# These cover the names on the Hub and those that recent versions of transformers use in memory,
# which reach the disk in Trainer checkpoints.
_NAMES = [
    (r"^classifier\.", "head."),
    (r"^(post_)?layernorm\.", "norm."),
    (r"^embeddings\.cls_token", "cls_token"),
    (r"^embeddings\.register_tokens", "reg_token"),
    (r"^embeddings\.position_embedding(s|\.weight)", "pos_embed"),
    (r"^embeddings\.patch_embeddings?\.(projection\.)?", "patch_embed.proj."),
    (r"^(encoder\.layers?|(model\.)?layers?)\.", "blocks."),
    (r"\.(layernorm_before|layer_norm1)\.", ".norm1."),
    (r"\.(layernorm_after|layer_norm2)\.", ".norm2."),
    (r"\.self_attn\.", ".attention."),
    (r"\.attention\.(output\.dense|o_proj|out_proj)\.", ".attn.proj."),
    (r"\.attention\.(?:attention\.|self\.)?([qkv])(?:uery|ey|alue|_proj)\.", r".attn.\1."),
    (r"\.(intermediate\.dense|mlp\.weights_in)\.", ".mlp.fc1."),
    (r"\.(output\.dense|mlp\.weights_out|mlp\.down_proj)\.", ".mlp.fc2."),
    (r"\.layer_scale(\d)\.lambda1", r".add\1.gain"),
]
_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "quick_gelu": "quick_gelu",
}


def own_names(tensors: Tensors, first: Rules) -> Tensors:
    """`first` are the family's own rules."""
    tensors = rename(tensors, [*first, *_NAMES])
    join(tensors, [".attn.q.", ".attn.k.", ".attn.v."], ".attn.qkv.")
    join(tensors, [".mlp.gate_proj.", ".mlp.up_proj."], ".mlp.fc1.")
    return rename(tensors, [(r"\.mlp\.up_proj\.", ".mlp.fc1.")])  # where there is no gate


def activation_of(saved: Json) -> str:
    if (name := saved.get("hidden_act", "gelu")) not in _ACTIVATIONS:
        raise HfVitError(f"hidden_act={name!r} is not supported, only {', '.join(_ACTIVATIONS)}.")
    return _ACTIVATIONS[name]


def block_fields(saved: Json) -> Json:
    """The config fields that all families name alike."""
    require(saved, num_channels=3)
    if saved.get("problem_type") == "regression":
        raise HfVitError("regression models are not supported.")
    fields = copied(saved, "qkv_bias layer_norm_eps drop_path_rate id2label problem_type")
    fields |= {
        name: square(name, side) for name, side in copied(saved, "image_size patch_size").items()
    }
    on_attention = saved.get("attention_probs_dropout_prob", saved.get("attention_dropout"))
    return fields | {
        "dropout": saved.get("hidden_dropout_prob", 0.0),
        "attention_dropout": on_attention or 0.0,
    }


def vit_fields(saved: Json) -> Json:
    sizes = copied(saved, "hidden_size num_hidden_layers num_attention_heads")
    mlp_ratio = saved.get("intermediate_size", 3072) / saved.get("hidden_size", 768)
    return block_fields(saved) | sizes | {"mlp_ratio": mlp_ratio}
