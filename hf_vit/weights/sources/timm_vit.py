"""timm's ViTs: plain, DeiT, DINOv2, DINOv3, CLIP and SigLIP, and the pathology models built so.

UNI2 and Virchow get their design from the caller's arguments, so it is read from the tensors
wherever those show it. The name gives the rest.
"""

import math
import re
from typing import Any

import torch
import torch.nn.functional as F

from hf_vit.errors import HfVitError
from hf_vit.models.vit import HFViTConfig
from hf_vit.weights.sources.common import (
    Checkpoint,
    Json,
    Tensors,
    join,
    rename,
)
from hf_vit.weights.sources.timm_format import (
    TIMM_NAMES,
    check_model_args,
    timm_labels,
    timm_preprocessing,
)

TIMM_NAME = re.compile(
    r"(?:vit|deit3?)_(?P<size>tiny|small|base|large|huge|giant|giantopt|gigantic|so400m|7b)"
    r"(?:_plus)?_patch\d+(?:_reg\d)?"
    r"(?:_(?P<family>clip|siglip|dinov2|dinov3)(?:_quickgelu|_gap|_qkvb)?)?(?:_\d+)?"
)
# By the size in the name, and the width. The second giant is DINOv2's, which UNI2 shares.
_HEADS = {
    ("tiny", 192): 3,
    ("small", 384): 6,
    ("base", 768): 12,
    ("large", 1024): 16,
    ("so400m", 1152): 16,
    ("huge", 1280): 16,
    ("giant", 1408): 16,
    ("giant", 1536): 24,
    ("giantopt", 1536): 16,
    ("gigantic", 1664): 16,
    ("7b", 4096): 32,
}
# The designs that came with SigLIP2. timm runs the earlier ones with the exact GELU.
_TANH_GELU = re.compile(
    r"(base_patch32|giantopt_patch16|so400m_patch16)_siglip|large_patch16_siglip(_gap)?_512"
)
_UNDERSTOOD_ARGUMENTS = (
    "class_token depth dynamic_img_size embed_dim global_pool img_size init_values mlp_ratio "
    "no_embed_class num_heads patch_size pre_norm qkv_bias reg_tokens"
)
# With no pooling of its own, Virchow is read by its class token and its mean patch token.
_POOLINGS = {"token": "class", "avg": "mean", "map": "attention", "": "class+mean"}
_NAMES = [
    *TIMM_NAMES,
    (r"^norm_pre\.", "embed_norm."),
    (r"^attn_pool\.", "attention_pool."),
    (r"\.(?:ls(\d)\.gamma|gamma_(\d))$", r".add\1\2.gain"),
]


def from_timm(saved: Json, tensors: Tensors, name: re.Match[str]) -> Checkpoint:
    arguments, tensors = check_model_args(saved, _UNDERSTOOD_ARGUMENTS), _own_tensors(tensors)
    if lacking := {"patch_embed.proj.weight", "blocks.0.mlp.fc2.weight"} - tensors.keys():
        raise HfVitError(f"its tensors do not fit the architecture: {min(lacking)} is missing.")
    width, _, patch, _ = tensors["patch_embed.proj.weight"].shape
    hidden = tensors["blocks.0.mlp.fc2.weight"].shape[1]
    family, labels = name["family"], timm_labels(saved)
    if family == "clip" and "head.bias" in tensors and not tensors["head.bias"].any():
        # What timm keeps as the head of an untuned CLIP is its projection, which names no class.
        tensors, labels = {n: t for n, t in tensors.items() if not n.startswith("head.")}, None
    preprocessing = timm_preprocessing(saved)
    config = HFViTConfig(
        id2label=labels,
        image_size=patch * _settle_positions(tensors) or preprocessing.size[0],
        patch_size=patch,
        hidden_size=width,
        num_hidden_layers=len({n.split(".")[1] for n in tensors if n.startswith("blocks.")}),
        num_attention_heads=arguments.get("num_heads") or heads_of(name, width),
        mlp_ratio=hidden / width,
        activation=activation_of(name, len(tensors.get("blocks.0.mlp.fc1.bias", ())) > hidden),
        qkv_bias="blocks.0.attn.qkv.bias" in tensors,
        layer_norm_eps=1e-5 if family in ("clip", "dinov3") else 1e-6,
        layer_scale=1.0 if "blocks.0.add1.gain" in tensors else None,
        positions="rotary" if family == "dinov3" else "learned",
        antialias_positions=True,
        class_token="cls_token" in tensors,
        num_register_tokens=_count(tensors, "reg_token"),
        pre_norm="embed_norm.weight" in tensors,
        attention_pool="attention_pool.latent" in tensors,
        pooling=_pooling(saved | arguments, name),
        stock_rounding=family == "dinov2",
    )
    return Checkpoint(config, tensors, preprocessing)


def heads_of(name: re.Match[str], width: int) -> int:
    """The one size that no tensor shows."""
    if "huge_plus" in name[0] and width == 1280:
        return 20
    if (name["size"], width) not in _HEADS:
        raise HfVitError(
            f"the number of heads of a {name[0]} that is {width} wide is unknown. Add it to "
            'config.json, as in "model_args": {"num_heads": 16}.'
        )
    return _HEADS[name["size"], width]


def activation_of(name: re.Match[str], is_gated: bool) -> Any:
    if is_gated:
        return "swiglu"
    if "quickgelu" in name[0]:
        return "quick_gelu"
    return "gelu_tanh" if _TANH_GELU.search(name[0]) else "gelu"


def _pooling(saved: Json, name: re.Match[str]) -> Any:
    is_averaged = name["family"] == "dinov3" or "_gap" in name[0]
    usual = "avg" if is_averaged else "map" if name["family"] == "siglip" else "token"
    if (pooling := saved.get("global_pool", usual)) not in _POOLINGS:
        raise HfVitError(f"global_pool={pooling!r} is not supported.")
    return _POOLINGS[pooling]


def _count(tensors: Tensors, tokens: str) -> int:
    return tensors[tokens].shape[1] if tokens in tensors else 0


def _own_tensors(tensors: Tensors) -> Tensors:
    tensors = rename(tensors, _NAMES)
    join(tensors, [".mlp.fc1_g.", ".mlp.fc1_x."], ".mlp.fc1.")
    for stem in [name.removesuffix("q_bias") for name in tensors if name.endswith(".q_bias")]:
        query, value = tensors.pop(f"{stem}q_bias"), tensors.pop(f"{stem}v_bias")
        tensors[f"{stem}qkv.bias"] = torch.cat([query, torch.zeros_like(query), value])
    if (
        filters := tensors.get("patch_embed.proj.weight")
    ) is not None and "embed_norm.bias" in tensors:
        tensors.setdefault("patch_embed.proj.bias", torch.zeros(len(filters)))  # CLIP has none.
    return tensors


def _settle_positions(tensors: Tensors) -> int:
    """Our table has rows for the class token and the patches. Gives the side of its grid.

    timm's has rows for the registers too, or for the patches alone.
    """
    if (table := tensors.get("pos_embed")) is None:
        return 0
    classes, registers = _count(tensors, "cls_token"), _count(tensors, "reg_token")
    side = math.isqrt(max(0, table.shape[1] - classes - registers))
    if side**2 + classes + registers != table.shape[1]:
        tensors["pos_embed"] = F.pad(table, (0, 0, classes, 0))
        return math.isqrt(table.shape[1])
    if registers:
        of_classes, of_registers, of_patches = table.split([classes, registers, side**2], dim=1)
        tensors["reg_token"] = tensors["reg_token"].float() + of_registers
        tensors["pos_embed"] = torch.cat([of_classes, of_patches], dim=1)
    return side
