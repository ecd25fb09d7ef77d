"""transformers' and timm's checkpoints, as our config and our tensor names."""

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_vit.data.preprocess import RESAMPLING, Preprocessing
from hf_vit.errors import HfVitError
from hf_vit.models.config import BaseConfig
from hf_vit.models.swin import HFSwinConfig
from hf_vit.models.visual_transformer import HFVisualTransformerConfig, HFVisualTransformerModel
from hf_vit.models.vit import HFViTConfig

Json = dict[str, Any]

# Not weights of the classifier: a pre-training token, and tables that follow from the config.
IGNORED = re.compile(r"(mask_token|relative_position_index|attn_mask)$")

# Every rule is applied in turn. They cover the names on the Hub and those that recent versions of
# transformers use in memory, which reach the disk in Trainer checkpoints.
TRANSFORMERS_NAMES = [
    (r"^(vit|dinov2|swin)\.", ""),
    (r"^classifier\.", "head."),
    (r"^layernorm\.", "norm."),
    (r"^pooler\.dense\.", "pooler."),
    (r"^embeddings\.cls_token", "cls_token"),
    (r"^embeddings\.position_embeddings", "pos_embed"),
    (r"^embeddings\.patch_embeddings\.projection\.", "patch_embed.proj."),
    (r"^embeddings\.norm\.", "embed_norm."),
    (r"^(encoder\.layer|layers)\.", "blocks."),
    (r"^encoder\.layers\.(\d+)\.downsample\.", r"after.\1."),
    (r"^encoder\.layers\.", "layers."),
    (r"\.layernorm_before\.", ".norm1."),
    (r"\.layernorm_after\.", ".norm2."),
    (r"\.attention\.(output\.dense|o_proj)\.", ".attn.proj."),
    (r"\.attention\.(?:attention\.|self\.)?([qkv])(?:uery|ey|alue|_proj)\.", r".attn.\1."),
    (r"\.attention\..*relative_position_bias_table", ".attn.position_bias"),
    (r"\.intermediate\.dense\.", ".mlp.fc1."),
    (r"\.output\.dense\.", ".mlp.fc2."),
    (r"\.layer_scale(\d)\.lambda1", r".add\1.gain"),
]
TIMM_NAMES = [
    (r"^head\.fc\.", "head."),
    (r"^patch_embed\.norm\.", "embed_norm."),
    (r"^layers\.(\d+)\.downsample\.", r"before.\1."),
    (r"\.relative_position_bias_table", ".position_bias"),
]
# A Visual Transformer has no use for a ResNet's last stage and head.
RESNET_TOP = re.compile(r"(resnet\.)?encoder\.stages\.3\.|classifier\.|layer4\.|fc\.")
RESNET_NAMES = [
    (r"^(resnet\.)?(?=embedder|encoder)", "trunk."),
    (r"^(?=conv1|bn1)", "trunk.embedder.embedder."),  # timm's, from here on
    (r"^layer(\d)", lambda m: f"trunk.encoder.stages.{int(m[1]) - 1}.layers"),
    (r"(?<=\d\.)(conv|bn)(\d)", lambda m: f"layer.{int(m[2]) - 1}.{m[0]}"),
    (r"\.downsample\.", ".shortcut."),
    (r"\.(conv\d|(?<=shortcut\.)0)\.", ".convolution."),
    (r"\.(bn\d|(?<=shortcut\.)1)\.", ".normalization."),
]
TIMM_SIZES = {"tiny": "T", "small": "S", "base": "B", "large": "L", "huge": "H"}


class Foreign(NamedTuple):
    config: BaseConfig
    tensors: dict[str, Tensor]
    preprocessing: Preprocessing | None  # None where the checkpoint has a processor file


def convert(saved: Json, tensors: dict[str, Tensor]) -> Foreign:
    tensors = {name: tensor for name, tensor in tensors.items() if not IGNORED.search(name)}
    if saved.get("model_type") == "resnet" or saved.get("architecture", "").startswith("resnet"):
        return _from_resnet(saved, tensors)
    if "architecture" in saved:
        config = _timm_config(saved)
        return Foreign(config, _rename(tensors, TIMM_NAMES, config), _timm_preprocessing(saved))
    kind = saved.get("model_type")
    if kind not in TRANSFORMERS_CONFIGS:
        raise HfVitError(
            f"the model type {kind!r} is not supported, only {', '.join(TRANSFORMERS_CONFIGS)} "
            "and resnet, and timm's ViT, Swin and ResNet."
        )
    _require(saved, hidden_act="gelu", use_swiglu_ffn=False, use_absolute_embeddings=False)
    if saved.get("problem_type") == "regression":
        raise HfVitError("regression models are not supported.")
    shared = {"qkv_bias", "layer_norm_eps", "drop_path_rate", "id2label", "problem_type"}
    fields = {name: saved[name] for name in shared & saved.keys()} | {
        "dropout": saved.get("hidden_dropout_prob", 0.0),
        "attention_dropout": saved.get("attention_probs_dropout_prob", 0.0),
    }
    for name in {"image_size", "patch_size"} & saved.keys():
        fields[name] = _square(name, saved[name])
    _require(saved, num_channels=3)
    config = TRANSFORMERS_CONFIGS[kind](saved, fields, set(tensors))
    return Foreign(config, _fuse_qkv(_rename(tensors, TRANSFORMERS_NAMES, config)), None)


def _require(saved: Json, **supported: Any) -> None:
    for name, value in supported.items():
        if saved.get(name, value) != value:
            raise HfVitError(f"{name}={saved[name]!r} is not supported, only {value!r}.")


def _square(name: str, size: int | list[int]) -> int:
    if isinstance(size, int):
        return size
    if len(set(size)) > 1:
        raise HfVitError(f"an oblong {name}, {size}, is not supported.")
    return size[0]


def _copied(saved: Json, names: str) -> Json:
    return {name: saved[name] for name in names.split() if name in saved}


def _vit(saved: Json, fields: Json, names: set[str]) -> BaseConfig:
    has_pooler = "pooler.dense.weight" in names
    if has_pooler:
        _require(saved, pooler_act="tanh")
    return HFViTConfig(
        **{"layer_norm_eps": 1e-12} | fields,
        **_copied(saved, "hidden_size num_hidden_layers num_attention_heads"),
        mlp_ratio=saved.get("intermediate_size", 3072) / saved.get("hidden_size", 768),
        tanh_pooler=has_pooler,
    )


def _dinov2(saved: Json, fields: Json, names: set[str]) -> BaseConfig:
    return HFViTConfig(
        **{"patch_size": 14} | fields,
        **_copied(saved, "hidden_size num_hidden_layers num_attention_heads mlp_ratio"),
        layer_scale=saved.get("layerscale_value", 1.0),
        stock_rounding=True,
        pooling="class+mean" if "classifier.weight" in names else "class",
    )


def _swin(saved: Json, fields: Json, names: set[str]) -> BaseConfig:
    return HFSwinConfig(
        **fields, **_copied(saved, "embed_dim depths num_heads window_size mlp_ratio")
    )


TRANSFORMERS_CONFIGS: dict[str, Callable[[Json, Json, set[str]], BaseConfig]] = {
    "vit": _vit,
    "dinov2": _dinov2,
    "swin": _swin,
}


def _from_resnet(saved: Json, tensors: dict[str, Tensor]) -> Foreign:
    """A Visual Transformer with this trunk. Its modules are new, and it has no head."""
    preprocessing = None
    if name := saved.get("architecture"):
        preset = name.replace("resnet", "R")
        if preset not in HFVisualTransformerConfig.presets or saved.get("model_args"):
            raise HfVitError(f"timm's {name} is not supported, only plain resnet18 to resnet101.")
        config = HFVisualTransformerConfig.from_preset(preset)
        preprocessing = _timm_preprocessing(saved)
    else:
        _require(saved, hidden_act="relu", num_channels=3)
        _require(saved, downsample_in_first_stage=False, downsample_in_bottleneck=False)
        config = HFVisualTransformerConfig(
            **_copied(saved, "layer_type embedding_size"),
            hidden_sizes=saved["hidden_sizes"][:3],
            depths=saved["depths"][:3],
            num_hidden_layers=2 if sum(saved["depths"]) <= 8 else 3,
        )
    config.partly_new = True
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)  # A resumed run must find the same start.
        new = HFVisualTransformerModel(config).state_dict()
    trunk = {name: tensor for name, tensor in tensors.items() if not RESNET_TOP.match(name)}
    modules = {name: tensor for name, tensor in new.items() if not name.startswith("trunk.")}
    return Foreign(config, modules | _rename(trunk, RESNET_NAMES, config), preprocessing)


def _timm_config(saved: Json) -> BaseConfig:
    """timm keeps the design in the name, so only names whose design is known are accepted."""
    name, sizes = saved["architecture"], "|".join(TIMM_SIZES)
    if unknown := set(saved.get("model_args") or {}) - {"num_classes", "drop_path_rate"}:
        raise HfVitError(f"timm's model_args {', '.join(sorted(unknown))} are not supported.")
    fields: Json = {"id2label": _timm_labels(saved)}
    if match := re.fullmatch(rf"(?:vit|deit)_({sizes})_patch(\d+)_(\d+)", name):
        _require(saved, global_pool="token")
        preset = "Ti" if match[1] == "tiny" else TIMM_SIZES[match[1]]
        fields |= {"patch_size": int(match[2]), "image_size": int(match[3])}
        return HFViTConfig.from_preset(preset, **fields)
    if match := re.fullmatch(rf"swin_({sizes})_patch4_window(\d+)_(\d+)", name):
        _require(saved, global_pool="avg")
        fields |= {"window_size": int(match[2]), "image_size": int(match[3])}
        return HFSwinConfig.from_preset(TIMM_SIZES[match[1]], **fields)
    raise HfVitError(f"timm's {name} is not supported, only its plain ViT, DeiT and Swin models.")


def _timm_labels(saved: Json) -> dict[int, str] | None:
    count = saved.get("num_classes", saved["pretrained_cfg"].get("num_classes", 0))
    labels = saved.get("label_names") or saved["pretrained_cfg"].get("label_names")
    if isinstance(labels, dict):
        labels = [labels.get(str(index), f"LABEL_{index}") for index in range(count)]
    if not labels and count == 1000:  # ImageNet, as timm itself assumes
        from torchvision.models import ViT_B_16_Weights

        labels = ViT_B_16_Weights.IMAGENET1K_V1.meta["categories"]
    return dict(enumerate(labels or (f"LABEL_{index}" for index in range(count)))) or None


def _timm_preprocessing(saved: Json) -> Preprocessing:
    source = saved["pretrained_cfg"]
    side = _square("input_size", source["input_size"][1:])
    before_crop = math.floor(side / source.get("crop_pct", 0.875))
    mode, resample = source.get("crop_mode", "center"), source["interpolation"]
    if mode not in ("center", "squash") or resample not in RESAMPLING.values():
        raise HfVitError(f"crop_mode={mode!r} with {resample} resizing is not supported.")
    resize = before_crop if mode == "center" else (before_crop, before_crop)
    return Preprocessing(
        (side, side), resize, resample, tuple(source["mean"]), tuple(source["std"])
    )


def _rename(tensors: dict[str, Tensor], rules: list[Any], config: BaseConfig) -> dict[str, Tensor]:
    depths = getattr(config, "depths", ())
    # Our blocks are numbered straight through the stages.
    through_stages: list[tuple[str, Any]] = [
        (
            r"^layers\.(\d+)\.blocks\.(\d+)",
            lambda m: f"blocks.{sum(depths[: int(m[1])]) + int(m[2])}",
        ),
        (r"^before\.(\d+)", lambda m: f"merges.{sum(depths[: int(m[1])])}"),
        (r"^after\.(\d+)", lambda m: f"merges.{sum(depths[: int(m[1]) + 1])}"),
    ]
    renamed = {}
    for name, tensor in tensors.items():
        for pattern, replacement in [*rules, *through_stages]:
            name = re.sub(pattern, replacement, name)
        renamed[name] = tensor
    return renamed


def _fuse_qkv(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Incomplete triples are left, to be reported as missing and left over."""
    for name in [name for name in tensors if ".attn.q." in name]:
        parts = [name.replace(".q.", f".{role}.") for role in "qkv"]
        if all(part in tensors for part in parts):
            tensors[name.replace(".q.", ".qkv.")] = torch.cat([tensors.pop(part) for part in parts])
    return tensors
