"""The tables of a run. They name the user's files and groups, so they go in DIR.run."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import csv

from hf_vit.data.examples import Example
from hf_vit.data.files import File
from hf_vit.data.reader.tables import read_text, text_rows
from hf_vit.heads.task import Task
from hf_vit.inference.batch import DECIMALS, class_columns
from hf_vit.inference.output import as_text, from_text
from hf_vit.reports.audit import Suspect, answer_names
from hf_vit.reports.groups import GroupResult
from hf_vit.reports.scoring import Scored

# With more classes, a column for each would take longer to write than the model to train.
MOST_CLASS_COLUMNS = 1000


def _write(
    file: Path,
    headings: Sequence[str],
    rows: Iterable[Sequence[Any]],
    labels: Sequence[str] = (),
    probabilities: np.ndarray | None = None,
) -> None:
    """Arrow writes numbers many times as fast as the csv module."""
    cells = list(zip(*rows, strict=True)) or [()] * len(headings)
    columns = [pa.array([_safe(cell) for cell in column]) for column in cells]
    if probabilities is not None and len(labels) <= MOST_CLASS_COLUMNS:
        headings = [*headings, *class_columns(labels, headings)]
        columns += map(pa.array, probabilities.T.astype(np.float32).round(DECIMALS).copy())
    with file.open("wb") as stream:
        csv.write_csv(pa.table(columns, names=list(map(_safe, headings))), stream)


def _safe(cell: Any) -> Any:
    return as_text(cell.encode(errors="replace").decode()) if isinstance(cell, str) else cell


def _group(example: Example) -> str | None:
    return example.group or (
        f"look-alikes {example.look_alike_set}" if example.look_alike_set else None
    )


def write_predictions(file: Path, parts: dict[str, Scored], labels: list[str], task: Task) -> None:
    """`parts` has held-out predictions by split."""
    rows = [
        (
            example.source.name,
            answer_names(labels, part.truth[row]),
            answer_names(labels, task.decide(part.probabilities[row])),
            split,
            part.folds[row] if part.folds else None,
            _group(example),
        )
        for split, part in parts.items()
        for row, example in enumerate(part.examples)
    ]
    nothing = np.zeros((0, len(labels)), np.float32)
    probabilities = np.concatenate([nothing, *(part.probabilities for part in parts.values())])
    _write(
        file, ("file", "label", "predicted", "split", "fold", "group"), rows, labels, probabilities
    )


def write_suspects(file: Path, suspects: list[Suspect]) -> None:
    rows = (
        (
            example.source.name,
            ";".join(example.labels or ()),
            suggested,
            reason,
            round(score, DECIMALS),
        )
        for example, suggested, reason, score in suspects
    )
    _write(file, ("file", "label", "suggested", "reason", "score"), rows)


def read_suspects(file: Path, examples: list[Example]) -> list[Suspect]:
    """Those that are among `examples`, and still have the label that was doubted."""
    by_name = {(each.source.name, ";".join(each.labels or ())): each for each in examples}
    suspects = []
    for row in text_rows(read_text(File(file.name, str(file))))[1:]:
        with suppress(KeyError, ValueError):  # The user may have made notes in the table.
            name, label, suggested, reason, score = map(from_text, row[:5])
            suspects.append(Suspect(by_name[name, label], suggested, reason, float(score)))
    return suspects


def write_groups(file: Path, groups: list[GroupResult], labels: list[str], task: Task) -> None:
    rows = (
        (
            group.name,
            None if group.truth is None else answer_names(labels, group.truth),
            answer_names(labels, task.decide(group.probabilities)),
            group.images,
            round(group.share_right, DECIMALS),
        )
        for group in groups
    )
    probabilities = np.stack([group.probabilities for group in groups])
    _write(
        file, ("group", "label", "predicted", "images", "share_right"), rows, labels, probabilities
    )
