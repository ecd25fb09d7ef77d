"""Learning a head for tiles from one label a bag, with the pooling that cross-validation prefers.

Each fit takes turns: the head chooses the tiles, and a convex fit on those gives the next head.
So the tiles are passed over a few times, and not at each step of the optimizer.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from hf_vit.console import progress
from hf_vit.features.matrix import Matrix, in_chunks, leading_axes, standardized_sample
from hf_vit.heads.calibration import fit_temperature
from hf_vit.heads.cross_fitting import cross_fitted
from hf_vit.heads.linear_probe import Head
from hf_vit.heads.pooling import Pooling
from hf_vit.heads.task import Targets

# Bags are few, so the head reads only the leading components. 64 and 128 did equally well.
COMPONENTS = 128
STRENGTHS = (1e-2, 1e-3, 1e-4)
# Attention's sharpness, for logits with a spread of one. At 2, the turns did not settle.
POOLINGS = (Pooling("mean"), Pooling("attention", 0.5), Pooling("attention", 1), Pooling("max"))
TURNS, STEPS = 3, 40
# In one turn, max pooling chooses among this many of a bag's tiles for each class.
CONTENDERS = 16


class BagHead(NamedTuple):
    head: Head
    pooling: Pooling

    def __call__(self, bags: list[Tensor]) -> Tensor:
        """[bags, classes]"""
        return torch.stack([self.pooling(self.head(tiles)) for tiles in bags])

    def scaled(self, factor: float) -> "BagHead":
        """Each tile keeps its weight."""
        sharpness = self.pooling.sharpness / factor
        return BagHead(self.head.scaled(factor), self.pooling._replace(sharpness=sharpness))


class BagSelection(NamedTuple):
    fitted: BagHead  # on the raw features, and calibrated
    held_out: Tensor  # the bags' rows
    logits: Tensor  # for those, with no bag's own label having chosen them
    losses: dict[str, float]  # each kind of pooling's least


def _summaries(bags: list[Tensor], weight: Tensor, pooling: Pooling) -> Tensor:
    """[bags, classes, contenders, components]: a bag's logit is that of its best contender."""

    def summary(tiles: Tensor) -> Tensor:
        logits = tiles @ weight.T
        if pooling.kind != "max":
            return (pooling.weights(logits).T @ tiles)[:, None]
        best = logits.T.topk(min(CONTENDERS, len(tiles))).indices
        return tiles[best[:, torch.arange(CONTENDERS) % best.shape[1]]]

    return torch.stack(list(map(summary, bags)))


def _fit_summaries(summaries: Tensor, targets: Targets, strength: float, start: Tensor) -> Head:
    centre = summaries.mean((0, 2))
    centred = summaries - centre[:, None]
    spread = centred.square().sum(3).mean().sqrt().clamp(min=1e-6)
    weight = (start * spread).requires_grad_()
    bias, truth = torch.zeros(targets.classes, requires_grad=True), targets.truth().float()
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=STEPS, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        optimizer.zero_grad()
        logits = torch.einsum("bckd,cd->bck", centred, weight / spread).amax(2) + bias
        loss = targets.task.loss(logits, truth, targets.weights)
        loss = loss + strength * (weight.square().sum() + bias.square().sum() / 100) / 2
        loss.backward()
        return loss

    optimizer.step(objective)
    fitted = weight.detach() / spread
    return Head(fitted, bias.detach() - (fitted * centre).sum(1))


def _fits(
    bags: list[Tensor], variance: Tensor, targets: Targets, strength: float, kinds: list[Pooling]
) -> Iterator[BagHead]:
    """One for each of `kinds`. All start from mean pooling's."""

    def sharpened(pooling: Pooling, head: Head) -> Pooling:
        spread = (head.weight.square() @ variance).mean().sqrt().clamp(min=1e-6)
        return pooling._replace(sharpness=pooling.sharpness / spread.item())

    nothing = torch.zeros(targets.classes, len(variance))
    plain = _fit_summaries(_summaries(bags, nothing, POOLINGS[0]), targets, strength, nothing)
    for pooling in kinds:
        head = plain
        for _ in range(0 if pooling.kind == "mean" else TURNS):
            summaries = _summaries(bags, head.weight, sharpened(pooling, head))
            head = _fit_summaries(summaries, targets, strength, head.weight)
        yield BagHead(head, sharpened(pooling, head))


def _held_out_logits(
    bags: list[Tensor],
    variance: Tensor,
    targets: Targets,
    folds: Tensor,
    on_fit: Callable[[], None],
) -> dict[tuple[float, Pooling], Tensor]:
    """[bags, classes] for each strength and pooling."""
    logits = {(s, p): torch.zeros(len(bags), targets.classes) for s in STRENGTHS for p in POOLINGS}
    for fold in folds[folds >= 0].unique():
        own, rest = (rows.nonzero()[:, 0] for rows in (folds == fold, folds != fold))
        checked, learnt = ([bags[row] for row in rows] for rows in (own, rest))
        for strength in STRENGTHS:
            fits = _fits(learnt, variance, targets.take(rest), strength, list(POOLINGS))
            for pooling, fitted in zip(POOLINGS, fits, strict=True):
                logits[strength, pooling][own] = fitted(checked)
                on_fit()
    return logits


def select_bag_head(
    features: Matrix, sizes: list[int], targets: Targets, folds: Tensor
) -> BagSelection:
    """`features` has the tiles bag after bag, and `sizes` each bag's number of them."""
    sample, mean, scale = standardized_sample(features)
    axes, variance = leading_axes(sample, COMPONENTS)
    axes = axes / scale
    bags = list(torch.cat([(chunk - mean) @ axes.T for chunk in in_chunks(features)]).split(sizes))
    held_out = (folds >= 0).nonzero()[:, 0]
    checked = targets.take(held_out)
    with progress("Choosing the pooling", unit="fit") as bar:
        tried = _held_out_logits(bags, variance, targets, folds, bar.update)
    temperatures = {key: fit_temperature(each[held_out], checked) for key, each in tried.items()}
    ranking = sorted(tried, key=lambda key: temperatures[key].loss)
    calibrated = [tried[key][held_out] * temperatures[key].factor for key in ranking]
    strength, pooling = ranking[0]
    [(head, sharp)] = _fits(bags, variance, targets, strength, [pooling])
    weight = head.weight @ axes
    fitted = BagHead(Head(weight, head.bias - weight @ mean), sharp)
    return BagSelection(
        fitted.scaled(temperatures[ranking[0]].factor),
        held_out,
        cross_fitted(calibrated, checked, folds[held_out]),
        {key[1].kind: temperatures[key].loss for key in reversed(ranking)},
    )
