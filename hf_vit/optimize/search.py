"""Which form, or pair of forms, is fastest within the budget."""

from dataclasses import dataclass, replace
from itertools import product

import torch
from torch import Tensor

from hf_vit.heads.task import Task
from hf_vit.inference.optimized.cascade import Stage

# The search picks whatever was luckiest on its images, so it may spend only part of the budget.
SPENDABLE = 0.7
# A smaller saving of time is not worth any risk, and is lost as soon as the images are harder.
LEAST_SAVING = 0.15


@dataclass(eq=False)
class Trial:
    stage: Stage
    logits: Tensor  # for each search image, from a head that was not fitted to it
    seconds: float  # an image


@dataclass
class Baseline:
    """The original model's answers, which each form is compared with."""

    original: Tensor  # logits
    truth: Tensor | None  # booleans [images, classes]; without them, the original is the truth
    task: Task

    def right(self, logits: Tensor) -> Tensor:
        answers, original = (
            self.task.probabilities(each).numpy() for each in (logits, self.original)
        )
        truth = self.task.decide(original) if self.truth is None else self.truth.numpy()
        return torch.from_numpy(self.task.is_right(answers, truth)).float()

    def score(self, logits: Tensor) -> float:
        return self.right(logits).mean().item()

    def losses(self, logits: Tensor) -> Tensor:
        """1 for each answer that was right and is now wrong, and −1 for the reverse."""
        return self.right(self.original) - self.right(logits)

    def risks(self, logits: Tensor) -> Tensor:
        """As `losses`, but less a matter of luck: half is what the original expects to lose.

        A near tie that falls the other way then counts half, and so does a mistake put right.
        """
        losses = self.losses(logits)
        if self.truth is None or not self.task.is_exclusive:
            return losses
        chances = self.original.softmax(1)
        expected = chances.amax(1) - chances.gather(1, logits.argmax(1, keepdim=True))[:, 0]
        return (losses + expected) / 2


@dataclass
class Plan:
    stages: list[Stage]
    seconds: float
    passed_on: float = 0.0

    def __str__(self) -> str:
        first, *rest = (stage.form for stage in self.stages)
        return (
            f"{first}, then {rest[0]} for the {self.passed_on:.0%} least sure"
            if rest
            else str(first)
        )


def plans(trials: list[Trial], baseline: Baseline, budget: float) -> list[Plan]:
    """The fastest plan within the budget, then ever safer ones, down to the original."""
    original, count = trials[0], len(baseline.original)
    # A threshold that lets k of n images go wrong lets (k + 1) / (n + 1) of new ones go wrong.
    allowed = max(0.0, SPENDABLE * budget * (count + 1) - 1) + 0.5 * (budget > 0)
    risks = {trial: baseline.risks(trial.logits) for trial in trials}
    ranked = {t: baseline.task.margins(t.logits).sort(descending=True) for t in trials}
    passing = [trial for trial in trials if risks[trial].sum() <= allowed]

    def pair(first: Trial, second: Trial, risk: float, usage: float) -> Plan | None:
        """The first answers the surest images: a share `usage` of what the risk allows."""
        sureness, order = ranked[first]
        totals = risks[second].sum() + (risks[first] - risks[second])[order].cumsum(0)
        kept = int((totals <= risk).cumprod(0).sum() * usage)
        if not kept:
            return None
        share = (sureness < sureness[kept - 1]).float().mean().item()
        stages = [replace(first.stage, margin=sureness[kept - 1].item()), second.stage]
        return Plan(stages, first.seconds + share * second.seconds, share)

    def pairs(seconds: list[Trial], risk: float, usage: float) -> list[Plan]:
        found = (pair(a, b, risk, usage) for a, b in product(trials, seconds))
        return [plan for plan in found if plan]

    alone = [Plan([trial.stage], trial.seconds) for trial in passing]
    levels = [
        alone + pairs(passing, allowed, 0.97),
        pairs(passing, allowed / 2, 0.85),
        pairs([original], 0, 0.75),
        pairs([original], 0, 0.5),
        [],
    ]
    fastest = (min([alone[0], *level], key=lambda plan: plan.seconds) for level in levels)
    return [p if p.seconds < (1 - LEAST_SAVING) * original.seconds else alone[0] for p in fastest]
