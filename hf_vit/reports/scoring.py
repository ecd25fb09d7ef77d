"""A model's predictions beside the right answers."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
from torch import Tensor

from hf_vit.console import progress
from hf_vit.data.catalog import classes_of
from hf_vit.data.examples import Example
from hf_vit.data.images import UnreadableImage
from hf_vit.data.names import counted
from hf_vit.data.slides.bags import is_among, tiles_of
from hf_vit.data.splits import unit_numbers
from hf_vit.errors import HfVitError
from hf_vit.heads.task import Task, truth_table
from hf_vit.heads.verdicts import VERDICTS
from hf_vit.inference.bags import answer_bag
from hf_vit.inference.classifier import Answer, Classifier
from hf_vit.reports.groups import group_results, pooled_metrics
from hf_vit.reports.intervals import share_interval
from hf_vit.reports.metrics import headline_figures, score


@dataclass
class Scored:
    examples: list[Example]
    probabilities: np.ndarray
    truth: np.ndarray  # booleans [images, classes]
    evaluated_on: str
    left_out: dict[str, int] = field(default_factory=dict)
    folds: list[int] | None = None
    verdicts: list[str] | None = None
    # Booleans: which images have a near-copy, or another of their group, among the training images.
    has_copy_in_training: np.ndarray | None = None
    has_group_in_training: np.ndarray | None = None

    @cached_property
    def units(self) -> np.ndarray:
        return np.array(unit_numbers(self.examples))

    def take(self, chosen: list[bool]) -> "Scored":
        examples = list(compress(self.examples, chosen))
        folds = self.folds and list(compress(self.folds, chosen))
        return Scored(
            examples, self.probabilities[chosen], self.truth[chosen], self.evaluated_on, folds=folds
        )

    def metrics(self, labels: list[str], task: Task, specificity: float) -> dict[str, Any]:
        metrics = score(self.probabilities, self.truth, labels, task, self.units, specificity)
        right = task.is_right(self.probabilities, self.truth)
        metrics["warnings"] += [
            f"{counted(count, 'image')} {'was' if count == 1 else 'were'} left out, "
            f"{LEFT_OUT[why]}."
            for why, count in self.left_out.items()
            if count
        ]
        if self.verdicts:
            given = np.array(self.verdicts)
            metrics["verdicts"] = {name: self._part(right, given == name) for name in VERDICTS}
        if groups := group_results(self.examples, self.probabilities, self.truth, task):
            metrics["by_group"] = pooled_metrics(groups, labels, task, specificity)
        if overlap := self._overlap(right):
            metrics["across_splits"] = overlap
            metrics["warnings"].append(describe_overlap(overlap))
        return {"evaluated_on": self.evaluated_on, **metrics, "left_out": self.left_out}

    def by_fold(self, task: Task) -> list[dict[str, Any]]:
        folds, figures = np.array(self.folds), []
        for fold in np.unique(folds).tolist():
            own = headline_figures(
                self.probabilities[folds == fold], self.truth[folds == fold], task
            )
            figures.append({"fold": fold, **own})
        return figures

    def _part(self, right: np.ndarray, chosen: np.ndarray) -> dict[str, Any]:
        if not chosen.any():
            return {"images": 0, "accuracy": None, "accuracy_interval": None}
        return {
            "images": int(chosen.sum()),
            "accuracy": float(right[chosen].mean()),
            "accuracy_interval": share_interval(right[chosen], self.units[chosen]),
        }

    def _overlap(self, right: np.ndarray) -> dict[str, Any] | None:
        nothing = np.zeros(len(right), bool)
        copies, groups = (
            nothing if each is None else each
            for each in (self.has_copy_in_training, self.has_group_in_training)
        )
        if not (copies | groups).any():
            return None
        return {
            "images": int((copies | groups).sum()),
            "near_copies": int(copies.sum()),
            "in_shared_groups": int(groups.sum()),
            "without_them": self._part(right, ~(copies | groups)),
        }


def share_a_group(examples: list[Example], training: list[Example]) -> np.ndarray:
    groups = {example.group for example in training} - {None}
    return np.array([example.group in groups for example in examples], bool)


def describe_overlap(overlap: dict[str, Any]) -> str:
    causes = {"near_copies": "a near-copy", "in_shared_groups": "another image of their group"}
    what = " or ".join(cause for key, cause in causes.items() if overlap[key])
    rest = overlap["without_them"]
    without = "No image is free of that."
    if rest["images"]:
        low, high = rest["accuracy_interval"]
        without = (
            f"Without them, the accuracy is {rest['accuracy']:.1%} "
            f"(95% interval {low:.1%} to {high:.1%}) on {rest['images']:,} images."
        )
    return f"{overlap['images']:,} scored images have {what} among the training images. {without}"


NO_RECORD = (
    "There is no whole record of the images that this model was trained on, so any of them in "
    "this data are scored as new. The record is in the .run folder that training made."
)
LEFT_OUT = {
    "trained_on": "because the model was trained on them",
    "unknown_class": "because the model does not have their class",
    "unreadable": "because they could not be read",
}


def match_classes(names: list[str], classifier: Classifier) -> dict[str, int]:
    """The model's id for each name that it knows. Numbers are ids only if no name matches."""
    ids = {name: found for name in names if (found := classifier.named(name)) is not None}
    if not ids and all(name.isdecimal() for name in names):
        ids = {name: int(name) for name in names if int(name) < len(classifier.labels)}
        ids = ids if len(ids) == len(names) else {}  # counted from 1, perhaps
    if not ids:
        raise HfVitError(
            f"The data's classes ({', '.join(names[:5])}) match none of the model's "
            f"({', '.join(classifier.labels[:5])}). Rename them as the model's are."
        )
    return ids


def truth_of(examples: list[Example], ids: dict[str, int], classes: int) -> np.ndarray:
    return truth_table([[ids[label] for label in each.labels or ()] for each in examples], classes)


def _outcomes(
    classifier: Classifier, examples: list[Example], features: list[Tensor] | None
) -> Iterator[Answer | UnreadableImage]:
    if not classifier.pooling:
        sources = (each.source for each in examples)
        yield from (outcome for _, outcome in classifier.each(sources, features))
        return
    for bag in examples:
        try:
            yield answer_bag(classifier, (tile.source for tile in tiles_of(bag))).answer
        except UnreadableImage as error:
            yield error


def score_examples(
    classifier: Classifier,
    examples: list[Example],
    evaluated_on: str,
    trained: Collection[bytes],
    features: list[Tensor] | None = None,
) -> Scored:
    """Leaves out what the model was trained on, and classes that it does not have.

    `features` is as in `Classifier.each`.
    """
    if classifier.task.is_exclusive and any(len(each.labels or ()) != 1 for each in examples):
        raise HfVitError("The data has several labels an image, but the model gives only one.")
    ids = match_classes(classes_of(examples), classifier)
    fresh = [example for example in examples if not is_among(example, trained)]
    known = [each for each in fresh if all(label in ids for label in each.labels or ())]
    outcomes = _outcomes(classifier, known, features)
    probabilities = np.zeros((len(known), len(classifier.labels)), np.float32)
    readable, verdicts = np.zeros(len(known), bool), []
    for row, answer in enumerate(progress("Evaluating", outcomes, len(known))):
        if isinstance(answer, Answer):
            probabilities[row], readable[row] = answer.probabilities, True
            verdicts += [answer.verdict] if answer.verdict else []
    left_out = {
        "trained_on": len(examples) - len(fresh),
        "unknown_class": len(fresh) - len(known),
        "unreadable": int((~readable).sum()),
    }
    used = [example for example, ok in zip(known, readable, strict=True) if ok]
    truth = truth_of(used, ids, len(classifier.labels))
    return Scored(used, probabilities[readable], truth, evaluated_on, left_out, verdicts=verdicts)
