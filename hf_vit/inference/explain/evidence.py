"""Evidence for a class: each token's contribution to its score, summed over the blocks.

With the network made linear for this image, gradient × activation divides the score among the
tokens.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from hf_vit.heads.task import task_of
from hf_vit.inference.explain.attention import TokenMap, spread
from hf_vit.inference.explain.linearized import Linearized
from hf_vit.models.base import EMBEDDINGS, Encoder, ImageClassifier

# A block counts in full from two thirds of the way up.
FADE_IN = 1.5


def _first_block(encoder: Encoder) -> int:
    """Where the backward pass ends.

    The first blocks add more noise than evidence, so they are left out unless the head reads them.
    """
    a_quarter_in = len(encoder.blocks) // 4
    return min([a_quarter_in if a_quarter_in else EMBEDDINGS, *encoder.config.extra_pooled_blocks])


def evidence(
    model: ImageClassifier, pixels: Tensor, targets: Sequence[int | None]
) -> list[TokenMap]:
    """For each image's target class or, where that is None, its predicted one."""
    first, task = _first_block(model.encoder), task_of(model.config)
    with torch.enable_grad(), Linearized():
        output = model(pixels, output_hidden_states=True, gradients_from=first)
    logits, states = output.logits.detach(), output.hidden_states[first + 1 :]
    contrasts = [
        task.contrast(own.float(), int(own.argmax()) if target is None else target)
        for own, target in zip(logits, targets, strict=True)
    ]
    gradients = torch.autograd.grad(output.logits, states, torch.stack(contrasts).to(logits.dtype))
    grids = model.encoder.grids(*pixels.shape[-2:])
    grids = [grids[0], *grids][first + 1 :]  # one for each state
    maps = logits.new_zeros(len(pixels), grids[0].tokens, dtype=torch.float32)
    for place, (gradient, state, grid) in enumerate(zip(gradients, states, grids, strict=True), 1):
        # Earlier blocks fade in: they draw finer lines, but may peak in the background.
        weight = min(1, FADE_IN * place / len(states))
        for total, shares in zip(maps, (gradient.float() * state.detach()).sum(-1), strict=True):
            total += weight * spread(shares, grid, grids[0])
    return [(own, values, grids[0]) for own, values in zip(logits, maps, strict=True)]
