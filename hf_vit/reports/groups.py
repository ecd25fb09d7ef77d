"""One result for each group, such as a patient, pooled over its images."""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from hf_vit.data.examples import Example
from hf_vit.heads.task import Task
from hf_vit.reports.metrics import score

POOLED_FIGURES = ("accuracy", "accuracy_interval", "f1", "auc", "per_class")


class GroupResult(NamedTuple):
    name: str
    images: int
    share_right: float  # of its images
    probabilities: np.ndarray  # their mean
    truth: np.ndarray | None  # None where its images have different labels


def group_results(
    examples: list[Example], probabilities: np.ndarray, truth: np.ndarray, task: Task
) -> list[GroupResult]:
    """None, unless some group has several images."""
    members = defaultdict(list)
    for row, example in enumerate(examples):
        if example.group:
            members[example.group].append(row)
    if all(len(rows) == 1 for rows in members.values()):
        return []
    right = task.is_right(probabilities, truth)
    return [
        GroupResult(
            name,
            len(rows),
            float(right[rows].mean()),
            probabilities[rows].mean(0),
            truth[rows[0]] if (truth[rows] == truth[rows[0]]).all() else None,
        )
        for name, rows in members.items()
    ]


def pooled_metrics(
    groups: list[GroupResult], labels: list[str], task: Task, specificity: float
) -> dict[str, Any] | None:
    """With each group as one case. They name no group, as they are published."""
    cases = [(group.probabilities, group.truth) for group in groups if group.truth is not None]
    if not cases:
        return None
    probabilities, truth = map(np.stack, zip(*cases, strict=True))
    metrics = score(probabilities, truth, labels, task, specificity=specificity)
    for row in metrics["per_class"]:
        row.pop("roc", None)
    counts = {"groups": len(cases), "groups_with_mixed_labels": len(groups) - len(cases)}
    return counts | {name: metrics[name] for name in POOLED_FIGURES}
