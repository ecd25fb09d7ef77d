"""Temperature scaling: one factor on the logits, so that confidence matches accuracy."""

from typing import NamedTuple

from scipy.optimize import minimize_scalar
from torch import Tensor

from hf_vit.heads.task import Targets, Task

# The factor lies within 2 to the power of plus or minus this.
WIDEST_EXPONENT = 7.0


class Temperature(NamedTuple):
    factor: float  # on the logits
    loss: float  # with that factor


def fit_temperature(logits: Tensor, targets: Targets) -> Temperature:
    """The factor that gives held-out logits the least loss."""
    if not len(logits):
        return Temperature(1.0, 0.0)
    # Laplace's rule: n right answers out of n are not yet certainty.
    wanted = targets.task.smoothed(targets.truth(), 1 / (len(logits) + 2))
    return match_temperature(logits, wanted, targets.task, targets.weights)


def match_temperature(
    logits: Tensor, wanted: Tensor, task: Task, weights: Tensor | float = 1.0
) -> Temperature:
    """The factor that brings the logits closest to the `wanted` probabilities."""
    own_logits = (wanted * logits).sum(1)

    def loss(exponent: float) -> float:
        factor = 2 ** float(exponent)
        losses = task.log_normalizer(logits * factor) - factor * own_logits
        return (losses * weights).mean().item() / task.decisions(logits.shape[1])

    bounds = (-WIDEST_EXPONENT, WIDEST_EXPONENT)
    best = minimize_scalar(loss, bounds=bounds, method="bounded", options={"xatol": 0.01})
    return Temperature(2 ** float(best.x), float(best.fun))
