"""Token merging (after Bolya et al., arXiv 2210.09461): similar patches travel on as one token."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_vit.models.layers import Block, Footprints, Grid, cell_centres


@dataclass
class Merging:
    """Removes `share` of the tokens before four of the blocks. The first blocks need them all."""

    share: float
    blocks: Sequence[Block]

    def __call__(
        self, index: int, grid: Grid, tokens: Tensor, footprints: Footprints | None
    ) -> tuple[Tensor, Footprints | None]:
        batch, count = tokens.shape[:2]
        # Every second patch token may merge into one of the others. No other token ever does.
        first_target, first_source = grid.prefix, grid.prefix + 1
        leaving = min(int(self.share * count), (count - grid.prefix) // 2)
        merging_blocks = {len(self.blocks) * n // 12 for n in (3, 5, 7, 9)} - {0}
        if not leaving or index not in merging_blocks:
            return tokens, footprints
        sizes, centres = footprints or Footprints(
            tokens.new_ones(batch, count, 1, dtype=torch.float32), cell_centres(grid, tokens.device)
        )
        directions = F.normalize(self.blocks[index].norm1(tokens), dim=-1)
        sources, targets = directions[:, first_source::2], directions[:, first_target::2]
        likeness, partner = (sources @ targets.mT).float().max(-1)
        chosen = likeness.topk(leaving).indices
        places = torch.arange(count, device=tokens.device)
        home = places.repeat(batch, 1)  # where each token goes
        home.scatter_(1, first_source + 2 * chosen, first_target + 2 * partner.gather(1, chosen))
        # Each token's row among all that stay, over the whole batch.
        rows = ((home == places).flatten().cumsum(0) - 1).view(batch, count)
        rows = rows.gather(1, home).flatten()

        def total(values: Tensor) -> Tensor:
            sums = values.new_zeros(batch * (count - leaving), values.shape[-1])
            return sums.index_add_(0, rows, values.flatten(0, 1)).unflatten(0, (batch, -1))

        merged_sizes = total(sizes)
        merged, centres = (total(each * sizes).div_(merged_sizes) for each in (tokens, centres))
        return merged.to(tokens.dtype), Footprints(merged_sizes, centres)
