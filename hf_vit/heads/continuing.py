"""A head that keeps what an earlier one knew, though the earlier images are gone.

The fit is a correction to the earlier head's logits. Features drawn from the earlier model's
statistics stand in for its images, so that a new class cannot take over their ground.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_vit.console import progress
from hf_vit.features.matrix import Matrix
from hf_vit.heads.linear_probe import FULL_STEPS, Head, LogisticProbe
from hf_vit.heads.selection import Selection, cross_validate
from hf_vit.heads.statistics import Statistics
from hf_vit.heads.task import Targets

# These were chosen on halves of three training splits, with one class left out and then added.
STRENGTH = 1e-4
# An earlier class counts this many times its images. At 1, the earlier classes lost 3 points.
EARLIER_WEIGHT = 3
# With no statistics, a handful of images must hold an earlier class's ground.
EARLIER_WEIGHT_WITHOUT_STATISTICS = 30
# The penalty on changing a class that has too few new images to be learnt again.
STIFFNESS, FEWEST_IMAGES_TO_RELEARN = 100, 10
MOST_DRAWS, FEWEST_DRAWS_A_CLASS = 20_000, 8


@dataclass
class Continuation(Selection):
    drawn: int = 0  # rows that follow those of the real images

    def fit(self, used: Tensor | None = None, steps: int = FULL_STEPS) -> Head:
        used = None if used is None else F.pad(used, (0, self.drawn), value=True)
        return super().fit(used, steps)

    def _cross_fitted_logits(self, folds: Tensor, units: Tensor) -> Tensor:
        return self.logits  # Nothing was chosen on them.

    def learning_curve(self, folds: Tensor) -> list[tuple[int, float]]:
        return []


def continue_probe(
    earlier: Head,
    statistics: Statistics | None,
    features: Matrix,
    targets: Targets,
    folds: Tensor,
    device: Any,
) -> Continuation:
    """The earlier head's classes are the first of the targets'."""
    added, real = targets.classes - len(earlier.bias), features[:].float()
    padded = Head(F.pad(earlier.weight, (0, 0, 0, added)), F.pad(earlier.bias, (0, added)))
    counts = targets.truth().sum(0)
    is_earlier = torch.arange(targets.classes) < len(earlier.bias)
    if targets.task.is_exclusive:
        real, targets = _with_earlier_classes(real, targets, is_earlier, statistics)
    drawn = len(real) - len(folds)
    with progress("Fitting the head", unit="step") as bar:
        probe = LogisticProbe(real, targets, device, bar.update)
        probe.start_from(padded, real)
        is_stiff = is_earlier & (counts < FEWEST_IMAGES_TO_RELEARN)
        probe.stiffness = torch.where(is_stiff, STIFFNESS, 1.0)[:, None]
        found = Selection.unchecked(probe, STRENGTH)
        if (folds >= 0).any():
            found = cross_validate(probe, [STRENGTH], F.pad(folds, (0, drawn), value=-1))
    # The earlier head's calibration stands: these images are too unlike its own mix to better it.
    found = replace(found, logits=found.logits / found.factor, factor=1.0)
    return Continuation(**vars(found), drawn=drawn)


def _with_earlier_classes(
    real: Tensor, targets: Targets, is_earlier: Tensor, statistics: Statistics | None
) -> tuple[Tensor, Targets]:
    """Drawn features after the real ones, and weights that keep the earlier classes' standing."""
    counts = targets.labels.bincount(minlength=targets.classes).float()
    if statistics is None:
        new_size = counts[~is_earlier].mean() if (~is_earlier).any() else 0
        wanted = (EARLIER_WEIGHT_WITHOUT_STATISTICS * new_size / counts.clamp(min=1)).clamp(min=1)
        boost = torch.where(is_earlier, wanted, 1)
        return real, targets._replace(weights=targets.weights * boost[targets.labels])
    sizes = statistics.counts
    draws = (sizes * min(2, MOST_DRAWS / int(sizes.sum()))).clamp(min=FEWEST_DRAWS_A_CLASS).long()
    labels = torch.arange(len(sizes)).repeat_interleave(draws * (sizes > 0))
    drawn = statistics.sample(labels, torch.Generator().manual_seed(0))
    drawn_weights = (EARLIER_WEIGHT * sizes / draws)[labels]
    # A new class with a few images counts as much as a usual one, or it would never be answered.
    usual_size = sizes[sizes > 0].float().median()
    boost = torch.where(is_earlier, 1, (usual_size / counts.clamp(min=1)).clamp(min=1))
    weights = torch.cat([targets.weights * boost[targets.labels], drawn_weights])
    all_targets = targets._replace(labels=torch.cat([targets.labels, labels]), weights=weights)
    return torch.cat([real, drawn]), all_targets
