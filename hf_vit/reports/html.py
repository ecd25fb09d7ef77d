"""The report: one page, with its pictures and charts inside."""

from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from sklearn.metrics import confusion_matrix

from hf_vit.data.files import Skipped
from hf_vit.data.images import UnreadableImage, thumbnail
from hf_vit.inference.classifier import Classifier
from hf_vit.inference.explain.overlays import data_uri
from hf_vit.reports.metrics import commonest_confusions
from hf_vit.reports.scoring import Scored

PICTURES, PICTURE_SIDE = 12, 224
MATRIX_CLASSES = 20
# A held-out prediction this far from the label more often shows a wrong label than a wrong model.
SUSPECT_MARGIN = 0.9

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("hf_vit.reports", "."),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters["percent"] = lambda value: "–" if value is None else f"{value:.1%}"
_templates.filters["decimal"] = lambda value: "–" if value is None else f"{value:.3f}"


def write_report(
    file: Path,
    classifier: Classifier,
    metrics: dict[str, Any],
    scored: Scored | None,
    held_out: Scored | None,
    skipped: list[Skipped],
) -> None:
    """Mistakes come from `scored`. Wrong labels are looked for in `held_out`."""
    page = _templates.get_template("report.html").render(
        m=metrics,
        matrix=scored and classifier.task.is_exclusive and _matrix(scored, classifier.labels),
        mistakes=scored and _pictures(classifier, scored, 0, overlays=True),
        suspects=held_out and _pictures(classifier, held_out, SUSPECT_MARGIN, overlays=False),
        skipped=skipped,
    )
    file.write_text(page, encoding="utf-8", errors="replace")


def _matrix(scored: Scored, labels: list[str]) -> dict[str, Any]:
    """With many classes, those in the commonest confusions."""
    truth, predicted = scored.truth.argmax(1), scored.probabilities.argmax(1)
    shown = list(range(len(labels)))
    if len(labels) > MATRIX_CLASSES:
        confused = [n for pair, _ in commonest_confusions(truth, predicted) for n in pair]
        shown = list(dict.fromkeys(confused or truth))[:MATRIX_CLASSES]
    return {
        "labels": [labels[n] for n in shown],
        "rows": confusion_matrix(truth, predicted, labels=shown).tolist(),
        "totals": scored.truth.sum(0)[shown].clip(1).tolist(),
        "partial": len(shown) < len(labels),
    }


def _pictures(
    classifier: Classifier, scored: Scored, least_margin: float, overlays: bool
) -> list[dict[str, Any]]:
    """The wrong answers that the model is surest of."""
    predicted = classifier.task.decide(scored.probabilities)
    errors = np.abs(scored.probabilities - scored.truth) * (predicted != scored.truth)
    margins = (errors * predicted if classifier.task.is_exclusive else errors).max(1)

    def names(row: np.ndarray) -> str:
        return ", ".join(classifier.labels[n] for n in np.flatnonzero(row)) or "none"

    pictures = []
    for row in np.argsort(-margins, kind="stable")[: min(PICTURES, (margins > least_margin).sum())]:
        source = scored.examples[row].source
        said = int(scored.probabilities[row].argmax())
        try:
            photo = classifier.preprocessing.decode(source).image
            overlay = overlays and classifier.explain(source, said).overlay(max_side=PICTURE_SIDE)
        except UnreadableImage:  # It has gone since it was scored.
            continue
        photo = thumbnail(photo, PICTURE_SIDE)
        pictures.append(
            {
                "file": source.name,
                "label": names(scored.truth[row]),
                "predicted": names(predicted[row]),
                "confidence": float(margins[row]),
                "images": [data_uri(image) for image in (photo, overlay) if image],
            }
        )
    return pictures
