"""Maps from attention weights. Each architecture's attention says where its weights point."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_vit.errors import HfVitError
from hf_vit.models.base import Encoder, ImageClassifier
from hf_vit.models.config import LAST_BLOCK, read_out
from hf_vit.models.layers import Grid

# One image's logits, and a value for each token of a grid.
TokenMap = tuple[Tensor, Tensor, Grid]


def spread(values: Tensor, coarse: Grid, fine: Grid) -> Tensor:
    """Share each cell's value evenly among the finer cells that it covers."""
    if coarse == fine:
        return values
    factor = coarse.cell // fine.cell
    cells = values[coarse.prefix :].view(coarse.rows, coarse.columns)
    cells = cells.repeat_interleave(factor, 0).repeat_interleave(factor, 1) / factor**2
    return torch.cat([values[: coarse.prefix], cells[: fine.rows, : fine.columns].flatten()])


def _read_by_head(encoder: Encoder, output: Any, block: int, grid: Grid) -> Tensor:
    """Each token's share in what the head reads of this block, or would read."""
    is_last = block == len(encoder.blocks) - 1
    parts = read_out(encoder.config.pooling, [block])
    kinds = [part.pooling for part in parts if part.block == (LAST_BLOCK if is_last else block)]
    share = torch.zeros(grid.tokens, device=encoder.device)
    share[grid.prefix :] = ("mean" in kinds) / grid.patches
    share[: grid.class_tokens] = ("class" in kinds) / max(1, grid.class_tokens)
    if "attention" in kinds and encoder.attention_pool:
        _, weights = encoder.attention_pool(encoder.norm(output.hidden_states[-1]))
        share += weights.float().mean((0, 1, 2))
    return share / len(kinds)


def _sources(encoder: Encoder, output: Any, index: int, grid: Grid, share: Tensor) -> Tensor:
    weights = output.attentions[index].float()
    return encoder.blocks[index].attn.sources(weights, share, encoder.context(index, grid))


@torch.no_grad()
def rollout(model: ImageClassifier, pixels: Tensor) -> TokenMap:
    """Abnar and Zuidema's rollout (arXiv 2005.00928), followed back from the head as one vector."""
    encoder = model.encoder
    output = model(pixels, output_attentions=True, output_hidden_states=True)
    grids = encoder.grids(*pixels.shape[-2:])
    share = _read_by_head(encoder, output, len(grids) - 1, grids[-1])
    for index, grid in reversed(list(enumerate(grids))):
        if index in model.config.extra_pooled_blocks:
            share = share + _read_by_head(encoder, output, index, grid)
        # Half goes through attention and half along the residual connection.
        share = (share + _sources(encoder, output, index, grid, share).mean(0)) / 2
        share = spread(share, grid, grids[max(0, index - 1)])
    return output.logits[0], share, grids[0]


@torch.no_grad()
def one_block(
    model: ImageClassifier,
    pixels: Tensor,
    block: int,
    head: int | None,
    place: tuple[float, float] | None,
) -> TokenMap:
    """`place` is the x and y of the patch that looks, as shares of the input."""
    encoder, (height, width) = model.encoder, pixels.shape[-2:]
    grids = encoder.grids(height, width)
    if not -len(grids) <= block < len(grids):
        raise HfVitError(f"There is no block {block}: the model has 0 to {len(grids) - 1}.")
    block %= len(grids)
    grid, heads = grids[block], encoder.blocks[block].attn.heads
    if head is not None and not 0 <= head < heads:
        raise HfVitError(f"There is no head {head}: block {block} has 0 to {heads - 1}.")
    output = model(pixels, output_attentions=True, output_hidden_states=True)
    share = _read_by_head(encoder, output, block, grid)
    if place is not None:
        row = min(int(place[1] * height / grid.cell), grid.rows - 1)
        column = min(int(place[0] * width / grid.cell), grid.columns - 1)
        token = torch.tensor(grid.prefix + row * grid.columns + column, device=pixels.device)
        share = F.one_hot(token, grid.tokens).float()
    by_head = _sources(encoder, output, block, grid, share)
    return output.logits[0], by_head.mean(0) if head is None else by_head[head], grid
