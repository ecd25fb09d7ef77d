"""Many files in; a CSV or pictures out. A file that cannot be read is named and stops nothing."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from hf_vit.console import progress, say
from hf_vit.data.files import File, Skipped, images_in
from hf_vit.data.images import UnreadableImage
from hf_vit.data.own import PREDICTION_COLUMNS
from hf_vit.errors import HfVitError
from hf_vit.inference.classifier import Classifier, decisions
from hf_vit.inference.output import Id, check_free, save_png
from hf_vit.inference.tiles import classify_tiles

Table = tuple[Sequence[str], Iterable[Sequence[Any]]]


def decide(classifier: Classifier, probabilities: np.ndarray) -> tuple[str, float]:
    """The label and its probability. Several are joined by `;`, with the least sure decision's."""
    chosen = np.flatnonzero(decisions(probabilities, classifier.multi_label))
    sure = probabilities.max()
    if classifier.multi_label:
        sure = np.maximum(probabilities, 1 - probabilities).min()
    return ";".join(classifier.labels[n] for n in chosen), round(float(sure), 6)


def _stem(file: File) -> str:
    return os.path.splitext(os.path.basename(file.name))[0]


class Predictions:
    def __init__(
        self, classifier: Classifier, inputs: Iterable[Path], show: Callable[[Path], str] = str
    ) -> None:
        """`show` gives the name that an input has in the results."""
        self.classifier, self.files, self.skipped = classifier, list[File](), list[Skipped]()
        self.inputs = list(inputs)
        for path in self.inputs:
            files, faults = images_in(path, show(path))
            self.files += files
            for fault in faults:
                self._skip(UnreadableImage(*fault))
        self._found = len(self.files) + len(self.skipped)

    @property
    def answered(self) -> int:
        return self._found - len(self.skipped)

    def _skip(self, error: UnreadableImage) -> None:
        self.skipped.append(Skipped(error.name, error.reason))
        say(f"Skipped {error}")

    def answers(self) -> Iterator[tuple[File, np.ndarray]]:
        results = progress("Classifying", self.classifier.stream(self.files), len(self.files))
        for file, result in zip(self.files, results, strict=True):
            if result.error:
                self._skip(result.error)
            elif result.probabilities is not None:
                yield file, result.probabilities

    def plain(self) -> Table:
        rows = ((file.name, *decide(self.classifier, row)) for file, row in self.answers())
        return PREDICTION_COLUMNS, rows

    def kaggle(self, label: str) -> Table:
        """Ids are file names without the extension, in the order of their numbers."""
        index = self.classifier.label_id(label)
        for commonest, count in Counter(map(_stem, self.files)).most_common(1):
            if count > 1:
                raise HfVitError(
                    f"{count} images have the id {commonest!r}. Name only the test images."
                )
        self.files.sort(key=lambda file: re.sub(r"\d+", lambda n: n[0].zfill(20), _stem(file)))
        rows = ((Id(_stem(file)), float(str(row[index]))) for file, row in self.answers())
        return ("id", "label"), rows

    def _pictures(self, folder: Path, prefix: str, overwrite: bool) -> list[Path]:
        """A PNG's name for each file, numbered where two would be the same."""
        taken, names = set(), []
        for place, file in enumerate(self.files):
            stem = prefix + _stem(file)
            while stem.casefold() in taken:
                stem = f"{stem}-{place + 1}"
            taken.add(stem.casefold())
            names.append(folder / f"{stem}.png")
        return self._checked(names, overwrite)

    def _checked(self, outputs: list[Path], overwrite: bool) -> list[Path]:
        model_files = self.classifier.folder.iterdir() if self.classifier.folder else ()
        check_free(outputs, [*self.inputs, *model_files, *{f.path for f in self.files}], overwrite)
        return outputs

    def check_out(self, out: Path, overwrite: bool) -> None:
        """A mistyped input must not cost the user an earlier table."""
        self._checked([out], overwrite)
        absent = [path for path in self.inputs if not path.exists()]
        if absent and out.exists():
            raise HfVitError(f"{absent[0]} does not exist, so {out} is left as it is.")

    def require_answers(self, out: Path) -> None:
        if not self.answered:
            raise HfVitError(f"No image could be read, so {out} was not written.")

    def tiles(self, side: int | None, table: Path | None, overwrite: bool) -> Table:
        """A row for each tile. Each picture's class map is drawn beside `table`."""
        maps = table and self._pictures(table.parent, f"{table.stem}-", overwrite)

        def rows() -> Iterator[Sequence[Any]]:
            for place, file in enumerate(self.files):
                watch = partial(progress, _stem(file), unit="tile")
                try:
                    tiles = classify_tiles(self.classifier, file, side, watch=watch)
                except UnreadableImage as error:
                    self._skip(error)
                    continue
                if maps:
                    save_png(tiles.figure(), maps[place])
                    say(f"Class map: {maps[place]}")
                for box, row in zip(tiles.boxes, tiles.probabilities, strict=True):
                    yield file.name, *decide(self.classifier, row), *box

        return (*PREDICTION_COLUMNS, "left", "top", "right", "bottom"), rows()

    def overlays(self, out: Path, overwrite: bool, **options: Any) -> list[dict[str, Any]]:
        """`out` is a folder or, for one image, a PNG. `options` are those of `explain`."""
        if out.suffix.lower() != ".png":
            pictures = self._pictures(out, "", overwrite)
        elif len(self.files) == 1:
            pictures = self._checked([out], overwrite)
        else:
            raise HfVitError(f"{len(self.files)} images need a folder as --out, not {out}.")
        drawn = []
        for file, picture in zip(progress("Explaining", self.files), pictures, strict=True):
            try:
                explanation = self.classifier.explain(file, **options)
            except UnreadableImage as error:
                self._skip(error)
                continue
            save_png(explanation.overlay(), picture)
            answer = {"label": explanation.label, "score": explanation.score}
            drawn.append({"file": file.name, **answer, "out": str(picture)})
        return drawn
