"""The Swin Transformer (Liu et al., arXiv 2103.14030): attention within shifting windows."""

import copy
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from huggingface_hub.dataclasses import strict
from torch import Tensor, nn

from .backbone import Backbone
from .base import Encoder, ImageClassifier
from .config import PatchConfig
from .fast import derived, linear, per_shape
from .layers import Attention, Block, Context, Grid, Mlp, PatchEmbedding, layer_norm

# Low enough for a weight of exactly zero (tiny ones slow a CPU down), and within fp16's range.
MASKED = -1e4


@strict
class HFSwinConfig(PatchConfig):
    """
    Args:
        embed_dim: The width of the first stage. Each later stage doubles it.
        shift_windows: Shift the windows of every second block by half their side.
    """

    model_type = "hf_vit_swin"
    presets: ClassVar[dict[str, dict[str, Any]]] = {
        name: {"embed_dim": width, "depths": [2, 2, deep, 2]}
        | {"num_heads": [width // 32 << stage for stage in range(4)]}
        for name, width, deep in [("T", 96, 6), ("S", 96, 18), ("B", 128, 18), ("L", 192, 18)]
    }

    patch_size: int = 4
    embed_dim: int = 96
    depths: list[int] | tuple[int, ...] = (2, 2, 6, 2)
    num_heads: list[int] | tuple[int, ...] = (3, 6, 12, 24)
    window_size: int = 7
    shift_windows: bool = True
    layer_norm_eps: float = 1e-5
    pooling: Literal["mean"] = "mean"

    @property
    def block_stages(self) -> list[int]:
        return [stage for stage, depth in enumerate(self.depths) for _ in range(depth)]

    @property
    def stage_ends(self) -> list[int]:
        return [blocks - 1 for blocks in accumulate(self.depths)]

    @property
    def block_widths(self) -> list[int]:
        return [self.embed_dim << stage for stage in self.block_stages]

    @property
    def hidden_size(self) -> int:
        return self.block_widths[-1]


@dataclass(frozen=True, kw_only=True)
class Windows(Context):
    """Padding, the cyclic shift and the cut into windows, as one reordering of the tokens."""

    side: int
    order: Tensor  # [windows * side²]: the token in each place; one past the last for padding
    places: Tensor  # [tokens]: the place of each token
    regions: Tensor  # [windows, side²]: equal where tokens are neighbours, not just wrapped around
    shifted: bool


@per_shape
def cut_windows(grid: Grid, side: int, shift: int, device: torch.device) -> Windows:
    rows, columns = (-(-cells // side) * side for cells in grid.shape)

    def by_window(cells: Tensor) -> Tensor:
        cells = cells.roll((-shift, -shift), (0, 1))
        return cells.view(-1, side, columns // side, side).transpose(1, 2).reshape(-1, side**2)

    row = torch.arange(rows, device=device)[:, None]
    column = torch.arange(columns, device=device)
    inside = (row < grid.rows) & (column < grid.columns)
    order = by_window(torch.where(inside, row * grid.columns + column, grid.tokens)).flatten()
    regions = by_window((row < shift) * 2 + (column < shift))
    places = order.argsort()[: grid.tokens]
    return Windows(grid, side=side, order=order, places=places, regions=regions, shifted=shift > 0)


def _reorder(x: Tensor, index: Tensor) -> Tensor:
    """`x[:, index]`, as whole rows of a matrix, which copies several times as fast."""
    starts = torch.arange(x.shape[0], device=x.device)[:, None] * x.shape[1]
    return F.embedding(starts + index, x.flatten(0, 1))


class WindowAttention(Attention[Windows]):
    def __init__(self, config: HFSwinConfig, width: int, heads: int) -> None:
        super().__init__(config, width, heads)
        self.size = config.window_size
        self.position_bias = nn.Parameter(torch.empty((2 * self.size - 1) ** 2, heads))

    def _bias(self, windows: Windows, dtype: torch.dtype) -> Tensor:
        """[1 or windows, heads, side², side²]"""
        place = torch.arange(windows.side**2, device=windows.order.device)
        code = place // windows.side * (2 * self.size - 1) + place % windows.side
        offsets = code[:, None] - code + self.position_bias.shape[0] // 2
        bias = self.position_bias[offsets].permute(2, 0, 1)[None].to(dtype).contiguous()
        if not windows.shifted:
            return bias
        apart = windows.regions[:, None, :, None] != windows.regions[:, None, None, :]
        return torch.where(apart, MASKED, bias)

    def keys(self, key: Tensor, value: Tensor, windows: Windows) -> tuple[Tensor, Tensor, Tensor]:
        shape = (windows.grid, windows.side, key.dtype)
        bias = derived(self, self.position_bias, shape, lambda: self._bias(windows, key.dtype))
        return key, value, bias

    def sources(self, weights: Tensor, share: Tensor, windows: Windows) -> Tensor:
        share = F.pad(share, (0, 1))[windows.order].view(-1, 1, 1, windows.side**2)
        return (share @ weights).transpose(0, 1).flatten(1)[:, windows.places]

    def forward(
        self, x: Tensor, windows: Windows, keep_weights: bool, class_only: bool
    ) -> tuple[Tensor, Tensor | None]:
        places, width = windows.order.shape[0], x.shape[-1]
        if places > windows.grid.tokens:
            x = F.pad(x, (0, 0, 0, 1))
        x = _reorder(x, windows.order).view(-1, windows.side**2, width)
        x, weights = super().forward(x, windows, keep_weights, False)
        return _reorder(x.view(-1, places, width), windows.places), weights


class PatchMerging(nn.Module):
    """Joins each 2×2 cells into one of twice the width."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(4 * width)
        self.reduction = nn.Linear(4 * width, 2 * width, bias=False)

    def forward(self, x: Tensor, grid: Grid) -> Tensor:
        x = x.unflatten(1, grid.shape)
        if grid.rows % 2 or grid.columns % 2:
            x = F.pad(x, (0, 0, 0, grid.columns % 2, 0, grid.rows % 2))
        batch, rows, columns, width = x.shape
        squares = x.reshape(batch, rows // 2, 2, columns // 2, 2, width)
        # Published weights expect the four cells column by column:
        # [batch, row, column, column in the square, row in the square, width].
        squares = squares.permute(0, 1, 3, 4, 2, 5)
        joined = squares.reshape(batch, rows * columns // 4, 4 * width)
        # Under autocast, the residual stream is to keep its precision.
        return linear(self.reduction, self.norm(joined)).to(x.dtype)


class HFSwinModel(Encoder):
    config_class: Any = HFSwinConfig
    bears_resizing = True
    # Whether a grid no larger than a window gets a smaller, unshifted one in place of padding.
    shrinks_windows = True

    def __init__(self, config: HFSwinConfig) -> None:
        if len(config.depths) != len(config.num_heads):
            raise ValueError("depths and num_heads need one entry for each stage.")
        widths = config.block_widths
        blocks = []
        for index, (stage, width) in enumerate(zip(config.block_stages, widths, strict=True)):
            attention = WindowAttention(config, width, config.num_heads[stage])
            blocks.append(Block(config, index, attention, Mlp(config, width), layer_norm))
        super().__init__(config, blocks)
        self.patch_embed = PatchEmbedding(config, config.embed_dim)
        self.embed_norm = nn.LayerNorm(config.embed_dim)
        # Each is filed under the block that it feeds.
        self.merges = nn.ModuleDict(
            {
                str(index): PatchMerging(widths[index - 1])
                for index in accumulate(config.depths[:-1])
            }
        )
        self.window_side = config.window_size
        self.is_odd = [place % 2 == 1 for depth in config.depths for place in range(depth)]
        self.post_init()

    def grids(self, height: int, width: int) -> list[Grid]:
        cells = [self.config.patch_size << stage for stage in self.config.block_stages]
        return [Grid(-(-height // cell), -(-width // cell), cell) for cell in cells]

    def embed(self, pixels: Tensor, grid: Grid) -> Tensor:
        return self.embed_norm(self.patch_embed(pixels, grid).to(self.norm.weight.dtype))

    def regrid(self, index: int, tokens: Tensor, grid: Grid) -> Tensor:
        return self.merges[str(index)](tokens, grid)

    def context(self, index: int, grid: Grid) -> Windows:
        shifts = self.config.shift_windows and self.is_odd[index]
        side = self.window_side
        if self.shrinks_windows and min(grid.shape) <= side:
            side, shifts = min(grid.shape), False
        return cut_windows(grid, side, side // 2 * shifts, self.norm.weight.device)

    def shrunk(self, scale: float) -> Encoder:
        """Windows shrink too, so that they cover what they did and need no padding."""
        twin = copy.copy(self)
        twin.window_side = max(2, round(self.window_side * scale))
        return twin

    def groups(self, index: int, grid: Grid) -> Tensor:
        windows = self.context(index, grid)
        window = windows.places // windows.side**2
        return (window * 4 + windows.regions.flatten()[windows.places]).cpu()


class HFSwinForImageClassification(ImageClassifier):
    config_class: Any = HFSwinConfig
    encoder_class = HFSwinModel


class HFSwinBackbone(Backbone):
    config_class: Any = HFSwinConfig
    encoder_class = HFSwinModel
    own_norms = True

    def __init__(self, config: HFSwinConfig) -> None:
        super().__init__(config)
        self.encoder.shrinks_windows = False  # as in the stock backbone
