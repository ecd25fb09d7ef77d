"""Held-out predictions that had no say in their own choice, so that their score is not inflated."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hf_vit.heads.calibration import fit_temperature
from hf_vit.heads.task import Targets


def cross_fitted(candidates: Sequence[Tensor], targets: Targets, blocks: Tensor) -> Tensor:
    """Each block's logits from the candidate, and at the temperature, that the other blocks favour.

    Args:
        candidates: Each has calibrated logits for the same images. The first was chosen on all.
        blocks: A number for each image, the same throughout a group.
    """
    logits = candidates[0].clone()
    if len(blocks.unique()) < 2:
        return logits
    task, truth = targets.task, targets.truth()
    losses = torch.stack(
        [
            (task.log_normalizer(each) - (truth * each).sum(1)) * targets.weights
            for each in candidates
        ]
    )
    for block in blocks.unique():
        others = blocks != block
        best = candidates[int(losses[:, others].sum(1).argmin())]
        logits[~others] = best[~others] * fit_temperature(best[others], targets.take(others)).factor
    return logits
