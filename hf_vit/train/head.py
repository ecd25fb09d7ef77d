"""Logistic regression on frozen features. Cross-validation chooses its strength and inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_vit.models.base import classification_loss

# L2 penalties, for features of mean squared length one. Each fit starts from the one before.
STRENGTHS = (1e-3, 1e-4, 1e-5, 1e-6)
MAX_COMPONENTS = 1024
ROWS_AT_A_TIME = 4096
# Further folds would cost time and hardly sharpen the choice.
ENOUGH_HELD_OUT = 1000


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

    def __init__(self, features: Tensor, columns: Tensor, targets: Targets) -> None:
        self.columns, self.targets = columns, targets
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

    def solve(self, used: Tensor, strength: float, start: Tensor | None, steps: int) -> Tensor:
        """Weights [fits, classes, components] for several fits, each on its row of `used`."""
        targets = self.targets
        shares = used * targets.weights
        shares = shares / shares.sum(1, keepdim=True)
        # Roughly the loss's curvature along each axis: few images lie near a boundary.
        unit = (self.variance * 0.1 / targets.classes + strength).rsqrt()
        shape = (len(used), targets.classes, len(unit))
        position = torch.zeros(shape) if start is None else start / unit
        penalty = F.pad(torch.full((len(unit) - 1,), strength), (0, 1), value=strength / 100)

        def objective() -> Tensor:
            weights = position * unit
            gradient = weights * penalty
            loss = (gradient * weights).sum() / 2
            for first in range(0, len(self.inputs), ROWS_AT_A_TIME):
                rows = slice(first, first + ROWS_AT_A_TIME)
                logits, wanted = weights @ self.inputs[rows].T, targets.take(rows).dense().T
                if targets.multi_label:
                    losses, predicted = F.softplus(logits) - wanted * logits, logits.sigmoid()
                else:
                    logs = logits.log_softmax(1)
                    # Denormal numbers would slow the product below a hundredfold.
                    losses, predicted = -wanted * logs, logs.clamp(min=-40).exp()
                loss += (losses.sum(1) * shares[:, rows]).sum()
                gradient += ((predicted - wanted) * shares[:, None, rows]) @ self.inputs[rows]
            position.grad = gradient * unit
            return loss

        torch.optim.LBFGS(
            [position],
            max_iter=steps,
            history_size=6,
            tolerance_change=1e-4 * strength**0.5,
            line_search_fn="strong_wolfe",
        ).step(objective)
        return position * unit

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

    def fit(self, used: Tensor | None = None) -> Head:
        """To convergence, on all rows or the `used` ones."""
        everything = torch.ones(len(self.problem.inputs))
        # Rows that are left out must not linger in the starting point either.
        start, used = (self.start, everything) if used is None else (None, used.float())
        return self.problem.head(self.problem.solve(used[None], self.strength, start, 200)[0])

    def learning_curve(self, folds: Tensor) -> list[tuple[int, float]]:
        """Accuracy on one fold by the number of training images, which shows if more would help."""
        held, targets = folds == folds[self.held_out[0]], self.problem.targets
        rest = (~held).nonzero()[:, 0]
        rest = rest[torch.randperm(len(rest), generator=torch.Generator().manual_seed(0))]
        sizes = sorted({-(-min(len(rest), 2 * ROWS_AT_A_TIME) // part) for part in (8, 4, 2, 1)})
        used = torch.zeros(len(sizes), len(folds))
        for row, size in zip(used, sizes, strict=True):
            row[rest[:size]] = 1
        logits = self.problem.inputs[held] @ self.problem.solve(used, self.strength, None, 30).mT
        truth = targets.labels[held]
        right = (
            ((logits > 0) == truth).all(-1) if targets.multi_label else logits.argmax(-1) == truth
        )
        return list(zip(sizes, right.float().mean(1).tolist(), strict=True))


def choose_head(
    features: Tensor, candidates: Sequence[Tensor], targets: Targets, folds: Tensor
) -> Choice:
    """Try each candidate set of columns at each strength, while the held-out loss falls."""
    held: list[Tensor] = []
    for fold in folds[folds >= 0].unique():
        if sum(rows.sum() for rows in held) < ENOUGH_HELD_OUT:
            held.append(folds == fold)
    if not held:  # a single image or group in each class
        problem, nothing = Problem(features, candidates[0], targets), torch.zeros(0).long()
        return Choice(0, problem, STRENGTHS[1], None, nothing, torch.zeros(0, targets.classes), 0)
    held_out = torch.cat([rows.nonzero()[:, 0] for rows in held])
    used, choices = (~torch.stack(held)).float(), list[Choice]()
    for candidate, columns in enumerate(candidates):
        problem, weights, tried = Problem(features, columns, targets), None, list[Choice]()
        for strength in STRENGTHS:
            weights = problem.solve(used, strength, weights, 20)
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
