"""The Vision Transformer (Dosovitskiy et al., arXiv 2010.11929). DINO, CLIP and SigLIP are too."""

from typing import Any, ClassVar, Literal

import torch
from huggingface_hub.dataclasses import strict
from torch import Tensor, nn

from .backbone import Backbone
from .base import Encoder, ImageClassifier
from .config import PatchConfig
from .fast import derived, per_shape
from .layers import (
    Attention,
    AttentionPool,
    Block,
    Context,
    Footprints,
    Grid,
    Mlp,
    PatchEmbedding,
    cell_centres,
    layer_norm,
    resize_cells,
)
from .rotary import RotaryAttention, rotation


@strict
class HFViTConfig(PatchConfig):
    """
    Args:
        positions: A learned table, resampled for other image sizes; fixed 2-D waves; or a rotation
            of queries and keys, whose longest wave is `rope_theta` times its shortest.
        antialias_positions: Smooth a learned table as it is resampled.
        num_register_tokens: Tokens that attention may use as scratch space. They have no position.
        pre_norm: A LayerNorm before the first block.
        attention_pool: A learned query that sums the tokens up. `pooling` calls it "attention".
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
    positions: Literal["learned", "sincos", "rotary"] = "learned"
    rope_theta: float | int = 100.0
    antialias_positions: bool = False
    class_token: bool = True
    num_register_tokens: int = 0
    pre_norm: bool = False
    attention_pool: bool = False
    pooling: Literal["class", "mean", "class+mean", "attention", "attention+mean"] = "class"  # type: ignore[assignment]

    @property
    def poolings(self) -> tuple[str, ...]:
        summaries = ["class"] * self.class_token + ["attention"] * self.attention_pool
        return ("mean", *summaries, *(f"{each}+mean" for each in summaries))

    @property
    def block_widths(self) -> list[int]:
        return [self.hidden_size] * self.num_hidden_layers

    def grid(self, height: int, width: int) -> Grid:
        """Pixels past the last whole patch are left out, as the pretrained models expect."""
        patch = self.patch_size
        rows, columns = max(1, height // patch), max(1, width // patch)
        return Grid(rows, columns, patch, int(self.class_token), self.num_register_tokens)


@per_shape
def sincos_positions(grid: Grid, width: int, device: torch.device) -> Tensor:
    """Half of the channels tell the row and half the column. The class token has zeros."""
    waves = -(-width // 4)
    frequencies = 10_000 ** -(torch.arange(waves, device=device) / waves)
    cells = torch.arange(grid.patches, device=device)[:, None]
    angles = torch.cat([cells // grid.columns * frequencies, cells % grid.columns * frequencies], 1)
    table = torch.cat([angles.sin(), angles.cos()], 1)[:, :width]
    return torch.cat([table.new_zeros(grid.prefix, width), table])[None]


def _tokens(count: int, width: int) -> nn.Parameter | None:
    return nn.Parameter(torch.empty(1, count, width)) if count else None


class HFViTModel(Encoder):
    config_class: Any = HFViTConfig
    attention_class: ClassVar[type[Attention]] = Attention
    can_merge = bears_resizing = True

    def __init__(self, config: HFViTConfig) -> None:
        width, heads = config.hidden_size, config.num_attention_heads
        if config.pooling not in config.poolings:
            raise ValueError(f"This model's pooling must be one of {', '.join(config.poolings)}.")
        is_rotary = config.positions == "rotary"
        if is_rotary and (self.attention_class is not Attention or width % (4 * heads)):
            raise ValueError(
                "Rotary positions need a plain ViT, with heads whose width is a multiple of 4."
            )
        attention_class: type[Attention] = RotaryAttention if is_rotary else self.attention_class
        blocks = [
            Block(
                config,
                index,
                attention_class(config, width, heads),
                Mlp(config, width),
                layer_norm,
            )
            for index in range(config.num_hidden_layers)
        ]
        super().__init__(config, blocks)
        self.stored_grid = config.grid(config.image_size, config.image_size)._replace(registers=0)
        self.patch_embed = PatchEmbedding(config, width)
        self.cls_token = _tokens(int(config.class_token), width)
        self.reg_token = _tokens(config.num_register_tokens, width)
        is_learned = config.positions == "learned"
        self.pos_embed = _tokens(self.stored_grid.tokens if is_learned else 0, width)
        self.embed_norm = layer_norm(config, width) if config.pre_norm else nn.Identity()
        if config.attention_pool:
            self.attention_pool = AttentionPool(config, width, heads)
        self.post_init()

    def grids(self, height: int, width: int) -> list[Grid]:
        return [self.config.grid(height, width)] * len(self.blocks)

    def positions(self, grid: Grid) -> Tensor:
        """For the class token and the patches."""
        table, grid = self.pos_embed, grid._replace(registers=0)
        if table is None:
            return sincos_positions(grid, self.config.hidden_size, self.norm.weight.device)
        if grid == self.stored_grid:
            return table

        def resized() -> Tensor:
            antialias = self.config.antialias_positions
            return resize_cells(table.mT, self.stored_grid, grid, "bicubic", antialias).mT

        return derived(self, table, grid, lambda: resized().contiguous())

    def embed(self, pixels: Tensor, grid: Grid) -> Tensor:
        batch, tokens = pixels.shape[0], self.patch_embed(pixels, grid)
        if self.cls_token is not None:
            tokens = torch.cat([self.cls_token.expand(batch, -1, -1), tokens], dim=1)
        if self.config.positions != "rotary":
            tokens = tokens + self.positions(grid).to(tokens.dtype)
        if self.reg_token is not None:
            classes, patches = tokens[:, : grid.class_tokens], tokens[:, grid.class_tokens :]
            tokens = torch.cat([classes, self.reg_token.expand(batch, -1, -1), patches], dim=1)
        # Under autocast, the residual stream is to have the weights' precision.
        return self.embed_norm(tokens.to(self.norm.weight.dtype)).contiguous()

    def context(self, index: int, grid: Grid) -> Context:
        if self.config.positions != "rotary":
            return Context(grid)
        return self._rotation(grid, cell_centres(grid, self.norm.weight.device)[None])

    def merged_context(self, grid: Grid, footprints: Footprints) -> Context:
        if self.config.positions != "rotary":
            return super().merged_context(grid, footprints)
        return self._rotation(grid, footprints.centres, footprints.bias)

    def _rotation(self, grid: Grid, centres: Tensor, bias: Tensor | None = None) -> Context:
        head_width = self.config.hidden_size // self.config.num_attention_heads
        return rotation(grid, centres, head_width, self.config.rope_theta, bias)


class HFViTForImageClassification(ImageClassifier):
    config_class: Any = HFViTConfig
    encoder_class = HFViTModel


class HFViTBackbone(Backbone):
    config_class: Any = HFViTConfig
    encoder_class = HFViTModel
