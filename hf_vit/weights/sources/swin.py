"""Swin, from transformers and from timm."""

import re

from hf_vit.models.swin import HFSwinConfig
from hf_vit.weights.sources.common import Checkpoint, Json, Rules, Tensors, copied, rename, require
from hf_vit.weights.sources.timm_format import (
    TIMM_NAMES,
    check_model_args,
    timm_labels,
    timm_preprocessing,
)
from hf_vit.weights.sources.transformers_format import block_fields, own_names

TIMM_NAME = re.compile(r"swin_(tiny|small|base|large)_patch4_window(\d+)_(\d+)")


def _through_stages(config: HFSwinConfig) -> Rules:
    """Our blocks are numbered straight through the stages."""

    def first_block(stage: str, later: int = 0) -> int:
        return sum(config.depths[: int(stage) + later])

    return [
        (r"^layers\.(\d+)\.blocks\.(\d+)", lambda m: f"blocks.{first_block(m[1]) + int(m[2])}"),
        (r"^before\.(\d+)", lambda m: f"merges.{first_block(m[1])}"),
        (r"^after\.(\d+)", lambda m: f"merges.{first_block(m[1], later=1)}"),
    ]


def from_transformers(saved: Json, tensors: Tensors) -> Checkpoint:
    require(saved, hidden_act="gelu", use_absolute_embeddings=False)
    sizes = copied(saved, "embed_dim depths num_heads window_size mlp_ratio")
    config = HFSwinConfig(**block_fields(saved), **sizes)
    names = [
        (r"^swin\.", ""),
        (r"^embeddings\.norm\.", "embed_norm."),
        (r"^encoder\.layers\.(\d+)\.downsample\.", r"after.\1."),
        (r"^encoder\.layers\.", "layers."),
        (r"\.attention\..*relative_position_bias_table", ".attn.position_bias"),
        *_through_stages(config),
    ]
    return Checkpoint(config, own_names(tensors, names))


def from_timm(saved: Json, tensors: Tensors, name: re.Match[str]) -> Checkpoint:
    check_model_args(saved)
    require(saved, global_pool="avg")
    size, window, side = name.groups()
    config = HFSwinConfig.from_preset(
        size[0], window_size=int(window), image_size=int(side), id2label=timm_labels(saved)
    )
    names = [
        *TIMM_NAMES,
        (r"^patch_embed\.norm\.", "embed_norm."),
        (r"^layers\.(\d+)\.downsample\.", r"before.\1."),
        (r"\.relative_position_bias_table", ".position_bias"),
        *_through_stages(config),
    ]
    return Checkpoint(config, rename(tensors, names), timm_preprocessing(saved))
