"""What each class's probability is worth at other thresholds than the usual one."""

from typing import Any

import numpy as np
from sklearn.metrics import precision_recall_curve, roc_curve

from hf_vit.reports.intervals import auc_interval

CURVE_POINTS = 60


def operating_points(
    scores: np.ndarray, truth: np.ndarray, groups: np.ndarray, specificity: float
) -> dict[str, Any]:
    """For one class against the rest. Both sides must have images."""
    false_alarms, sensitivities, thresholds = roc_curve(truth, scores, drop_intermediate=False)
    chosen = np.flatnonzero(false_alarms <= 1 - specificity + 1e-9)[-1]
    # Evenly spaced along the curve, so that its steep start is drawn too.
    along = np.searchsorted(false_alarms + sensitivities, np.linspace(0, 2, CURVE_POINTS))
    points = np.stack([false_alarms, sensitivities], 1)[
        np.unique(along.clip(max=len(thresholds) - 1))
    ]
    return {
        "auc_interval": auc_interval(scores, truth, groups),
        "sensitivity_at_specificity": float(sensitivities[chosen]),
        "threshold_at_specificity": float(min(1, thresholds[chosen])),
        "best_f1_threshold": best_f1_threshold(scores, truth),
        "roc": points.round(4).tolist(),
    }


def best_f1_threshold(scores: np.ndarray, truth: np.ndarray) -> float:
    """Halfway between the last image that it takes and the first that it leaves."""
    precision, recall, thresholds = precision_recall_curve(truth, scores)
    f1 = 2 * precision * recall / np.maximum(precision + recall, 1e-12)
    best = int(f1[:-1].argmax())
    return float((thresholds[best] + (thresholds[best - 1] if best else 0)) / 2)
