"""A ViT with Linformer attention (Wang et al., arXiv 2006.04768): cost linear in the patches."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from huggingface_hub.dataclasses import strict
from torch import Tensor, nn
from transformers import initialization as init

from .backbone import Backbone
from .base import ImageClassifier
from .fast import derived
from .layers import Attention, Context, Grid, resize_cells
from .vit import HFViTConfig, HFViTModel


@dataclass(frozen=True, kw_only=True)
class Projections(Context):
    """Each is [1 or heads, k, tokens]."""

    for_keys: Tensor
    for_values: Tensor


@strict
class HFLinformerConfig(HFViTConfig):
    """
    Args:
        k: The length that keys and values are projected to.
        sharing: Who shares a projection: nobody, a block's heads ("headwise"), also its keys and
            values ("key-value"), or also all blocks ("layerwise").
    """

    model_type = "hf_vit_linformer"

    k: int = 65
    sharing: Literal["none", "headwise", "key-value", "layerwise"] = "headwise"

    @property
    def projection_count(self) -> int:
        return 1 if self.sharing == "layerwise" else self.num_hidden_layers


class SequenceProjection(nn.Module):
    """Learned weights that mix all tokens into k, and a bias on the score of each mixture."""

    def __init__(self, config: HFLinformerConfig) -> None:
        super().__init__()
        self.grid = config.grid(config.image_size, config.image_size)
        roles = 2 if config.sharing in ("none", "headwise") else 1
        heads = config.num_attention_heads if config.sharing == "none" else 1
        self.weight = nn.Parameter(torch.empty(roles, heads, config.k, self.grid.tokens))
        self.bias = nn.Parameter(torch.empty(config.num_attention_heads, config.k))

    def pooling_start(self) -> tuple[Tensor, Tensor]:
        """Weights that keep the prefix tokens and average neighbouring patches, and their bias.

        A mean of n patches stands for n keys, hence a bias of log n.
        """
        k, rows, prefix = self.bias.shape[1], self.grid.rows, self.grid.prefix
        weight = torch.randn(k, self.grid.tokens) / self.grid.tokens
        bias = torch.zeros(k)
        if side := min(math.isqrt(max(0, k - prefix)), rows):
            # Bands never overlap. The wider ones lie at the edges, away from most subjects.
            wide = [min(2 * n, 2 * (side - n) - 1) < rows % side for n in range(side)]
            bands = torch.block_diag(*(torch.ones(1, rows // side + extra) for extra in wide))
            members = torch.block_diag(torch.eye(prefix), torch.kron(bands, bands))
            weight[: len(members)] = members / members.sum(1, keepdim=True)
            bias[: len(members)] = members.sum(1).log()
        return weight, bias

    def _resized(self, grid: Grid) -> Tensor:
        weight = resize_cells(self.weight, self.grid, grid, "area")
        # More cells share the same total, so that a mean stays a mean.
        scale = self.grid.patches / grid.patches
        return torch.cat([weight[..., : grid.prefix], weight[..., grid.prefix :] * scale], dim=-1)

    def forward(self, grid: Grid) -> Projections:
        weight: Tensor = self.weight
        if grid != self.grid:
            weight = derived(self, weight, grid, lambda: self._resized(grid))
        # A view of a parameter claims to need gradients even under no_grad, which would keep
        # attention off the fused kernel.
        bias = self.bias.clone()[None, :, None]
        return Projections(grid, bias, for_keys=weight[0], for_values=weight[-1])


class LinformerAttention(Attention[Projections]):
    def keys(
        self, key: Tensor, value: Tensor, context: Projections
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        return _shorten(context.for_keys, key), _shorten(context.for_values, value), context.bias

    def sources(self, weights: Tensor, share: Tensor, context: Projections) -> Tensor:
        mixtures = F.normalize(context.for_values.float().abs(), p=1, dim=-1)
        return ((share @ weights[0])[:, None] @ mixtures)[:, 0]


def _shorten(projection: Tensor, x: Tensor) -> Tensor:
    """[batch, heads, tokens, width] to [batch, heads, k, width]."""
    if projection.shape[0] > 1:
        return projection @ x
    # One wide product for all heads.
    shortened = projection @ x.transpose(1, 2).flatten(2)
    return shortened.unflatten(-1, (x.shape[1], -1)).transpose(1, 2)


class HFLinformerModel(HFViTModel):
    config_class: Any = HFLinformerConfig
    attention_class = LinformerAttention
    can_merge = bears_resizing = False

    def __init__(self, config: HFLinformerConfig) -> None:
        super().__init__(config)
        count = config.projection_count
        self.projections = nn.ModuleList(SequenceProjection(config) for _ in range(count))
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, SequenceProjection):
            weight, bias = module.pooling_start()
            init.copy_(module.weight, weight)
            init.copy_(module.bias, bias)
        else:
            super()._init_weights(module)

    def context(self, index: int, grid: Grid) -> Projections:
        return self.projections[index % len(self.projections)](grid)


class HFLinformerForImageClassification(ImageClassifier):
    config_class: Any = HFLinformerConfig
    encoder_class = HFLinformerModel


class HFLinformerBackbone(Backbone):
    config_class: Any = HFLinformerConfig
    encoder_class = HFLinformerModel
