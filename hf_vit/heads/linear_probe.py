"""A linear classifier on frozen features: logistic regression or, for very many classes, LDA."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_vit.features.matrix import ROWS_AT_A_TIME, Matrix, in_chunks, standardized_sample
from hf_vit.features.runtime import ONE_THREAD_DEVICES
from hf_vit.heads.task import Targets
from hf_vit.models.fast import product

MAX_COMPONENTS = 1024
# Half a million images' inputs, which the smallest GPUs can hold. The rest visit at each step.
BYTES_ON_THE_DEVICE = 2 << 30
# Steps of L-BFGS for a fit that is only compared, and for one that is kept.
ROUGH_STEPS, FULL_STEPS = 20, 200


class Head(NamedTuple):
    weight: Tensor  # [classes, width]
    bias: Tensor

    def __call__(self, features: Matrix) -> Tensor:
        return torch.cat([product(chunk, self.weight) + self.bias for chunk in in_chunks(features)])

    def scaled(self, factor: float) -> "Head":
        return Head(self.weight * factor, self.bias * factor)


def principal_axes(centred: Tensor) -> tuple[Tensor, Tensor]:
    """The axes [components, width] and the variance along each, the least first."""
    images, width = centred.shape
    # With fewer images than features, the images' Gram matrix is the smaller one.
    is_wide = images < width
    smaller = centred if is_wide else centred.T
    energy, vectors = torch.linalg.eigh(product(smaller, smaller))
    keep = (energy > 1e-6 * energy[-1]).nonzero()[-MAX_COMPONENTS:, 0]
    energy, axes = energy[keep], vectors[:, keep].T.contiguous()
    if is_wide:
        axes = product(axes / energy.sqrt()[:, None], centred.T)
    return axes, energy / images


class LinearProbe(ABC):
    """Fits heads on features that are standardized and turned to their principal axes.

    The turn leaves the solution as it is, but L-BFGS then finds it in a few dozen steps. The
    inputs are kept on the CPU, and each fit copies them to `device` once.

    Weights are [fits, classes, components]: several fits, on different images, run as one. The
    last component is the bias.
    """

    strengths: ClassVar[tuple[float, ...]]  # of regularization, the strongest first

    def __init__(
        self,
        features: Matrix,
        targets: Targets,
        device: Any = "cpu",
        on_step: Callable[[], object] = lambda: None,
    ) -> None:
        # On Apple's GPU a fit could meet another thread's work, as `teach` has, and gains little.
        self.device = "cpu" if torch.device(device).type in ONE_THREAD_DEVICES else device
        self.targets, self.on_step = targets, on_step
        sample, self.mean, scale = standardized_sample(features)
        axes, variance = principal_axes(sample)
        # The inputs have a mean squared length of one, whatever the number of features.
        self.axes = axes / (scale * math.sqrt(len(scale)))
        self.variance = F.pad(variance / len(scale), (0, 1), value=1.0)
        self.inputs = self._turned(features)

    def _turned(self, features: Matrix) -> Tensor:
        inputs = torch.ones(len(features), len(self.axes) + 1)
        for chunk, out in zip(in_chunks(features), inputs.split(ROWS_AT_A_TIME), strict=True):
            if len(self.axes):  # Identical images have none.
                out[:, :-1] = product(chunk - self.mean, self.axes)
            self.on_step()
        return inputs

    def on(self, features: Matrix, targets: Targets) -> Self:
        """With the same axes, for nearly the same images."""
        other = copy.copy(self)
        other.inputs, other.targets = self._turned(features), targets
        return other

    def only(self, rows: Tensor) -> Self:
        part = copy.copy(self)
        part.inputs, part.targets = self.inputs[rows], self.targets.take(rows)
        return part

    def logits(self, rows: Tensor | slice, weights: Tensor) -> Tensor:
        """For one fit's weights."""
        return product(self.inputs[rows], weights.contiguous())

    def head(self, weights: Tensor) -> Head:
        """One fit's weights, as a layer on the raw features."""
        weight = weights[:, :-1] @ self.axes
        return Head(weight, weights[:, -1] - weight @ self.mean)

    @abstractmethod
    def fit(self, used: Tensor, strength: float, start: Tensor | None, steps: int) -> Tensor:
        """Weights for each row of `used` [fits, images], which marks the images to learn from."""

    def strength_for_all(self, strength: float, share: float) -> float:
        """From the best `strength` on a `share` of the classes."""
        return strength


class _Chunk(NamedTuple):
    """Some of the images of a fit."""

    inputs: Tensor
    labels: Tensor
    shares: Tensor  # [images, fits]
    offsets: Tensor | None

    def to(self, device: Any) -> "_Chunk":
        return _Chunk._make(each if each is None else each.to(device) for each in self)


class LogisticProbe(LinearProbe):
    strengths = (1e-3, 1e-4, 1e-5, 1e-6)  # L2 penalties

    prior: Head | None = None  # which the fit corrects
    offsets: Tensor | None = None  # its logits [images, classes]
    stiffness: Tensor | float = 1.0  # a factor on each class's penalty

    def start_from(self, prior: Head, features: Matrix) -> None:
        """The penalty then pulls towards this head, in place of zero."""
        self.prior, self.offsets = prior, prior(features)

    def head(self, weights: Tensor) -> Head:
        fitted = super().head(weights)
        if self.prior is None:
            return fitted
        return Head(self.prior.weight + fitted.weight, self.prior.bias + fitted.bias)

    def only(self, rows: Tensor) -> Self:
        part = super().only(rows)
        part.offsets = None if self.offsets is None else self.offsets[rows]
        return part

    def logits(self, rows: Tensor | slice, weights: Tensor) -> Tensor:
        logits = super().logits(rows, weights)
        return logits if self.offsets is None else logits + self.offsets[rows]

    def strength_for_all(self, strength: float, share: float) -> float:
        # The loss is a mean, so the share keeps each image's weight against the penalty. A third
        # of that came nearest to a search on all classes.
        return strength * share / 3

    def chunks(self, shares: Tensor) -> list[_Chunk]:
        """`shares` [fits, images] has each image's share of each fit's loss."""
        chunks, room = [], BYTES_ON_THE_DEVICE
        for start in range(0, len(self.inputs), ROWS_AT_A_TIME):
            rows = slice(start, start + ROWS_AT_A_TIME)
            offsets = None if self.offsets is None else self.offsets[rows, None]
            chunk = _Chunk(self.inputs[rows], self.targets.labels[rows], shares.T[rows], offsets)
            room -= sum(each.nbytes for each in chunk if each is not None)
            chunks.append(chunk.to(self.device) if room >= 0 else chunk)
        return chunks

    def loss_and_gradient(self, weights: Tensor, chunks: list[_Chunk]) -> tuple[Tensor, Tensor]:
        fits, classes, _ = weights.shape
        loss, gradient = weights.new_zeros(()), torch.zeros_like(weights)
        for chunk in chunks:
            inputs, labels, share, offsets = chunk.to(weights.device)
            logits = product(inputs, weights.flatten(0, 1)).unflatten(1, (fits, classes))
            if offsets is not None:
                logits += offsets
            losses, errors = self.targets.task.losses_and_errors(logits, labels)
            loss += (losses * share).sum()
            errors = errors.mul_(share[..., None]).flatten(1)  # [images, fits × classes]
            gradient += product(errors.T, inputs.T).view_as(gradient)
        return loss, gradient

    def fit(self, used: Tensor, strength: float, start: Tensor | None, steps: int) -> Tensor:
        shares = used * self.targets.weights
        chunks = self.chunks(shares / shares.sum(1, keepdim=True))
        components = len(self.variance)
        penalty = torch.full((components,), strength) * self.stiffness
        # L-BFGS counts in units of the loss's curvature, roughly: few images lie near a boundary.
        unit = (self.variance * 0.1 / self.targets.classes + penalty).rsqrt()
        penalty[..., -1] /= 100  # The bias is nearly free.
        shape = (len(used), self.targets.classes, components)
        position = torch.zeros(shape) if start is None else start / unit
        position, unit, penalty = (each.to(self.device) for each in (position, unit, penalty))

        def objective() -> Tensor:
            self.on_step()
            weights = position * unit
            loss, gradient = self.loss_and_gradient(weights, chunks)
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


class DiscriminantProbe(LinearProbe):
    """Linear discriminant analysis: each class's mean, under the spread that all classes share.

    It needs no iteration, and with a few images a class it is as accurate as logistic regression.
    """

    strengths = (10.0, 1.0, 0.1)  # shrinkage, in units of the mean variance within a class

    def fit(self, used: Tensor, strength: float, start: Tensor | None, steps: int) -> Tensor:
        return torch.stack([self._fit_one(rows.bool(), strength) for rows in used])

    def _fit_one(self, rows: Tensor, shrinkage: float) -> Tensor:
        inputs, labels = self.inputs[rows, :-1], self.targets.labels[rows]
        components = inputs.shape[1]
        counts = labels.bincount(minlength=self.targets.classes)
        sums = inputs.new_zeros(len(counts), components).index_add_(0, labels, inputs)
        means = sums / counts.clamp(min=1)[:, None]
        residuals = (inputs - means[labels]).T
        within = product(residuals, residuals) / len(inputs)
        # With one image a class there is no spread within one, and the floor stands in for it.
        mean_variance = within.trace().clamp(min=0.05 * self.variance[:-1].sum()) / components
        covariance = within + shrinkage * mean_variance * torch.eye(components)
        weight = product(means, torch.linalg.inv(covariance).contiguous())
        bias = -(weight * means).sum(1) / 2
        bias[counts == 0] = -1e4
        self.on_step()
        # Distances run into the thousands. This brings the logits within calibration's reach.
        return torch.cat([weight, bias[:, None]], dim=1) * (1 + shrinkage) / math.sqrt(components)
