"""Temperature scaling: one factor on the logits, so that confidence matches accuracy."""

from typing import NamedTuple

from scipy.optimize import minimize_scalar
from torch import Tensor

from hf_vit.heads.task import Targets

# The factor lies within 2 to the power of plus or minus this.
WIDEST_EXPONENT = 7.0


class Temperature(NamedTuple):
    factor: float  # on the logits
    loss: float  # with that factor


def fit_temperature(logits: Tensor, targets: Targets) -> Temperature:
    """The factor that gives held-out logits the least loss."""
    if not len(logits):
        return Temperature(1.0, 0.0)
    task = targets.task
    # Laplace's rule: n right answers out of n are not yet certainty.
    wanted = task.smoothed(targets.truth(), 1 / (len(logits) + 2))
    own_logits = (wanted * logits).sum(1)

    def loss(exponent: float) -> float:
        factor = 2 ** float(exponent)
        losses = task.log_normalizer(logits * factor) - factor * own_logits
        return (losses * targets.weights).mean().item() / task.decisions(targets.classes)

    bounds = (-WIDEST_EXPONENT, WIDEST_EXPONENT)
    best = minimize_scalar(loss, bounds=bounds, method="bounded", options={"xatol": 0.01})
    return Temperature(2 ** float(best.x), float(best.fun))
