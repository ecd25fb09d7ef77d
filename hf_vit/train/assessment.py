"""What a run can say of its model from images that the model had not seen."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any

import numpy as np
import torch

from hf_vit.data.catalog import Catalog
from hf_vit.data.examples import Example
from hf_vit.data.names import some
from hf_vit.data.slides.bags import is_among
from hf_vit.data.splits import assign_folds
from hf_vit.features.store import Features
from hf_vit.heads.linear_probe import Head
from hf_vit.heads.statistics import Distances, Statistics
from hf_vit.heads.verdicts import Verdicts, distance_limit, probability_floor
from hf_vit.reports import audit
from hf_vit.reports.scoring import LEFT_OUT, NO_RECORD, Scored, share_a_group
from hf_vit.train.copies import Likeness, mark
from hf_vit.train.stages import Run
from hf_vit.train.trained import HeldOut
from hf_vit.train.training_set import TrainingSet
from hf_vit.weights.record import Record

# The training images' own distances come from statistics of the other parts.
DISTANCE_PARTS = 3

# From images to what the head reads of them.
ReadFeatures = Callable[[list[Example]], Features]


@dataclass
class UserSplit:
    """The user's test split, or else their validation split."""

    name: str = ""
    examples: list[Example] = field(default_factory=list)  # those that can be scored
    left_out: dict[str, int] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, catalog: Catalog, data: TrainingSet, record: Record) -> "UserSplit":
        warnings: list[str] = []
        for split in ("test",) if catalog.made_validation else ("test", "validation"):
            examples = catalog.split(split)
            fresh = [example for example in examples if not is_among(example, record.digests)]
            known = list(filter(data.knows, fresh))
            left_out = {
                "trained_on": len(examples) - len(fresh),
                "unknown_class": len(fresh) - len(known),
            }
            if known:
                return cls(split, known, left_out, warnings)
            if examples:
                why = LEFT_OUT[max(left_out, key=left_out.__getitem__)]
                warnings.append(f"No image of the {split} split could be scored, {why}.")
        return cls(warnings=warnings)


@dataclass
class Assessment:
    scored: Scored | None  # what the printed figure rests on
    by_split: dict[str, Scored]  # held-out predictions for as many images as have one
    metrics: dict[str, Any]
    verdicts: Verdicts | None
    suspects: list[audit.Suspect]
    near_copies: list[tuple[Example, Example]]  # those that cross the user's splits first


def assess(run: Run, user_split: UserSplit, features: Features) -> Assessment:
    """`features` are the final encoder's, for `images_assessed`."""
    data, result, learnt = run.data, run.result, run.result.learnt_from
    assert run.likeness is not None
    row_of = {id(example): row for row, example in enumerate(images_assessed(run, user_split))}

    def rows(examples: list[Example]) -> np.ndarray:
        return np.array([row_of[id(example)] for example in examples], np.int64)

    def read_out(examples: list[Example]) -> Features:
        return features.read_out(result.model.config.read_out).subset(rows(examples))

    scored = scored_from(result.held_out, data)
    distances = _held_out_distances(run, read_out, result.tuned_on or learnt)
    outliers = audit.outliers(result.tuned_on or learnt, distances)
    if run.tuned:  # An encoder draws what it was tuned on closer together than new images lie.
        distances = _distances(read_out, data, data.train, data.validation)
        outliers += audit.outliers(data.validation, distances)
    verdicts = _fit_verdicts(run, read_out(learnt), scored, distances)
    if verdicts and scored and np.isfinite(distances).any():
        distance_of = dict(
            zip(map(id, data.validation if run.tuned else learnt), distances, strict=True)
        )
        scored_distances = np.array([distance_of[id(each)] for each in scored.examples])
        scored.verdicts = verdicts.give(scored_distances, scored.probabilities, data.task)
    by_split = _held_out_by_split(run, scored)
    votes = {name: run.likeness.votes(part.examples, data.ids) for name, part in by_split.items()}
    pairs = run.likeness.example_pairs()
    if user_split.examples:
        name, examples = user_split.name, user_split.examples
        both = learnt + examples
        likeness = Likeness.among(both, features.subset(rows(both)), len(learnt))
        scored, distances = _score_user_split(
            run, user_split, read_out(examples), likeness, verdicts
        )
        by_split[name], votes[name] = scored, likeness.votes(examples, data.ids)
        pairs = [pair for pair in likeness.example_pairs() if pair[1].split == name] + pairs
        outliers += audit.outliers(examples, distances)
    wrong = (
        audit.wrong_labels(part, votes[name], data.labels, data.task)
        for name, part in by_split.items()
    )
    suspects = audit.ranked(audit.conflicting_copies(pairs), *wrong, outliers)
    metrics = run_metrics(run, user_split, scored, by_split.get("train"))
    metrics["audit"] = {
        "checked": sum(len(part.examples) for part in by_split.values()),
        "suspects": len(suspects),
    }
    return Assessment(scored, by_split, metrics, verdicts, suspects, pairs)


def images_assessed(run: Run, user_split: UserSplit) -> list[Example]:
    return run.data.train + run.data.validation + user_split.examples


def scored_from(held_out: HeldOut, data: TrainingSet) -> Scored | None:
    if not held_out.examples:
        return None
    probabilities = data.task.probabilities(held_out.logits).numpy()
    truth = data.targets(held_out.examples).truth().numpy()
    return Scored(held_out.examples, probabilities, truth, held_out.name, folds=held_out.folds)


def _held_out_by_split(run: Run, final: Scored | None) -> dict[str, Scored]:
    """The first head's cross-validation reaches the training images, which tuning cannot."""
    data, parts = run.data, {}
    if run.probed:
        parts["train"] = scored_from(run.probed.trained.held_out, data) if run.tuned else final
        if len(data.pool) == len(data.train):  # The validation split is the user's.
            validation = HeldOut(data.validation, run.probed.validation_logits, "validation")
            parts["validation"] = scored_from(validation, data)
    if run.tuned:
        parts["validation"] = final
        if train := parts.get("train"):
            parts["train"] = train.take([example.split == "train" for example in train.examples])
    return {name: part for name, part in parts.items() if part and part.examples}


def _distances(
    read_out: ReadFeatures, data: TrainingSet, known: list[Example], new: list[Example]
) -> np.ndarray:
    """Of the `new` images to the `known` ones, or NaN where those are too few."""
    # These statistics are never published, so a class of two images may have its mean.
    statistics = Statistics.measure(read_out(known), data.targets(known), fewest=2)
    if statistics is None or not new:
        return np.full(len(new), np.nan, np.float32)
    return Distances(statistics)(read_out(new)).numpy()


def _held_out_distances(run: Run, read_out: ReadFeatures, examples: list[Example]) -> np.ndarray:
    """Each image's distance to those of the other parts, or NaN."""
    distances = np.full(len(examples), np.nan, np.float32)
    if _is_partial(run):
        return distances
    parts = np.array(assign_folds(examples, DISTANCE_PARTS, run.job.options.seed))
    for part in np.unique(parts[parts >= 0]):
        known, new = (list(compress(examples, chosen)) for chosen in (parts != part, parts == part))
        distances[parts == part] = _distances(read_out, run.data, known, new)
    return distances


def _is_partial(run: Run) -> bool:
    """Whether the model also knows earlier images, which this run does not have."""
    return run.earlier.head is not None and not run.tuned


def _fit_verdicts(
    run: Run, learnt: Features, scored: Scored | None, held_out_distances: np.ndarray
) -> Verdicts | None:
    data, earlier = run.data, run.earlier.verdicts
    statistics = Statistics.measure(learnt, data.targets(run.result.learnt_from))
    if _is_partial(run):
        if earlier and statistics:
            return replace(earlier, statistics=statistics.after(earlier.statistics))
        return earlier
    distances = held_out_distances[np.isfinite(held_out_distances)]
    if statistics is None or scored is None or not len(distances):
        return None
    floor = probability_floor(scored.probabilities, scored.truth, data.task)
    return Verdicts(statistics, distance_limit(distances), floor)


def _score_user_split(
    run: Run, split: UserSplit, features: Features, likeness: Likeness, verdicts: Verdicts | None
) -> tuple[Scored, np.ndarray]:
    """Also each image's distance to the training images, or NaN."""
    data, result, first = run.data, run.result, len(run.result.learnt_from)
    logits = Head(result.model.head.weight.detach(), result.model.head.bias.detach())(features)
    if (
        run.tuned and split.name == "validation"
    ):  # It chose the head, so take the cross-fitted ones.
        row_of = {id(example): row for row, example in enumerate(result.held_out.examples)}
        logits = result.held_out.logits[torch.tensor([row_of[id(each)] for each in split.examples])]
    if split.name == "test":
        mark(split.examples, likeness.sets(range(first, first + len(split.examples))))
    scored = scored_from(HeldOut(split.examples, logits, f"{split.name} split"), data)
    assert scored is not None
    scored.left_out = split.left_out
    scored.has_copy_in_training = np.isin(
        first + np.arange(len(split.examples)), likeness.pairs[:, 0]
    )
    scored.has_group_in_training = share_a_group(split.examples, result.learnt_from)
    distances = np.full(len(split.examples), np.nan, np.float32)
    if verdicts:
        distances = verdicts.distances(features).numpy()
        scored.verdicts = verdicts.give(distances, scored.probabilities, data.task)
    return scored, distances


def _warnings(run: Run, user_split: UserSplit) -> list[str]:
    """What makes the figures less trustworthy than they look."""
    warnings = run.warnings + user_split.warnings
    if not run.earlier.record.is_complete:
        warnings.append(NO_RECORD)
    if not run.result.held_out.examples:
        warnings.append(
            "No image could be held out, as the earlier model had learnt from them."
            if run.earlier.seen
            else "No image could be held out, so the probabilities are not calibrated. "
            "Each class needs at least two images, or two groups."
        )
    if run.likeness is None:
        return warnings
    if chained := run.likeness.not_kept_together():
        warnings.append(
            f"The near-copies of {chained:,} images chain too much of the data together to be "
            "kept on one side, so held-out figures may be too high. Name groups with --group."
        )
    is_validation_the_users = len(run.data.pool) == len(run.data.train)
    if run.tuned and is_validation_the_users and user_split.name == "test":
        pairs = (pair for pair in run.likeness.example_pairs() if pair[0].split != pair[1].split)
        if leaked := {id(each) for pair in pairs for each in pair if each.split == "validation"}:
            warnings.append(
                f"{len(leaked):,} validation images have a near-copy among the training images, "
                "so the probabilities that they calibrated may be too confident."
            )
    return warnings


def run_metrics(
    run: Run, user_split: UserSplit, scored: Scored | None, cross_validated: Scored | None
) -> dict[str, Any]:
    options, data, result, runtime = run.job.options, run.data, run.result, run.job.runtime
    metrics: dict[str, Any] = {"warnings": []}
    if scored:
        metrics = scored.metrics(data.labels, data.task, options.specificity)
    if cross_validated:
        metrics["folds"] = cross_validated.by_fold(data.task)
    if run.likeness:
        metrics["near_copies"] = run.likeness.facts()
    metrics["warnings"] += _warnings(run, user_split)
    unscored = [row["label"] for row in metrics.get("per_class", ()) if not row["images"]]
    if scored and scored.folds and unscored:
        metrics["warnings"].append(
            f"These classes have too few cases to be scored: {some(unscored)}"
        )
    metrics["curves"] = result.curves
    metrics["training"] = {
        "effort": options.effort,
        **result.facts,
        "training_images": len(result.learnt_from),
        "image_size": run.base.preprocessing.size[0],
        "device": runtime.device.type,
        "precision": str(runtime.dtype).removeprefix("torch."),
        "seed": options.seed,
    }
    return metrics
