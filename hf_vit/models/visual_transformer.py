"""The Visual Transformer (Wu et al., arXiv 2006.03677): a ResNet that ends in a few tokens.

The visual tokens travel in front of the feature map's cells, where a ViT has its class token.
"""

from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from huggingface_hub.dataclasses import strict
from torch import Tensor, nn
from transformers import ResNetConfig, ResNetModel
from transformers.modeling_layers import GradientCheckpointingLayer

from .attend import attention_scores
from .base import Encoder, ImageClassifier
from .config import BaseConfig
from .fast import linear
from .layers import Attention, Block, Context, Grid, Mlp, layer_norm


@strict
class HFVisualTransformerConfig(BaseConfig):
    """
    Args:
        layer_type, embedding_size, hidden_sizes, depths: As in `ResNetConfig`, less its last stage.
        num_hidden_layers: The modules that take that stage's place.
    """

    model_type = "hf_vit_visual_transformer"
    presets: ClassVar[dict[str, dict[str, Any]]] = {
        name: {"layer_type": kind, "depths": depths, "num_hidden_layers": modules}
        | {"hidden_sizes": [width, 2 * width, 4 * width]}
        for name, kind, width, depths, modules in [
            ("R18", "basic", 64, [2, 2, 2], 2),
            ("R34", "basic", 64, [3, 4, 6], 3),
            ("R50", "bottleneck", 256, [3, 4, 6], 3),
            ("R101", "bottleneck", 256, [3, 4, 23], 3),
        ]
    }

    layer_type: Literal["basic", "bottleneck"] = "basic"
    embedding_size: int = 64
    hidden_sizes: list[int] | tuple[int, ...] = (64, 128, 256)
    depths: list[int] | tuple[int, ...] = (2, 2, 2)
    num_hidden_layers: int = 2
    num_attention_heads: int = 1
    num_tokens: int = 16
    mlp_ratio: float | int = 1.0
    pooling: Literal["class"] = "class"

    @property
    def hidden_size(self) -> int:
        return self.hidden_sizes[-1]

    @property
    def block_widths(self) -> list[int]:
        return [self.hidden_size] * self.num_hidden_layers


class Tokenizer(nn.Module):
    """Pools the cells into tokens, each by a softmax over the map. Its token maps count as heads.

    The filters are learned or, if `recurrent`, computed from the previous module's tokens.
    """

    def __init__(self, config: HFVisualTransformerConfig, recurrent: bool) -> None:
        super().__init__()
        width, self.heads, self.recurrent = config.hidden_size, config.num_tokens, recurrent
        self.filters = nn.Linear(width, width if recurrent else self.heads, bias=False)

    def forward(self, tokens: Tensor, cells: Tensor) -> Tensor:
        """[batch, tokens, cells], from normalized tokens and cells."""
        if self.recurrent:
            return attention_scores(linear(self.filters, tokens), cells, None).softmax(-1)
        return linear(self.filters, cells).mT.softmax(-1)

    def sources(self, weights: Tensor, share: Tensor, context: Context) -> Tensor:
        """As `Attention.sources`. A cell looks wherever the tokens that pooled it do."""
        maps = weights[0]
        reach = share[: self.heads] + F.normalize(maps, p=1, dim=0) @ share[self.heads :]
        return F.pad(self.heads * reach[:, None] * maps, (self.heads, 0))


class Projector(nn.Module):
    """Each cell attends to the tokens."""

    def __init__(self, config: HFVisualTransformerConfig) -> None:
        super().__init__()
        width = config.hidden_size
        self.norm = nn.LayerNorm(width, config.layer_norm_eps)
        # The paper's query and key matrices, multiplied out, which spares a product for every cell.
        self.key = nn.Linear(width, width, bias=False)

    def forward(self, tokens: Tensor, cells: Tensor) -> Tensor:
        keys = linear(self.key, self.norm(tokens))
        return attention_scores(cells, keys, None).softmax(-1) @ tokens


class TokenModule(GradientCheckpointingLayer):
    """Called as a `Block` is. The last has no projector, since the head reads the tokens alone."""

    def __init__(self, config: HFVisualTransformerConfig, index: int) -> None:
        super().__init__()
        width = config.hidden_size
        self.norm = nn.LayerNorm(width, config.layer_norm_eps)
        self.attn = Tokenizer(config, recurrent=index > 0)
        attention: Attention[Context] = Attention(config, width, config.num_attention_heads)
        self.transformer = Block(config, index, attention, Mlp(config, width), layer_norm)
        self.projector = Projector(config) if index + 1 < config.num_hidden_layers else None

    def forward(
        self, x: Tensor, context: Context, keep_weights: bool = False, class_only: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        cells, normed = context.grid.split(x).patches, context.grid.split(self.norm(x))
        maps = self.attn(normed.classes, normed.patches)
        tokens = self.transformer((maps @ cells).to(x.dtype), context)[0]
        if self.projector is not None:
            cells = cells + self.projector(tokens, normed.patches)
        x = tokens if class_only else torch.cat([tokens, cells], dim=1)
        return x, maps if keep_weights else None


class HFVisualTransformerModel(Encoder):
    config_class: Any = HFVisualTransformerConfig

    def __init__(self, config: HFVisualTransformerConfig) -> None:
        if len(config.depths) != len(config.hidden_sizes):
            raise ValueError("depths and hidden_sizes need one entry for each stage.")
        super().__init__(config, [TokenModule(config, n) for n in range(config.num_hidden_layers)])
        shared = ("num_channels", "layer_type", "embedding_size", "hidden_sizes", "depths")
        self.trunk = ResNetModel(ResNetConfig(**{name: getattr(config, name) for name in shared}))
        self.post_init()

    def grids(self, height: int, width: int) -> list[Grid]:
        cell = 2 << len(self.config.depths)
        grid = Grid(-(-height // cell), -(-width // cell), cell, self.config.num_tokens)
        return [grid] * len(self.blocks)

    def embed(self, pixels: Tensor, grid: Grid) -> Tensor:
        # Channels last is faster, but with under 16 of them a shortcut's backward pass crashes
        # on a CPU (torch 2.14).
        wide = min(self.config.hidden_sizes) >= 16
        layout = torch.channels_last if wide else torch.contiguous_format
        pixels = pixels.to(self.norm.weight.dtype).contiguous(memory_format=layout)
        cells = self.trunk(pixels, return_dict=True).last_hidden_state.flatten(2).mT
        return F.pad(cells.to(pixels.dtype), (0, 0, grid.prefix, 0))


class HFVisualTransformerForImageClassification(ImageClassifier):
    config_class: Any = HFVisualTransformerConfig
    encoder_class = HFVisualTransformerModel
