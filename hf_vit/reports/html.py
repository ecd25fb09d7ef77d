"""The report: one page, with its pictures and charts inside."""

import base64
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from sklearn.metrics import confusion_matrix

from hf_vit.data.catalog import Catalog
from hf_vit.data.examples import Example
from hf_vit.data.images import UnreadableImage, thumbnail
from hf_vit.data.parallel import batched
from hf_vit.heads.verdicts import MEANINGS
from hf_vit.inference.classifier import Classifier
from hf_vit.inference.explain.overlays import data_uri
from hf_vit.reports.audit import Suspect, answer_names
from hf_vit.reports.scoring import Scored

SUSPECTS, MISTAKES, PAIRS, PICTURE_SIDE = 12, 8, 8, 224
MATRIX_CLASSES, ROC_CLASSES = 20, 7

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("hf_vit.reports", "."),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters["percent"] = lambda value: "–" if value is None else f"{value:.1%}"
_templates.filters["decimal"] = lambda value: "–" if value is None else f"{value:.3f}"
_templates.filters["thousands"] = "{:,}".format


def _svg_file(svg: str) -> str:
    whole = str(svg).replace("<svg", '<svg xmlns="http://www.w3.org/2000/svg"', 1).strip()
    return "data:image/svg+xml;base64," + base64.b64encode(whole.encode(errors="replace")).decode()


_templates.filters["svg_file"] = _svg_file


@dataclass
class Report:
    model: str
    catalog: Catalog
    metrics: dict[str, Any]
    scored: Scored | None
    suspects: list[Suspect]
    near_copies: Sequence[tuple[Example, Example]] = ()


def write_report(file: Path, classifier: Classifier, report: Report) -> None:
    scored, pictures = report.scored, _Pictures(classifier)
    page = _templates.get_template("report.html").render(
        report=report,
        m=report.metrics,
        meanings=MEANINGS,
        matrix=scored and classifier.task.is_exclusive and _matrix(scored, classifier.labels),
        roc=_roc_lines(report.metrics.get("per_class", [])),
        mistakes=pictures.mistakes(scored) if scored else [],
        suspects=[(each, pictures.photos([each.example])) for each in report.suspects[:SUSPECTS]],
        pairs=[(pair, pictures.photos(pair)) for pair in _varied(report.near_copies)],
    )
    file.write_text(page, encoding="utf-8", errors="replace")


def _matrix(scored: Scored, labels: list[str]) -> dict[str, Any]:
    """With many classes, those with the most mistakes. A last column has all other answers."""
    truth, predicted = scored.truth.argmax(1), scored.probabilities.argmax(1)
    totals, shown = scored.truth.sum(0), np.arange(len(labels))
    if len(labels) > MATRIX_CLASSES:
        missed = np.bincount(truth[truth != predicted], minlength=len(labels))
        wrongly_given = np.bincount(predicted[truth != predicted], minlength=len(labels))
        worst_first = np.lexsort((-totals, -wrongly_given, -missed / totals.clip(1), -missed))
        shown = worst_first[:MATRIX_CLASSES]
    counts = confusion_matrix(truth, predicted, labels=shown)
    return {
        "labels": [labels[n] for n in shown],
        "rows": counts.tolist(),
        "totals": totals[shown].clip(1).tolist(),
        "others": (totals[shown] - counts.sum(1)).tolist() if len(shown) < len(labels) else None,
    }


def _roc_lines(per_class: list[dict[str, Any]]) -> dict[str, Any]:
    """Those of the weakest classes."""
    rows = sorted((row for row in per_class if "roc" in row), key=lambda row: row["auc"])
    return {row["label"]: row["roc"] for row in rows[:ROC_CLASSES]}


def _varied(pairs: Iterable[tuple[Example, Example]]) -> list[tuple[Example, Example]]:
    """The first few that share no image."""
    chosen, shown = list[tuple[Example, Example]](), set[int]()
    for pair in pairs:
        if len(chosen) < PAIRS and shown.isdisjoint(map(id, pair)):
            chosen.append(pair)
            shown.update(map(id, pair))
    return chosen


@dataclass
class _Pictures:
    classifier: Classifier

    def photos(self, examples: Iterable[Example]) -> list[str]:
        try:
            decoded = [self.classifier.preprocessing.decode(each.source) for each in examples]
        except UnreadableImage:  # It has gone since it was scored.
            return []
        return [data_uri(thumbnail(each.image, PICTURE_SIDE)) for each in decoded]

    def mistakes(self, scored: Scored) -> list[dict[str, Any]]:
        """The wrong answers that the model is surest of."""
        task, labels = self.classifier.task, self.classifier.labels
        wrong = np.flatnonzero(~task.is_right(scored.probabilities, scored.truth))
        confidence = task.confidence(scored.probabilities[wrong])
        rows = wrong[np.argsort(-confidence, kind="stable")[:MISTAKES]]
        # A backward pass keeps many times the memory of a forward one.
        size = max(1, self.classifier.runtime.batch_size(self.classifier.preprocessing) // 8)
        pictures = []
        for batch in batched(rows.tolist() if not self.classifier.pooling else (), size):
            sources = [scored.examples[row].source for row in batch]
            try:
                explained = self.classifier.explain_many(
                    sources, scored.probabilities[batch].argmax(1).tolist()
                )
            except UnreadableImage:
                continue
            for row, explanation in zip(batch, explained, strict=True):
                probabilities = scored.probabilities[row]
                shown = (
                    explanation.picture(PICTURE_SIDE),
                    explanation.overlay(max_side=PICTURE_SIDE),
                )
                pictures.append(
                    {
                        "example": scored.examples[row],
                        "predicted": answer_names(labels, task.decide(probabilities)) or "none",
                        "confidence": float(task.confidence(probabilities)),
                        "images": list(map(data_uri, shown)),
                    }
                )
        return pictures
