"""The numbers in metrics.json. They are published with the model, so they name no file."""

from collections import Counter
from typing import Any

import numpy as np
from scipy import sparse, stats
from sklearn.metrics import confusion_matrix, precision_recall_fscore_support

from hf_vit.heads.task import Task
from hf_vit.reports.intervals import share_interval
from hf_vit.reports.thresholds import operating_points

CALIBRATION_BINS, SHARES_ANSWERED = 15, 20
SPECIFICITY = 0.9
FULL_MATRIX_CLASSES = 100
CONFUSIONS_KEPT = 100
CLASSES_RANKED_AT_A_TIME = 256


def score(
    probabilities: np.ndarray,
    truth: np.ndarray,
    labels: list[str],
    task: Task,
    units: np.ndarray | None = None,
    specificity: float = SPECIFICITY,
) -> dict[str, Any]:
    """`truth` is booleans [images, classes]. Images with the same `units` are not independent."""
    units = np.arange(len(truth)) if units is None else units
    predicted, right = task.decide(probabilities), task.is_right(probabilities, truth)
    per_class = _per_class(probabilities, predicted, truth, labels)

    if len(labels) <= FULL_MATRIX_CLASSES:
        for index, row in enumerate(per_class):
            if row["auc"] is not None:
                row |= operating_points(
                    probabilities[:, index], truth[:, index], units, specificity
                )

    def mean(key: str) -> float | None:
        values = [row[key] for row in per_class if row["images"] and row[key] is not None]
        return float(np.mean(values)) if values else None

    metrics = {
        "images": len(truth),
        "accuracy": float(right.mean()),
        "accuracy_interval": share_interval(right, units),
        "independent_units": len(np.unique(units)),
        **{key: mean(key) for key in ("precision", "recall", "f1", "auc")},
        **_calibration(*task.claims(probabilities, truth)),
        "specificity": specificity,
        "accuracy_by_share_answered": _by_share_answered(task.confidence(probabilities), right),
        "multi_label": not task.is_exclusive,
        "per_class": per_class,
        "warnings": [],
    }
    if task.is_exclusive:
        metrics |= _confusion(truth.argmax(1), predicted.argmax(1), labels)
    if (predicted == predicted[0]).all() and not (truth == truth[0]).all():
        answer = ", ".join(labels[n] for n in np.flatnonzero(predicted[0])) or "no class"
        metrics["warnings"].append(f"The model predicts one class for every image: {answer}.")
    return metrics


def headline_figures(probabilities: np.ndarray, truth: np.ndarray, task: Task) -> dict[str, Any]:
    """For one fold."""
    aucs = _aucs(probabilities, truth) if truth.shape[1] <= FULL_MATRIX_CLASSES else np.zeros(0)
    return {
        "images": len(truth),
        "accuracy": float(task.is_right(probabilities, truth).mean()),
        "auc": None if np.isnan(aucs).all() else float(np.nanmean(aucs)),
        "ece": _calibration(*task.claims(probabilities, truth))["ece"],
    }


def _per_class(
    probabilities: np.ndarray, predicted: np.ndarray, truth: np.ndarray, labels: list[str]
) -> list[dict[str, Any]]:
    # A column of zeros keeps scikit-learn from taking a lone class for a list of labels.
    tables = (sparse.csr_array(np.pad(each, ((0, 0), (0, 1)))) for each in (truth, predicted))
    precision, recall, f1, images = precision_recall_fscore_support(*tables, zero_division=0)
    aucs = _aucs(probabilities, truth)
    return [
        {
            "label": label,
            "images": int(images[n]),
            "precision": float(precision[n]),
            "recall": float(recall[n]),
            "f1": float(f1[n]),
            "auc": None if np.isnan(aucs[n]) else float(aucs[n]),
        }
        for n, label in enumerate(labels)
    ]


def _aucs(probabilities: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Each class against the rest, from the Mann-Whitney U. NaN where either side has no image.

    scikit-learn's takes milliseconds for each class, and a model may have thousands.
    """
    inside, rank_sums = truth.sum(0), np.zeros(truth.shape[1])
    for start in range(0, len(inside), CLASSES_RANKED_AT_A_TIME):
        columns = slice(start, start + CLASSES_RANKED_AT_A_TIME)
        ranks = stats.rankdata(probabilities[:, columns].T, axis=1)
        rank_sums[columns] = (ranks * truth[:, columns].T).sum(1, dtype=float)
    pairs = inside * (len(truth) - inside)
    return (rank_sums - inside * (inside + 1) / 2) / np.where(pairs > 0, pairs, np.nan)


def _by_share_answered(confidence: np.ndarray, right: np.ndarray) -> list[tuple[float, float]]:
    """The accuracy when only the most confident answers are given."""
    hits = right[np.argsort(-confidence, kind="stable")].cumsum()
    counts = np.unique(np.linspace(0, len(right), SHARES_ANSWERED + 1).round().astype(int))[1:]
    return [(count / len(right), float(hits[count - 1] / count)) for count in counts.tolist()]


def _calibration(confidence: np.ndarray, right: np.ndarray) -> dict[str, Any]:
    bins = np.minimum((confidence * CALIBRATION_BINS).astype(int), CALIBRATION_BINS - 1)
    counts, claimed, earned = (np.bincount(bins, w) for w in (None, confidence, right))
    return {
        "ece": float(np.abs(claimed - earned).sum() / len(right)),
        "calibration": [
            {"count": int(count), "confidence": claim / count, "accuracy": earn / count}
            for count, claim, earn in zip(counts, claimed, earned, strict=True)
            if count
        ],
    }


def commonest_confusions(truth: np.ndarray, predicted: np.ndarray) -> list[tuple[Any, int]]:
    """Pairs of a true and a predicted class id, with their counts."""
    wrong = np.stack([truth, predicted], 1)[truth != predicted]
    return Counter(sorted(map(tuple, wrong.tolist()))).most_common(CONFUSIONS_KEPT)


def _confusion(truth: np.ndarray, predicted: np.ndarray, labels: list[str]) -> dict[str, Any]:
    confusion: dict[str, Any] = {
        "confusions": [
            {"true": labels[true], "predicted": labels[said], "count": count}
            for (true, said), count in commonest_confusions(truth, predicted)
        ]
    }
    if len(labels) <= FULL_MATRIX_CLASSES:
        matrix = confusion_matrix(truth, predicted, labels=range(len(labels)))
        confusion["confusion_matrix"] = matrix.tolist()
    return confusion


def headline(metrics: dict[str, Any]) -> str:
    low, high = metrics["accuracy_interval"]
    return (
        f"Accuracy {metrics['accuracy']:.1%} (95% interval {low:.1%} to {high:.1%}) "
        f"on {metrics['images']:,} {metrics.get('unit', 'images')} ({metrics['evaluated_on']})"
    )
