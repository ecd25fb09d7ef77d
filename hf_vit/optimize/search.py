"""Which form, or pair of forms, is fastest within the budget."""

from dataclasses import dataclass, replace
from itertools import permutations

import torch
from torch import Tensor

from hf_vit.inference.cascade import Stage, margins
from hf_vit.optimize.forms import Form

# The search picks whatever was luckiest on its images, so it may spend only part of the budget.
SPENDABLE = 0.6


@dataclass
class Judge:
    """Tells what each answer loses against the original's."""

    original: Tensor  # logits
    truth: Tensor | None  # booleans [images, classes]; without them, the original is the truth
    multi_label: bool

    def _answers(self, logits: Tensor) -> Tensor:
        return (
            logits > 0
            if self.multi_label
            else logits.argmax(1, keepdim=True) == torch.arange(logits.shape[1])
        )

    def right(self, logits: Tensor) -> Tensor:
        truth = self._answers(self.original) if self.truth is None else self.truth
        return (self._answers(logits) == truth).all(1).float()

    def losses(self, logits: Tensor) -> Tensor:
        """1 for each answer that was right and is now wrong, and −1 for the reverse."""
        return self.right(self.original) - self.right(logits)

    def risks(self, logits: Tensor) -> Tensor:
        """As `losses`, but a mistake put right is mostly luck, and counts half."""
        losses = self.losses(logits)
        return torch.maximum(losses, losses / 2)


@dataclass
class Plan:
    stages: list[Stage]
    seconds: float
    drop: float  # on the search images
    passed_on: float = 0.0

    def __str__(self) -> str:
        if len(self.stages) == 1:
            return str(self.stages[0])
        return f"{self.stages[0]}, then {self.stages[1]} for the {self.passed_on:.0%} least sure"


def best_plan(forms: list[Form], judge: Judge, budget: float) -> Plan:
    """`forms[0]` is the original, which always qualifies."""
    count = len(judge.original)
    # A threshold that lets k of n images go wrong lets (k + 1) / (n + 1) of new ones go wrong.
    allowed = max(0.0, SPENDABLE * budget * (count + 1) - 1)
    plans = [
        Plan([form.stage], form.seconds, judge.losses(form.logits).mean().item())
        for form in forms
        if judge.risks(form.logits).sum() <= allowed
    ]
    for first, second in permutations(forms, 2):
        if first.seconds < second.seconds and (plan := _pair(first, second, judge, allowed)):
            plans.append(plan)
    return min(plans, key=lambda plan: plan.seconds)


def _pair(first: Form, second: Form, judge: Judge, allowed: float) -> Plan | None:
    """The first form answers the surest images, as many as it can before the risk is too great."""
    sureness, order = margins(first.logits, judge.multi_label).sort(descending=True)
    own, other = judge.risks(first.logits)[order], judge.risks(second.logits)[order]
    totals = other.sum() + (own - other).cumsum(0)
    kept = int((totals <= allowed).cumprod(0).sum())
    # Stop a little short of the first image that is too many: new data has such images earlier.
    kept = int(kept * 0.95)
    if other.sum() > allowed or not kept:
        return None
    margin = sureness[kept - 1].item()
    unsure = margins(first.logits, judge.multi_label) < margin
    logits = torch.where(unsure[:, None], second.logits, first.logits)
    share = unsure.float().mean().item()
    stages = [replace(first.stage, margin=margin), second.stage]
    drop = judge.losses(logits).mean().item()
    return Plan(stages, first.seconds + share * second.seconds, drop, share)
