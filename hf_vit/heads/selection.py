"""Cross-validation chooses the probe's read-out and the strength of its regularization."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from hf_vit.console import progress
from hf_vit.features.matrix import ROWS_AT_A_TIME, Matrix
from hf_vit.heads.calibration import fit_temperature
from hf_vit.heads.cross_fitting import cross_fitted
from hf_vit.heads.linear_probe import (
    FULL_STEPS,
    ROUGH_STEPS,
    DiscriminantProbe,
    Head,
    LinearProbe,
    LogisticProbe,
)
from hf_vit.heads.task import Targets

# Further folds would cost time and hardly sharpen the choice.
ENOUGH_HELD_OUT = 1000
# On more held-out images than this, choosing among a few candidates no longer flatters the best.
MOST_CROSS_FITTED = 5000
# The other folds are predicted too, until there are this many held-out images × classes.
MOST_HELD_OUT_LOGITS = 30_000_000
BLOCKS = 5
# A fit costs images × classes. With over twice as many classes, the choice is made on this many.
CLASSES_COMPARED = 128
# Past this many images × classes, logistic regression takes minutes on a CPU. LDA takes its place
# where classes have at most this many images on average.
MOST_LOGISTIC_LOGITS, MOST_IMAGES_A_CLASS_FOR_LDA = 10_000_000, 20
# LDA takes all classes as equally likely. Where none is large that costs nothing, so it takes over
# once logistic regression takes seconds. On flowers, signs and rubbish it was about as accurate.
MOST_LOGISTIC_LOGITS_OF_SMALL_CLASSES = 1_000_000
# A weaker penalty must lower the held-out loss by 1%. A read-out whose loss is 20% above the best
# ends the search, as those that follow only add to it.
LEAST_GAIN, HOPELESS_LOSS = 0.99, 1.2


@dataclass
class Selection:
    """A read-out and a strength, with what cross-validation predicted for them."""

    read_out: int  # its place among the candidates
    probe: LinearProbe
    strength: float
    held_out: Tensor  # row numbers, fold after fold
    logits: Tensor  # for those rows, calibrated
    factor: float = 1.0  # the calibration
    loss: float = 0.0
    start: Tensor | None = None  # the folds' mean weights
    candidate_logits: list[Tensor] = field(default_factory=list)  # every candidate's logits

    @classmethod
    def unchecked(cls, probe: LinearProbe, strength: float) -> "Selection":
        """Where no image can be held out."""
        no_rows, no_logits = torch.zeros(0, dtype=torch.long), torch.zeros(0, probe.targets.classes)
        return cls(0, probe, strength, no_rows, no_logits)

    @property
    def has_prior(self) -> bool:
        """Whether the head rests on another, and so on that one's read-out."""
        return isinstance(self.probe, LogisticProbe) and self.probe.prior is not None

    def fit(self, used: Tensor | None = None, steps: int = FULL_STEPS) -> Head:
        """The calibrated head, on all rows or on those marked as `used`."""
        # Rows that are left out must not linger in the starting point either.
        start = self.start if used is None else None
        used = torch.ones(len(self.probe.inputs)) if used is None else used.float()
        [weights] = self.probe.fit(used[None], self.strength, start, steps)
        return self.probe.head(weights).scaled(self.factor)

    def predict_held_out(self, folds: Tensor, units: Tensor) -> tuple[Tensor, Tensor]:
        """Rows and their logits, in every fold, with no row's own label having chosen them.

        `units` has a number for each row, the same throughout a group.
        """
        rows, logits = [self.held_out], [self._cross_fitted_logits(folds, units)]
        searched = len(folds[self.held_out].unique())
        skipped_by_the_search = folds[folds >= 0].unique()[searched:]
        for fold in skipped_by_the_search:
            own = (folds == fold).nonzero()[:, 0]
            if (sum(map(len, rows)) + len(own)) * self.probe.targets.classes > MOST_HELD_OUT_LOGITS:
                break
            used = torch.ones(len(self.probe.inputs)).index_fill(0, own, 0)
            [weights] = self.probe.fit(used[None], self.strength, None, 2 * ROUGH_STEPS)
            rows.append(own)
            logits.append(self.probe.logits(own, weights) * self.factor)
        return torch.cat(rows), torch.cat(logits)

    def _cross_fitted_logits(self, folds: Tensor, units: Tensor) -> Tensor:
        if not 0 < len(self.held_out) < MOST_CROSS_FITTED:
            return self.logits
        blocks = folds[self.held_out]
        if len(blocks.unique()) == 1:
            blocks = blocks_of(units[self.held_out])
        targets = self.probe.targets.take(self.held_out)
        return cross_fitted([self.logits, *self.candidate_logits], targets, blocks)

    def learning_curve(self, folds: Tensor) -> list[tuple[int, float]]:
        """Accuracy on one fold by the number of training images, which shows if more would help."""
        is_held_out = folds == folds[self.held_out[0]]
        checked, targets = is_held_out.nonzero()[:, 0], self.probe.targets.take(is_held_out)
        rest = (~is_held_out).nonzero()[:, 0]
        rest = rest[torch.randperm(len(rest), generator=torch.Generator().manual_seed(0))]
        accuracy = {len(rest): targets.accuracy(self.logits[: len(checked)])}
        most = min(len(rest), 4 * ROWS_AT_A_TIME)
        for size in {most // 8, most // 4, most // 2} - {0}:
            fewer = self.probe.only(rest[:size])
            [weights] = fewer.fit(torch.ones(1, size), self.strength, None, ROUGH_STEPS)
            accuracy[size] = targets.accuracy(self.probe.logits(checked, weights))
        return sorted(accuracy.items())


def blocks_of(units: Tensor) -> Tensor:
    """For cross-fitting within one held-out set."""
    return units.unique(return_inverse=True)[1] % BLOCKS


def select_probe(
    candidates: Sequence[Matrix], targets: Targets, folds: Tensor, device: Any
) -> Selection:
    """`candidates` has the same images under each read-out. A negative fold is never held out."""
    kind = DiscriminantProbe if _suits_lda(targets) else LogisticProbe
    with progress("Fitting the head", unit="step") as bar:

        def new_probe(features: Matrix, own: Targets) -> LinearProbe:
            return kind(features, own, device, bar.update)

        if not (folds >= 0).any():  # a single image or group in each class
            return Selection.unchecked(new_probe(candidates[0], targets), kind.strengths[1])
        read_outs = dict(enumerate(candidates))
        strengths: Sequence[float] = kind.strengths
        if (sample := _few_classes(targets, folds)) is not None:
            rows, few = sample
            features = {place: each[rows] for place, each in read_outs.items()}
            best = _search(features, strengths, few, folds[rows], new_probe)
            read_outs = {best.read_out: candidates[best.read_out]}
            strengths = (best.probe.strength_for_all(best.strength, len(rows) / len(folds)),)
        return _search(read_outs, strengths, targets, folds, new_probe)


def _suits_lda(targets: Targets) -> bool:
    images, classes = len(targets.labels), targets.classes
    if not targets.task.is_exclusive or images > MOST_IMAGES_A_CLASS_FOR_LDA * classes:
        return False
    has_large_class = targets.labels.bincount().max() > MOST_IMAGES_A_CLASS_FOR_LDA
    most = MOST_LOGISTIC_LOGITS if has_large_class else MOST_LOGISTIC_LOGITS_OF_SMALL_CLASSES
    return images * classes > most


def _few_classes(targets: Targets, folds: Tensor) -> tuple[Tensor, Targets] | None:
    """The rows and the targets of a sample of the classes, if there are very many."""
    if not targets.task.is_exclusive:
        return None
    checked = targets.labels[folds >= 0].unique()
    if len(checked) <= 2 * CLASSES_COMPARED:
        return None
    order = torch.randperm(len(checked), generator=torch.Generator().manual_seed(0))
    few = checked[order[:CLASSES_COMPARED]].sort().values
    rows = torch.isin(targets.labels, few).nonzero()[:, 0]
    labels = torch.searchsorted(few, targets.labels[rows])
    return rows, targets.take(rows)._replace(labels=labels, classes=len(few))


def _search(
    candidates: Mapping[int, Matrix],
    strengths: Sequence[float],
    targets: Targets,
    folds: Tensor,
    new_probe: Callable[[Matrix, Targets], LinearProbe],
) -> Selection:
    """Try each read-out at each strength, for as long as the held-out loss falls.

    The read-outs come in order, each adding to the one before.
    """
    best, all_logits = None, list[Tensor]()
    for read_out, features in candidates.items():
        tried = cross_validate(new_probe(features, targets), strengths, folds)
        all_logits += tried.candidate_logits
        if best and tried.loss > HOPELESS_LOSS * best.loss:
            break
        if best is None or tried.loss < best.loss:
            best = replace(tried, read_out=read_out)
    assert best is not None
    return replace(best, candidate_logits=all_logits)


def cross_validate(probe: LinearProbe, strengths: Sequence[float], folds: Tensor) -> Selection:
    """The best of the strengths. Each fit starts from the one before."""
    by_fold: list[Tensor] = []
    for fold in folds[folds >= 0].unique():
        if sum(map(len, by_fold)) < ENOUGH_HELD_OUT:
            by_fold.append((folds == fold).nonzero()[:, 0])
    held_out, used = torch.cat(by_fold), torch.ones(len(by_fold), len(folds))
    for fit, rows in enumerate(by_fold):
        used[fit, rows] = 0
    best, weights, all_logits = None, None, list[Tensor]()
    for strength in strengths:
        weights = probe.fit(used, strength, weights, ROUGH_STEPS)
        logits = torch.cat(list(map(probe.logits, by_fold, weights)))
        factor, loss = fit_temperature(logits, probe.targets.take(held_out))
        if len(held_out) < MOST_CROSS_FITTED:
            all_logits.append(logits * factor)
        if best and loss > LEAST_GAIN * best.loss:
            break
        start = weights.mean(0, keepdim=True)
        best = Selection(0, probe, strength, held_out, logits * factor, factor, loss, start)
    assert best is not None
    return replace(best, candidate_logits=all_logits)
