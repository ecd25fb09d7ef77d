"""What a run can say of its model from images that the model had not seen."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from hf_vit.data.catalog import Catalog
from hf_vit.data.examples import Example
from hf_vit.data.splits import assign_folds
from hf_vit.features.store import Features
from hf_vit.heads.linear_probe import Head
from hf_vit.heads.statistics import Distances, Statistics
from hf_vit.heads.verdicts import Verdicts, distance_limit, probability_floor
from hf_vit.reports import audit
from hf_vit.reports.scoring import NO_RECORD, Scored, share_a_group
from hf_vit.train.copies import Likeness, mark
from hf_vit.train.stages import Run
from hf_vit.train.trained import HeldOut
from hf_vit.train.training_set import TrainingSet
from hf_vit.weights.record import Record

# The training images' own distances come from statistics of the other parts.
DISTANCE_PARTS = 3


@dataclass
class OwnSplit:
    """The user's test split, or else their validation split."""

    name: str
    examples: list[Example]  # those that can be scored
    left_out: dict[str, int]

    @classmethod
    def of(cls, catalog: Catalog, data: TrainingSet, record: Record) -> "OwnSplit":
        for split in ("test",) if catalog.made_validation else ("test", "validation"):
            examples = catalog.split(split)
            fresh = [example for example in examples if example.digest not in record.digests]
            if known := list(filter(data.knows, fresh)):
                left_out = {
                    "trained_on": len(examples) - len(fresh),
                    "unknown_class": len(fresh) - len(known),
                }
                return cls(split, known, left_out)
        return cls("", [], {})


@dataclass
class Assessment:
    scored: Scored | None  # what the printed figure rests on
    by_split: dict[str, Scored]  # held-out predictions for as many images as have one
    metrics: dict[str, Any]
    verdicts: Verdicts | None
    suspects: list[audit.Suspect]
    near_copies: list[tuple[Example, Example]]  # those that cross the user's splits first


def assess(run: Run, own: OwnSplit, features: Features) -> Assessment:
    """`features` are the final encoder's, for the images that it learnt from and then for `own`."""
    data, result, learnt = run.data, run.result, run.result.learnt_from
    assert run.likeness is not None
    read_out = features.read_out(result.model.config.read_out)
    scored = _scored(result.held_out, data)
    verdicts, distances = _fit_verdicts(run, read_out.subset(slice(len(learnt))), scored)
    by_split = _held_out_by_split(run, scored)
    votes = {name: run.likeness.votes(part.examples, data.ids) for name, part in by_split.items()}
    pairs = run.likeness.example_pairs()
    outliers = audit.outliers(learnt, distances)
    if own.examples:
        likeness = Likeness.among(learnt + own.examples, features, len(learnt))
        scored, distances = _score_own_split(run, own, read_out, likeness, verdicts)
        by_split[own.name], votes[own.name] = scored, likeness.votes(own.examples, data.ids)
        pairs = [pair for pair in likeness.example_pairs() if pair[1].split == own.name] + pairs
        outliers += audit.outliers(own.examples, distances)
    wrong = (
        audit.wrong_labels(part, votes[name], data.labels, data.task)
        for name, part in by_split.items()
    )
    suspects = audit.ranked(audit.conflicting_copies(pairs), *wrong, outliers)
    metrics = _metrics(run, scored, by_split.get("train"))
    metrics["audit"] = {
        "checked": sum(len(part.examples) for part in by_split.values()),
        "suspects": len(suspects),
    }
    return Assessment(scored, by_split, metrics, verdicts, suspects, pairs)


def _scored(held_out: HeldOut, data: TrainingSet) -> Scored | None:
    if not held_out.examples:
        return None
    probabilities = data.task.probabilities(held_out.logits).numpy()
    truth = data.targets(held_out.examples).truth().numpy()
    return Scored(held_out.examples, probabilities, truth, held_out.name, folds=held_out.folds)


def _held_out_by_split(run: Run, final: Scored | None) -> dict[str, Scored]:
    """The first head's cross-validation reaches the training images, which tuning cannot."""
    data, parts = run.data, {}
    if run.probed:
        parts["train"] = _scored(run.probed.trained.held_out, data) if run.tuned else final
        if len(data.pool) == len(data.train):  # The validation split is the user's.
            validation = HeldOut(data.validation, run.probed.validation_logits, "validation")
            parts["validation"] = _scored(validation, data)
    if run.tuned:
        parts["validation"] = final
        if train := parts.get("train"):
            parts["train"] = train.take([example.split == "train" for example in train.examples])
    return {name: part for name, part in parts.items() if part and part.examples}


def _fit_verdicts(
    run: Run, features: Features, scored: Scored | None
) -> tuple[Verdicts | None, np.ndarray]:
    """Also each training image's held-out distance, or NaN."""
    data, learnt, earlier = run.data, run.result.learnt_from, run.earlier.verdicts
    statistics = Statistics.measure(features, data.targets(learnt))
    distances = np.full(len(learnt), np.nan, np.float32)
    if run.earlier.head is not None and not run.tuned:  # These images are only a part of its world.
        if earlier and statistics:
            earlier = replace(earlier, statistics=statistics.after(earlier.statistics))
        return earlier, distances
    if statistics is None or scored is None:
        return None, distances
    parts = np.array(assign_folds(learnt, DISTANCE_PARTS, run.job.options.seed))
    # An encoder draws what it was tuned on closer together than new images will lie.
    is_fresh = np.array([example.split == "validation" for example in learnt]) & bool(run.tuned)
    parts[is_fresh] = DISTANCE_PARTS
    for part in np.unique(parts[parts >= 0]):
        rest = np.flatnonzero(parts != part)
        own = Statistics.measure(features.subset(rest), data.targets([learnt[n] for n in rest]), 2)
        if own:
            distances[parts == part] = Distances(own)(features.subset(parts == part)).numpy()
    known = distances[is_fresh] if is_fresh.any() else distances
    if not np.isfinite(known).any():
        return None, distances
    floor = probability_floor(scored.probabilities, scored.truth, data.task)
    verdicts = Verdicts(statistics, distance_limit(known[np.isfinite(known)]), floor)
    distance_of = dict(zip(map(id, learnt), distances.tolist(), strict=True))
    own_distances = np.array([distance_of.get(id(each), np.nan) for each in scored.examples])
    scored.verdicts = verdicts.give(own_distances, scored.probabilities, data.task)
    return verdicts, distances


def _score_own_split(
    run: Run, own: OwnSplit, features: Features, likeness: Likeness, verdicts: Verdicts | None
) -> tuple[Scored, np.ndarray]:
    """Also each image's distance to the training images, or NaN."""
    data, result, first = run.data, run.result, len(run.result.learnt_from)
    features = features.subset(slice(first, None))
    logits = Head(result.model.head.weight.detach(), result.model.head.bias.detach())(features)
    if run.tuned and own.name == "validation":  # It chose the head, so take the cross-fitted ones.
        row_of = {id(example): row for row, example in enumerate(result.held_out.examples)}
        logits = result.held_out.logits[torch.tensor([row_of[id(each)] for each in own.examples])]
    if own.name == "test":
        mark(own.examples, likeness.sets(range(first, first + len(own.examples))))
    scored = _scored(HeldOut(own.examples, logits, f"{own.name} split"), data)
    assert scored is not None
    scored.left_out = own.left_out
    scored.has_copy_in_training = np.isin(
        first + np.arange(len(own.examples)), likeness.pairs[:, 0]
    )
    scored.has_group_in_training = share_a_group(own.examples, result.learnt_from)
    distances = np.full(len(own.examples), np.nan, np.float32)
    if verdicts:
        distances = verdicts.distances(features).numpy()
        scored.verdicts = verdicts.give(distances, scored.probabilities, data.task)
    return scored, distances


def _metrics(run: Run, scored: Scored | None, cross_validated: Scored | None) -> dict[str, Any]:
    options, data, result, runtime = run.job.options, run.data, run.result, run.job.runtime
    metrics: dict[str, Any] = {"warnings": []}
    if scored:
        metrics = scored.metrics(data.labels, data.task, options.specificity)
    metrics["warnings"] += run.warnings
    if not run.earlier.record.is_complete:
        metrics["warnings"].append(NO_RECORD)
    if not result.held_out.examples:
        metrics["warnings"].append(
            "No image could be held out, as the earlier model had learnt from them."
            if run.earlier.seen
            else "No image could be held out, so the probabilities are not calibrated. "
            "Each class needs at least two images, or two groups."
        )
    if cross_validated:
        metrics["folds"] = cross_validated.by_fold(data.task)
    if run.likeness:
        metrics["near_copies"] = run.likeness.facts()
    metrics["curves"] = result.curves
    metrics["training"] = {
        "effort": options.effort,
        **result.facts,
        "training_images": len(result.learnt_from),
        "image_size": run.start.preprocessing.size[0],
        "device": runtime.device.type,
        "precision": str(runtime.dtype).removeprefix("torch."),
        "seed": options.seed,
    }
    return metrics
