"""Predictions in the form that a competition asks for."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hf_vit.console import say
from hf_vit.data.files import File
from hf_vit.data.names import counted, in_natural_order, some
from hf_vit.data.reader.finder import Finder
from hf_vit.data.reader.tables import read_text, text_rows
from hf_vit.errors import HfVitError
from hf_vit.inference.classifier import Classifier
from hf_vit.inference.inputs import Inputs, stem
from hf_vit.inference.output import Id, Table

Cell = Callable[[np.ndarray], Any]  # from an image's probabilities


def _probability_of(index: int) -> Cell:
    return lambda probabilities: float(str(probabilities[index]))


def kaggle_table(inputs: Inputs, label: str) -> Table:
    """Ids are file names without the extension, in the order of their numbers."""
    cell = _probability_of(inputs.classifier.label_id(label))
    for commonest, count in Counter(map(stem, inputs.files)).most_common(1):
        if count > 1:
            raise HfVitError(
                f"{count} images have the id {commonest!r}. Name only the test images."
            )
    by_id = {stem(file): file for file in inputs.files}
    inputs.files = [by_id[name] for name in in_natural_order(by_id)]
    return ("id", "label"), (
        (Id(stem(file)), cell(answer.probabilities)) for file, answer in inputs.answers()
    )


def table_like(inputs: Inputs, sample: Path, label: str | None) -> Table:
    """With the sample's ids, order and columns. An unreadable image keeps the sample's row."""
    header, *rows = text_rows(read_text(File(sample.name, str(sample)))) or [[]]
    if len(header) < 2 or not rows:
        raise HfVitError(f"{sample} needs a header, a column of ids, and one for the answers.")
    rows = [(row + [""] * len(header))[: len(header)] for row in rows]
    finder = Finder([file.name for file in inputs.files], {})
    id_column = max(range(len(header)), key=lambda n: sum(finder.knows(r[n]) for r in rows[:100]))
    files = [inputs.files[_image_of(row[id_column], finder, sample)] for row in rows]
    columns = {n: [row[n] for row in rows] for n in range(len(header)) if n != id_column}
    cells = _cells(inputs.classifier, header, columns, label, sample)
    wanted = list(dict.fromkeys(files))
    if len(wanted) < len(inputs.files):
        others = counted(len(inputs.files) - len(wanted), "image")
        say(f"Leaving out {others} not in {sample.name}.")
    inputs.files = wanted

    def filled() -> Iterator[Sequence[Any]]:
        answers = {
            f: {n: cell(answer.probabilities) for n, cell in cells.items()}
            for f, answer in inputs.answers()
        }
        for file, row in zip(files, rows, strict=True):
            yield [answers.get(file, {}).get(n, Id(text)) for n, text in enumerate(row)]

    return header, filled()


def _image_of(cell: str, finder: Finder, sample: Path) -> int:
    found = finder.files(cell, "", "test", iter(()))
    if not found:
        raise HfVitError(f"{sample.name} has the id {cell!r}, but no input is called so.")
    if len(found) > 1:
        names = some(finder.paths[image] for image in found)
        raise HfVitError(f"The id {cell!r} could be {names}. Name only the test images.")
    return found[0]


def _cells(
    classifier: Classifier,
    header: list[str],
    columns: dict[int, list[str]],
    label: str | None,
    sample: Path,
) -> dict[int, Cell]:
    """What goes in each column."""
    classes = {n: index for n in columns if (index := classifier.named(header[n])) is not None}
    if len(classes) == len(columns) and label is None:
        return {column: _probability_of(index) for column, index in classes.items()}
    if len(columns) > 1:
        unknown = [header[n] for n in columns if n not in classes]
        raise HfVitError(
            f"{sample.name} has the columns {some(unknown)}, which are not classes of the model "
            f"({some(classifier.labels, 6)})."
            if unknown
            else f"--kaggle is for a sample with one column of answers, and {sample.name} has more."
        )
    [(column, examples)] = columns.items()
    if label is not None:
        return {column: _probability_of(classifier.label_id(label))}
    if all(
        re.fullmatch(r"\d*\.\d+", text) and classifier.named(text) is None for text in examples[:1]
    ):
        if len(classifier.labels) > 2:
            raise HfVitError(f"{sample.name} asks for a probability. Name its class with --kaggle.")
        say(f"{header[column]} is the probability of {classifier.labels[-1]!r}; --kaggle chooses.")
        return {column: _probability_of(len(classifier.labels) - 1)}
    if len(classifier.labels) == 2 and examples[0].isdigit():
        say(
            f"{header[column]} is the class. For a probability, add --kaggle {classifier.labels[1]}"
        )
    separator = next((mark for mark in ";|," if any(mark in text for text in examples)), " ")
    return {column: lambda probabilities: separator.join(classifier.chosen_labels(probabilities))}
