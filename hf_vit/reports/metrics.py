"""The numbers in metrics.json. They are published with the model, so they name no file."""

import math
from collections import Counter
from typing import Any

import numpy as np

from hf_vit.inference.classifier import decisions

CALIBRATION_BINS = 15
FULL_MATRIX_CLASSES = 100
CONFUSIONS_KEPT = 100


def wilson_interval(hits: int, count: int, z: float = 1.96) -> tuple[float, float]:
    """For a share of independent trials; 95% by default."""
    centre = (hits + z**2 / 2) / (count + z**2)
    half = z * math.sqrt(hits * (count - hits) / count + z**2 / 4) / (count + z**2)
    return max(0.0, centre - half), min(1.0, centre + half)


def score(
    probabilities: np.ndarray, truth: np.ndarray, labels: list[str], multi_label: bool
) -> dict[str, Any]:
    """`truth` is booleans [images, classes]. An image is right when all its labels are."""
    predicted = decisions(probabilities, multi_label)
    right = (predicted == truth).all(1)
    per_class = [
        {"label": label, **_class_scores(probabilities[:, n], predicted[:, n], truth[:, n])}
        for n, label in enumerate(labels)
    ]

    def mean(key: str) -> float | None:
        values = [row[key] for row in per_class if row["images"] and row[key] is not None]
        return float(np.mean(values)) if values else None

    if multi_label:
        calibration = _calibration(probabilities.ravel(), truth.ravel())
    else:
        calibration = _calibration(probabilities.max(1), right)
    metrics = {
        "images": len(truth),
        "accuracy": float(right.mean()),
        "accuracy_interval": wilson_interval(int(right.sum()), len(right)),
        **{key: mean(key) for key in ("precision", "recall", "f1", "auc")},
        **calibration,
        "multi_label": multi_label,
        "per_class": per_class,
        "warnings": [],
    }
    if not multi_label:
        metrics |= _confusion(truth.argmax(1), predicted.argmax(1), labels)
    if (predicted == predicted[0]).all() and not (truth == truth[0]).all():
        answer = ", ".join(labels[n] for n in np.flatnonzero(predicted[0])) or "no class"
        metrics["warnings"].append(f"The model predicts one class for every image: {answer}.")
    return metrics


def _class_scores(scores: np.ndarray, predicted: np.ndarray, truth: np.ndarray) -> dict[str, Any]:
    hits, said, present = (int(each.sum()) for each in (predicted & truth, predicted, truth))
    return {
        "images": present,
        "precision": hits / max(1, said),
        "recall": hits / max(1, present),
        "f1": 2 * hits / max(1, said + present),
        "auc": _auc(scores, truth) if 0 < present < len(truth) else None,
    }


def _auc(scores: np.ndarray, truth: np.ndarray) -> float:
    """The chance that an image of the class outscores one that is not, with ties counting half.

    scikit-learn's takes a second to import, and milliseconds for each class.
    """
    others, own = np.sort(scores[~truth]), scores[truth]
    beaten = others.searchsorted(own, "left") + others.searchsorted(own, "right")
    return float(beaten.mean() / (2 * len(others)))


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


def confusion_counts(truth: np.ndarray, predicted: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Rows are true classes and columns predicted ones, for the given class ids."""
    return (truth[:, None] == classes).T.astype(np.float64) @ (predicted[:, None] == classes)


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
        matrix = confusion_counts(truth, predicted, np.arange(len(labels)))
        confusion["confusion_matrix"] = matrix.astype(int).tolist()
    return confusion


def headline(metrics: dict[str, Any]) -> str:
    low, high = metrics["accuracy_interval"]
    return (
        f"Accuracy {metrics['accuracy']:.1%} (95% interval {low:.1%} to {high:.1%}) "
        f"on {metrics['images']:,} images ({metrics['evaluated_on']})"
    )
