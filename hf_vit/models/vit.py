"""The Vision Transformer (Dosovitskiy et al., arXiv 2010.11929). DINOv2 is one, with gains."""

from typing import Any, ClassVar, Literal

import torch
from huggingface_hub.dataclasses import strict
from torch import Tensor, nn

from .backbone import Backbone
from .base import Encoder, ImageClassifier
from .config import PatchConfig
from .fast import derived, per_shape
from .layers import Attention, Block, Grid, Mlp, PatchEmbedding, layer_norm, resize_cells


@strict
class HFViTConfig(PatchConfig):
    """
    Args:
        positions: A learned table, resampled for other image sizes, or fixed 2-D waves.
    """

    model_type = "hf_vit"
    presets: ClassVar[dict[str, dict[str, Any]]] = {
        name: {"num_hidden_layers": depth, "hidden_size": width, "num_attention_heads": heads}
        | {"patch_size": patch}
        for name, depth, width, heads, patch in [
            ("Ti", 12, 192, 3, 16),
            ("S", 12, 384, 6, 16),
            ("B", 12, 768, 12, 16),
            ("L", 24, 1024, 16, 16),
            ("H", 32, 1280, 16, 14),
        ]
    }

    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    positions: Literal["learned", "sincos"] = "learned"

    @property
    def block_widths(self) -> list[int]:
        return [self.hidden_size] * self.num_hidden_layers

    def grid(self, height: int, width: int) -> Grid:
        """Pixels past the last whole patch are left out, as the pretrained models expect."""
        patch = self.patch_size
        return Grid(max(1, height // patch), max(1, width // patch), patch, class_tokens=1)


@per_shape
def sincos_positions(grid: Grid, width: int, device: torch.device) -> Tensor:
    """Half of the channels tell the row and half the column. The class token has zeros."""
    waves = -(-width // 4)
    frequencies = 10_000 ** -(torch.arange(waves, device=device) / waves)
    cells = torch.arange(grid.patches, device=device)[:, None]
    angles = torch.cat([cells // grid.columns * frequencies, cells % grid.columns * frequencies], 1)
    table = torch.cat([angles.sin(), angles.cos()], 1)[:, :width]
    return torch.cat([table.new_zeros(grid.prefix, width), table])[None]


class HFViTModel(Encoder):
    config_class: Any = HFViTConfig
    attention_class: ClassVar[type[Attention]] = Attention
    can_merge = bears_resizing = True

    def __init__(self, config: HFViTConfig) -> None:
        width, heads = config.hidden_size, config.num_attention_heads
        blocks = [
            Block(
                config,
                index,
                self.attention_class(config, width, heads),
                Mlp(config, width),
                layer_norm,
            )
            for index in range(config.num_hidden_layers)
        ]
        super().__init__(config, blocks)
        self.stored_grid = config.grid(config.image_size, config.image_size)
        self.patch_embed = PatchEmbedding(config, width)
        self.cls_token = nn.Parameter(torch.empty(1, 1, width))
        self.pos_embed = None
        if config.positions == "learned":
            self.pos_embed = nn.Parameter(torch.empty(1, self.stored_grid.tokens, width))
        self.post_init()

    def grids(self, height: int, width: int) -> list[Grid]:
        return [self.config.grid(height, width)] * len(self.blocks)

    def positions(self, grid: Grid) -> Tensor:
        table = self.pos_embed
        if table is None:
            return sincos_positions(grid, self.config.hidden_size, self.cls_token.device)
        if grid == self.stored_grid:
            return table
        return derived(
            self,
            table,
            grid,
            lambda: resize_cells(table.mT, self.stored_grid, grid, "bicubic").mT.contiguous(),
        )

    def embed(self, pixels: Tensor, grid: Grid) -> Tensor:
        patches = self.patch_embed(pixels, grid)
        tokens = torch.cat([self.cls_token.expand(pixels.shape[0], -1, -1), patches], dim=1)
        return tokens + self.positions(grid).to(tokens.dtype)


class HFViTForImageClassification(ImageClassifier):
    config_class: Any = HFViTConfig
    encoder_class = HFViTModel


class HFViTBackbone(Backbone):
    config_class: Any = HFViTConfig
    encoder_class = HFViTModel
