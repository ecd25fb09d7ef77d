"""A model's predictions beside the right answers."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hf_vit.console import progress
from hf_vit.data.catalog import classes_of
from hf_vit.data.examples import Example
from hf_vit.errors import HfVitError
from hf_vit.heads.task import Task, truth_table
from hf_vit.inference.classifier import Classifier
from hf_vit.reports.metrics import score


@dataclass
class Scored:
    examples: list[Example]
    probabilities: np.ndarray
    truth: np.ndarray  # booleans [images, classes]
    evaluated_on: str
    left_out: dict[str, int] = field(default_factory=dict)

    def metrics(self, labels: list[str], task: Task) -> dict[str, Any]:
        metrics = score(self.probabilities, self.truth, labels, task)
        metrics["warnings"] += [
            f"{count:,} images were left out, {LEFT_OUT[why]}."
            for why, count in self.left_out.items()
            if count
        ]
        return {"evaluated_on": self.evaluated_on, **metrics, "left_out": self.left_out}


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


def score_examples(
    classifier: Classifier, examples: list[Example], evaluated_on: str, trained: Collection[bytes]
) -> Scored:
    """Leaves out what the model was trained on, and classes that it does not have."""
    if classifier.task.is_exclusive and any(len(each.labels or ()) != 1 for each in examples):
        raise HfVitError("The data has several labels an image, but the model gives only one.")
    ids = match_classes(classes_of(examples), classifier)
    fresh = [example for example in examples if example.digest not in trained]
    known = [each for each in fresh if all(label in ids for label in each.labels or ())]
    results = classifier.stream(example.source for example in known)
    probabilities = np.zeros((len(known), len(classifier.labels)), np.float32)
    readable = np.zeros(len(known), bool)
    for row, result in enumerate(progress("Evaluating", results, len(known))):
        if result.probabilities is not None:
            probabilities[row], readable[row] = result.probabilities, True
    left_out = {
        "trained_on": len(examples) - len(fresh),
        "unknown_class": len(fresh) - len(known),
        "unreadable": int((~readable).sum()),
    }
    used = [example for example, ok in zip(known, readable, strict=True) if ok]
    truth = truth_of(used, ids, len(classifier.labels))
    return Scored(used, probabilities[readable], truth, evaluated_on, left_out)
