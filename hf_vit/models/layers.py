"""The one transformer block and its parts. Tokens are always [batch, tokens, width]."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Generic, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from .attend import attend, attention_scores
from .config import BaseConfig, PatchConfig
from .fast import linear

QUICK_GELU_SLOPE = 1.702  # x × sigmoid(1.702 x) is close to GELU


class Tokens(NamedTuple):
    """Each is [batch, count, width]."""

    classes: Tensor  # sum the image up
    registers: Tensor  # are scratch space, and never read out
    patches: Tensor


class Grid(NamedTuple):
    """How tokens lie on the image: class tokens, registers, then square cells row by row."""

    rows: int
    columns: int
    cell: int  # its side, in pixels
    class_tokens: int = 0
    registers: int = 0

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.columns

    @property
    def prefix(self) -> int:
        """The tokens that have no place on the image."""
        return self.class_tokens + self.registers

    @property
    def patches(self) -> int:
        return self.rows * self.columns

    @property
    def tokens(self) -> int:
        return self.prefix + self.patches

    def split(self, tokens: Tensor) -> Tokens:
        classes, registers = (
            tokens[:, : self.class_tokens],
            tokens[:, self.class_tokens : self.prefix],
        )
        return Tokens(classes, registers, tokens[:, self.prefix :])


@dataclass(frozen=True)
class Context:
    """What one block's attention needs besides its tokens. An attention may extend it."""

    grid: Grid
    bias: Tensor | None = None  # on the scores; broadcasts to [batch, heads, queries, keys]


C = TypeVar("C", bound=Context)


class Footprints(NamedTuple):
    """The patches that each token stands for, once some have merged."""

    sizes: Tensor  # [batch, tokens, 1]: how many
    centres: Tensor  # [batch, tokens, 2]: the mean of their `cell_centres`

    @property
    def bias(self) -> Tensor:
        """On the scores, so that a token of n patches draws attention as n would."""
        return self.sizes.log().mT[:, None]


def cell_centres(grid: Grid, device: torch.device) -> Tensor:
    """[tokens, 2]: y and x from -1 to 1. Tokens with no place lie at 0."""
    ys, xs = (2 * ((torch.arange(n, device=device) + 0.5) / n) - 1 for n in grid.shape)
    centres = torch.stack(torch.meshgrid(ys, xs, indexing="ij"), dim=-1).flatten(0, 1)
    return F.pad(centres, (0, 0, grid.prefix, 0))


def resize_cells(
    values: Tensor, source: Grid, target: Grid, mode: str, antialias: bool = False
) -> Tensor:
    """Resample [..., tokens] from one grid to another. Prefix tokens stay as they are."""
    if source.shape == target.shape:
        return values
    cells = values[..., source.prefix :].reshape(1, -1, *source.shape)
    # Apple's GPUs cannot resize by area where the sides do not divide, nor antialias a gradient.
    cells = cells.cpu() if cells.is_mps else cells
    cells = F.interpolate(cells.float(), target.shape, mode=mode, antialias=antialias)
    cells = cells.reshape(*values.shape[:-1], -1).to(values)
    return torch.cat([values[..., : source.prefix], cells], dim=-1)


class PatchEmbedding(nn.Module):
    def __init__(self, config: PatchConfig, width: int) -> None:
        super().__init__()
        side, odd = divmod(config.patch_size, 2 ** len(config.conv_stem))
        if odd:
            raise ValueError("Each stage of conv_stem halves patch_size, which must stay whole.")
        self.stem, channels = nn.Sequential(), config.num_channels
        for wider, stride in product(config.conv_stem, (2, 1)):
            convolution = nn.Conv2d(channels, wider, 3, stride, padding=1, bias=False)
            self.stem.extend([convolution, nn.BatchNorm2d(wider), nn.ReLU(inplace=True)])
            channels = wider
        self.proj = nn.Conv2d(channels, width, side, side)

    def forward(self, pixels: Tensor, grid: Grid) -> Tensor:
        right = grid.columns * grid.cell - pixels.shape[-1]
        bottom = grid.rows * grid.cell - pixels.shape[-2]
        if right or bottom:
            pixels = F.pad(pixels, (0, right, 0, bottom))  # or cut, where negative
        pixels = pixels.to(self.proj.weight.dtype)
        if self.stem:
            pixels = pixels.contiguous(memory_format=torch.channels_last)
        return self.proj(self.stem(pixels)).flatten(2).transpose(1, 2)


class Attention(nn.Module, Generic[C]):
    """Every token attends to every token.

    Subclasses change `positioned`, `keys` (what is attended to) or `forward` (how tokens are
    grouped). Their `context` is what the encoder's `context` method worked out for this block and
    image size.
    """

    def __init__(self, config: BaseConfig, width: int, heads: int) -> None:
        super().__init__()
        if width % heads:
            raise ValueError(f"A width of {width} cannot be divided among {heads} heads.")
        self.heads = heads
        self.dropout = config.attention_dropout
        self.qkv = nn.Linear(width, 3 * width, bias=config.qkv_bias)
        self.proj = nn.Linear(width, width)

    def positioned(self, x: Tensor, context: C) -> Tensor:
        """Queries or keys, marked with their places."""
        return x

    def keys(self, key: Tensor, value: Tensor, context: C) -> tuple[Tensor, Tensor, Tensor | None]:
        """The keys and values to attend to, and a bias on the scores."""
        return key, value, context.bias

    def sources(self, weights: Tensor, share: Tensor, context: C) -> Tensor:
        """Where the tokens in `share` [tokens] look, head by head: [heads, tokens].

        `weights` is this block's entry in `attentions` for a single image.
        """
        return share @ weights[0]

    def forward(
        self, x: Tensor, context: C, keep_weights: bool, class_only: bool
    ) -> tuple[Tensor, Tensor | None]:
        qkv = linear(self.qkv, x).unflatten(-1, (3, self.heads, -1))
        # Each is [batch, heads, tokens, width of a head].
        query, key, value = (part.transpose(1, 2) for part in qkv.unbind(2))
        query, key = self.positioned(query, context), self.positioned(key, context)
        if class_only:
            query = query[:, :, : context.grid.class_tokens]
        key, value, bias = self.keys(key, value, context)
        bias = bias if bias is None else bias.to(query.dtype)
        dropout = self.dropout if self.training else 0.0
        weights = None
        if keep_weights:
            weights = attention_scores(query, key, bias).softmax(-1)
            x = F.dropout(weights, dropout) @ value
        else:
            x = attend(query, key, value, bias, dropout)
        return linear(self.proj, x.transpose(1, 2).flatten(2)), weights


class Mlp(nn.Module):
    def __init__(self, config: BaseConfig, width: int) -> None:
        super().__init__()
        self.activation, hidden = config.activation, round(width * config.mlp_ratio)
        self.fc1 = nn.Linear(width, 2 * hidden if self.activation == "swiglu" else hidden)
        self.fc2 = nn.Linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        if self.activation == "swiglu":
            gate, value = linear(self.fc1, x).chunk(2, dim=-1)
            x = F.silu(gate) * value
        elif self.activation == "quick_gelu":
            x = F.silu(QUICK_GELU_SLOPE * linear(self.fc1, x)) / QUICK_GELU_SLOPE
        else:
            x = linear(self.fc1, x, gelu="tanh" if self.activation == "gelu_tanh" else "none")
        return linear(self.fc2, x)


class AttentionPool(nn.Module):
    """One learned query sums the tokens up, as in SigLIP."""

    def __init__(self, config: BaseConfig, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.latent = nn.Parameter(torch.empty(1, 1, width))
        self.q = nn.Linear(width, width)
        self.kv = nn.Linear(width, 2 * width)
        self.proj = nn.Linear(width, width)
        self.norm = layer_norm(config, width)
        self.mlp = Mlp(config, width)

    def forward(self, tokens: Tensor, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The summary [batch, width], and the weights [batch, heads, 1, tokens]."""
        query = self.q(self.latent).unflatten(-1, (self.heads, -1)).transpose(1, 2)
        kv = linear(self.kv, tokens).unflatten(-1, (2, self.heads, -1))
        key, value = (part.transpose(1, 2) for part in kv.unbind(2))
        weights = attention_scores(query, key, bias).softmax(-1)
        x = linear(self.proj, (weights @ value).flatten(1))
        return x + self.mlp(self.norm(x)), weights


class Residual(nn.Module):
    """Adds a branch to the tokens, with dropout, stochastic depth and a learned gain."""

    def __init__(self, config: BaseConfig, width: int, drop_path: float) -> None:
        super().__init__()
        self.dropout = config.dropout
        self.drop_path = drop_path
        self.gain = None if config.layer_scale is None else nn.Parameter(torch.empty(width))

    def forward(self, x: Tensor, branch: Tensor) -> Tensor:
        if self.training and self.dropout:
            branch = F.dropout(branch, self.dropout)
        if self.training and self.drop_path:
            branch = branch * F.dropout(torch.ones_like(branch[:, :1, :1]), self.drop_path)
        return x + (branch if self.gain is None else branch * self.gain)


def layer_norm(config: BaseConfig, width: int) -> nn.Module:
    return nn.LayerNorm(width, config.layer_norm_eps)


class Block(GradientCheckpointingLayer):
    """A pre-norm block of the attention, the MLP and the kind of norm that it is handed."""

    def __init__(
        self,
        config: BaseConfig,
        index: int,
        attention: Attention,
        mlp: nn.Module,
        norm: Callable[[BaseConfig, int], nn.Module],
    ) -> None:
        super().__init__()
        width = config.block_widths[index]
        drop_path = config.drop_path_rate * index / max(1, len(config.block_widths) - 1)
        self.norm1 = norm(config, width)
        self.attn = attention
        self.add1 = Residual(config, width, drop_path)
        self.norm2 = norm(config, width)
        self.mlp = mlp
        self.add2 = Residual(config, width, drop_path)

    def forward(
        self, x: Tensor, context: Context, keep_weights: bool = False, class_only: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        """With `class_only`, only the class tokens come out."""
        attended, weights = self.attn(self.norm1(x), context, keep_weights, class_only)
        x = self.add1(context.grid.split(x).classes if class_only else x, attended)
        return self.add2(x, self.mlp(self.norm2(x))), weights
