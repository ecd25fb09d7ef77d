"""Logistic regression on frozen features. Cross-validation chooses its strength and inputs."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_vit.models.base import classification_loss

# L2 penalties, for features of mean squared length one. Each fit starts from the one before.
STRENGTHS = (1e-3, 1e-4, 1e-5, 1e-6)
# Steps of L-BFGS for a fit that is not kept.
ROUGH_STEPS = 20
MAX_COMPONENTS = 1024
ROWS_AT_A_TIME = 4096
# Further folds would cost time and hardly sharpen the choice.
ENOUGH_HELD_OUT = 1000
# A fit costs images × classes. With over twice as many classes, the choice is made on this many.
CLASSES_COMPARED = 128


class Targets(NamedTuple):
    labels: Tensor  # class ids [images], or for several labels an image, 0 and 1 [images, classes]
    weights: Tensor  # [images]
    classes: int

    @property
    def multi_label(self) -> bool:
        return self.labels.ndim == 2

    def take(self, rows: Tensor | slice) -> "Targets":
        return Targets(self.labels[rows], self.weights[rows], self.classes)

    def dense(self) -> Tensor:
        return (self.labels if self.multi_label else F.one_hot(self.labels, self.classes)).float()

    def answers(self, logits: Tensor) -> Tensor:
        """In the form of `labels`."""
        return logits >= 0 if self.multi_label else logits.argmax(1)

    def right(self, logits: Tensor) -> Tensor:
        """Whether each image's answer is."""
        same = self.answers(logits) == self.labels
        return same.all(1) if self.multi_label else same


class Head(NamedTuple):
    weight: Tensor
    bias: Tensor

    def __call__(self, features: Tensor) -> Tensor:
        return F.linear(features.float(), self.weight, self.bias)

    def scaled(self, factor: float) -> "Head":
        return Head(self.weight * factor, self.bias * factor)


def calibrate(logits: Tensor, targets: Targets) -> tuple[float, float]:
    """The factor on held-out logits that gives them the least loss, and that loss."""
    if not len(logits):
        return 1.0, 0.0
    # Laplace's rule: n right answers out of n are not yet certainty.
    doubt = 1 / (len(logits) + 2)
    wanted = targets.dense() * (1 - doubt) + doubt / (2 if targets.multi_label else targets.classes)

    def loss(exponent: float) -> float:
        scaled = logits * 2**exponent
        return classification_loss(scaled, wanted, targets.multi_label, targets.weights).item()

    low, high = -7.0, 7.0
    while high - low > 0.01:  # The loss has a single minimum.
        middle = (low + high) / 2
        low, high = (
            (low, middle) if loss(middle - 0.004) <= loss(middle + 0.004) else (middle, high)
        )
    return 2**low, loss(low)


class Problem:
    """Some columns of the features, standardized and turned to their principal axes.

    The turn leaves the solution as it is, but L-BFGS then finds it in a few dozen steps.
    """

    def __init__(
        self, features: Tensor, columns: Tensor, targets: Targets, device: Any = "cpu"
    ) -> None:
        """The inputs stay on the CPU, and visit `device` a part at a time."""
        self.columns, self.targets, self.device = columns, targets, device
        sample = features[:: -(-len(features) // ROWS_AT_A_TIME)][:, columns].float()
        self.mean, spread = sample.mean(0), sample.std(0, correction=0)
        # A floor, so that the noise of a nearly constant feature is not blown up.
        spread = (spread + 0.1 * spread.mean() + 1e-6) * len(columns) ** 0.5
        sample = (sample - self.mean) / spread
        wide = len(sample) < len(columns)
        energy, axes = torch.linalg.eigh(sample @ sample.T if wide else sample.T @ sample)
        keep = (energy > 1e-6 * energy[-1]).nonzero()[-MAX_COMPONENTS:, 0]
        axes = sample.T @ (axes[:, keep] / energy[keep].sqrt()) if wide else axes[:, keep]
        self.axes = axes / spread[:, None]
        # The last column carries the bias.
        self.variance = F.pad(energy[keep] / len(sample), (0, 1), value=1.0)
        self.inputs = torch.ones(len(features), len(keep) + 1)
        for rows, out in zip(
            features.split(ROWS_AT_A_TIME), self.inputs.split(ROWS_AT_A_TIME), strict=True
        ):
            out[:, :-1] = (rows[:, columns].float() - self.mean) @ self.axes

    def only(self, rows: Tensor) -> "Problem":
        part = copy.copy(self)
        part.inputs, part.targets = self.inputs[rows], self.targets.take(rows)
        return part

    def loss_and_gradient(self, weights: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
        """For weights [fits, classes, components], and each image's share of each fit's loss."""
        loss, gradient = weights.new_zeros(()), torch.zeros_like(weights)
        parts = (
            each.split(ROWS_AT_A_TIME) for each in (self.inputs, self.targets.labels, shares.T)
        )
        for part in zip(*parts, strict=True):
            inputs, labels, share = (each.to(weights.device) for each in part)
            logits = (inputs @ weights.flatten(0, 1).T).unflatten(1, weights.shape[:2])
            if self.targets.multi_label:
                wanted = labels[:, None].float()
                losses = (F.softplus(logits) - wanted * logits).sum(2)
                errors = logits.sigmoid_().sub_(wanted)
            else:
                logs, own = logits.log_softmax(2), labels[:, None, None].expand(*share.shape, 1)
                losses = -logs.gather(2, own)[..., 0]
                # Denormal numbers would slow the product below a hundredfold.
                errors = logs.clamp_(min=-40).exp_().scatter_(2, own, (-losses).expm1()[..., None])
            loss += (losses * share).sum()
            gradient.flatten(0, 1).addmm_(errors.mul_(share[..., None]).flatten(1).T, inputs)
        return loss, gradient

    def solve(self, used: Tensor, strength: float, start: Tensor | None, steps: int) -> Tensor:
        """Weights [fits, classes, components] for several fits, each on its row of `used`."""
        shares = used * self.targets.weights
        shares = shares / shares.sum(1, keepdim=True)
        # Roughly the loss's curvature along each axis: few images lie near a boundary.
        unit = (self.variance * 0.1 / self.targets.classes + strength).rsqrt()
        shape = (len(used), self.targets.classes, len(unit))
        position = torch.zeros(shape) if start is None else start / unit
        penalty = F.pad(torch.full((len(unit) - 1,), strength), (0, 1), value=strength / 100)
        position, unit, penalty = (each.to(self.device) for each in (position, unit, penalty))

        def objective() -> Tensor:
            weights = position * unit
            loss, gradient = self.loss_and_gradient(weights, shares)
            pull = weights * penalty
            position.grad = gradient.add_(pull).mul_(unit)
            return loss + pull.mul_(weights).sum() / 2

        torch.optim.LBFGS(
            [position],
            max_iter=steps,
            history_size=6,
            tolerance_change=1e-4 * strength**0.5,
            line_search_fn="strong_wolfe",
        ).step(objective)
        return (position * unit).cpu()

    def head(self, weights: Tensor) -> Head:
        """One fit's weights, as a layer on the raw columns."""
        weight = weights[:, :-1] @ self.axes.T
        return Head(weight, weights[:, -1] - weight @ self.mean)


@dataclass
class Choice:
    """The best candidate and strength, with what cross-validation predicted."""

    candidate: int
    problem: Problem
    strength: float
    start: Tensor | None
    held_out: Tensor  # row numbers
    logits: Tensor  # for those rows
    loss: float

    def fit(self, used: Tensor | None = None, steps: int = 200) -> Head:
        """On all rows or the `used` ones; by default, to convergence."""
        everything = torch.ones(len(self.problem.inputs))
        # Rows that are left out must not linger in the starting point either.
        start, used = (self.start, everything) if used is None else (None, used.float())
        return self.problem.head(self.problem.solve(used[None], self.strength, start, steps)[0])

    def learning_curve(self, folds: Tensor) -> list[tuple[int, float]]:
        """Accuracy on one fold by the number of training images, which shows if more would help."""
        held = folds == folds[self.held_out[0]]
        rest, check = (~held).nonzero()[:, 0], self.problem.only(held)
        rest = rest[torch.randperm(len(rest), generator=torch.Generator().manual_seed(0))]
        logits = {len(rest): self.logits[: len(check.inputs)]}
        most = min(len(rest), 4 * ROWS_AT_A_TIME)
        for size in {most // 8, most // 4, most // 2} - {0}:
            part = self.problem.only(rest[:size])
            weights = part.solve(torch.ones(1, size), self.strength, None, ROUGH_STEPS)[0]
            logits[size] = check.inputs @ weights.T
        return [(n, check.targets.right(logits[n]).float().mean().item()) for n in sorted(logits)]


def choose_head(
    features: Tensor, candidates: Sequence[Tensor], targets: Targets, folds: Tensor, device: Any
) -> Choice:
    """The best candidate set of columns, and the best strength."""
    if not (folds >= 0).any():  # a single image or group in each class
        problem, nothing = Problem(features, candidates[0], targets, device), torch.zeros(0).long()
        return Choice(0, problem, STRENGTHS[1], None, nothing, torch.zeros(0, targets.classes), 0)
    checked = targets.labels[folds >= 0].unique()
    if targets.multi_label or len(checked) <= 2 * CLASSES_COMPARED:
        return _search(features, dict(enumerate(candidates)), STRENGTHS, targets, folds, device)
    order = torch.randperm(len(checked), generator=torch.Generator().manual_seed(0))
    few = checked[order[:CLASSES_COMPARED]].sort().values
    rows = torch.isin(targets.labels, few)
    sample = Targets(torch.searchsorted(few, targets.labels[rows]), targets.weights[rows], len(few))
    best = choose_head(features[rows], candidates, sample, folds[rows], device)
    # The loss is a mean, so the share keeps each image's weight against the penalty. A third of
    # that came nearest to a search on all classes.
    strength = best.strength * rows.float().mean().item() / 3
    chosen = {best.candidate: candidates[best.candidate]}
    return _search(features, chosen, [strength], targets, folds, device)


def _search(
    features: Tensor,
    candidates: dict[int, Tensor],
    strengths: Sequence[float],
    targets: Targets,
    folds: Tensor,
    device: Any,
) -> Choice:
    """Try each candidate at each strength, while the held-out loss falls."""
    held: list[Tensor] = []
    for fold in folds[folds >= 0].unique():
        if sum(rows.sum() for rows in held) < ENOUGH_HELD_OUT:
            held.append(folds == fold)
    held_out = torch.cat([rows.nonzero()[:, 0] for rows in held])
    used, choices = (~torch.stack(held)).float(), list[Choice]()
    for candidate, columns in candidates.items():
        problem, weights, tried = Problem(features, columns, targets, device), None, list[Choice]()
        for strength in strengths:
            weights = problem.solve(used, strength, weights, ROUGH_STEPS)
            logits = torch.cat(
                [problem.inputs[r] @ w.T for r, w in zip(held, weights, strict=True)]
            )
            loss = calibrate(logits, targets.take(held_out))[1]
            if tried and loss > 0.99 * tried[-1].loss:
                break
            start = weights.mean(0, keepdim=True)
            tried.append(Choice(candidate, problem, strength, start, held_out, logits, loss))
        if choices and tried[-1].loss > 1.2 * choices[0].loss:
            break
        choices = [min([*choices, tried[-1]], key=lambda choice: choice.loss)]
    return choices[0]
