"""Which forms to chain, and how sure each must be before it answers."""

import math
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hf_vit.heads.calibration import fit_temperature
from hf_vit.heads.task import SINGLE_LABEL, Targets
from hf_vit.inference.optimized.cascade import Stage
from hf_vit.optimize.budget import Reference, upper_bound
from hf_vit.reports.intervals import independent_count

# The most that a form may expect to lose on an image that it answers, from cautious to careless.
TOLERANCES = np.geomspace(1e-4, 0.5, 48).tolist()
MOST_CHEAP_STAGES = 3
# A curve takes this many changed answers. Errors are magnified by these factors to get them.
FEWEST_CHANGES, ZOOMS = 4, (1, 1.5, 2, 3, 4)
# A stage must save this share of the time, since the few images that reach it run less efficiently.
STAGE_OVERHEAD = 0.05
# Losses are too rare to show how alike a group's images fare, so the hardest images stand in.
HARD_SHARE = 0.05
# However independent a group's images look, the next group may fail as a whole.
MOST_COUNTED_IN_A_GROUP = 10


@dataclass(eq=False)
class Trial:
    """A form on the search images."""

    stage: Stage
    logits: Tensor  # from heads that were not fitted to these images
    seconds: float  # an image
    features: Tensor


class Doubt(NamedTuple):
    """A form's expected loss on an image, as a logistic curve of its margin there.

    The curve is fitted to all changed answers, which are many more than those with wide margins.
    """

    slope: float
    cost: float  # of a changed answer

    @classmethod
    def of(cls, logits: Tensor, reference: Reference) -> "Doubt":
        # A form that hardly ever changes an answer is judged by its errors, magnified.
        errors = logits - reference.logits
        for zoom in ZOOMS:
            logits = reference.logits + zoom * errors
            if (differs := reference.differs(logits)).sum() >= FEWEST_CHANGES:
                break
        log_odds = _log_odds(reference.task.margins(logits))
        targets = Targets(SINGLE_LABEL, differs.long(), torch.ones(len(logits)), 2)
        slope = fit_temperature(F.pad(log_odds[:, None], (0, 1)), targets).factor
        cost = float((reference.losses(logits).sum() + 0.5) / (differs.sum() + 1))
        return cls(slope * zoom, cost)

    def __call__(self, margins: Tensor) -> Tensor:
        return self.cost * (-self.slope * _log_odds(margins)).sigmoid()

    def margin_for(self, tolerance: float) -> float:
        log_odds = math.log(max(1, self.cost / tolerance - 1)) / self.slope
        return math.tanh(log_odds / 2)


def _log_odds(margins: Tensor) -> Tensor:
    return 2 * margins.clamp(max=1 - 1e-6).atanh()


class Chain(NamedTuple):
    """Cheap forms, the cheapest first. What none of them answers goes to the original."""

    trials: list[Trial]
    doubts: list[Doubt]


def fastest_chain(
    original: Trial, cheaper: list[Trial], reference: Reference, spendable: float
) -> Chain:
    """The one that is expected to be fastest at a mean loss of `spendable`. It may be empty."""
    doubts = {trial: Doubt.of(trial.logits, reference) for trial in cheaper}
    expected = {trial: doubts[trial](reference.task.margins(trial.logits)) for trial in cheaper}
    tolerances = torch.tensor(TOLERANCES)[:, None]

    def seconds_of(trials: tuple[Trial, ...]) -> float:
        waiting = torch.ones(len(TOLERANCES), len(original.logits))
        seconds, loss = torch.zeros(2, len(TOLERANCES))
        for trial in trials:
            answered = waiting * (expected[trial] <= tolerances)
            seconds += trial.seconds * waiting.mean(1)
            loss += (answered * expected[trial]).mean(1)
            waiting -= answered
        seconds += original.seconds * waiting.mean(1)
        within_budget = seconds.where(loss <= spendable, math.inf)
        return within_budget.min().item() * (1 + STAGE_OVERHEAD) ** len(trials)

    by_speed = sorted(cheaper, key=lambda trial: trial.seconds)
    chains = (c for length in range(MOST_CHEAP_STAGES + 1) for c in combinations(by_speed, length))
    best = min(chains, key=seconds_of)
    return Chain(list(best), [doubts[trial] for trial in best])


class Confirmed(NamedTuple):
    """A chain at one tolerance, on images that had no part in making it."""

    margins: list[float]  # that each cheap stage needs
    answered_by: Tensor  # each row's stage, counting on to the original
    logits: Tensor
    loss: float
    upper_bound: float

    def reaching(self, stage: int) -> float:
        return (self.answered_by >= stage).float().mean().item()


def images_worth(logits: Tensor, reference: Reference, units: np.ndarray) -> float:
    """How many independent images these rows are worth, for the form that gave the logits."""
    margins = reference.task.margins(logits)
    is_hard = reference.differs(logits) | (margins <= margins.quantile(HARD_SHARE))
    most = min(len(units), MOST_COUNTED_IN_A_GROUP * len(np.unique(units)))
    return min(most, independent_count(is_hard.numpy(), units))


def at_tolerances(
    chain: Chain, logits: list[Tensor], reference: Reference, count: float
) -> list[Confirmed]:
    """From cautious to careless. `logits` are each cheap stage's, for all rows.

    Whoever stops at the first that breaks the budget needs no correction for having tried many
    (Bates et al., arXiv 2101.02703).
    """
    own_margins = torch.stack([reference.task.margins(each) for each in logits])
    by_stage, results = torch.stack([*logits, reference.logits]), []
    for tolerance in TOLERANCES:
        margins = [doubt.margin_for(tolerance) for doubt in chain.doubts]
        is_unsure = own_margins < torch.tensor(margins)[:, None]
        answered_by = is_unsure.cumprod(0).sum(0)
        answers = by_stage[answered_by, torch.arange(len(answered_by))]
        loss = reference.losses(answers).mean().item()
        results.append(Confirmed(margins, answered_by, answers, loss, upper_bound(loss, count)))
    return results
