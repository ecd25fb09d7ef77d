"""What the app can do, apart from how it looks. The page and the API both call this."""

import io
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gradio.utils import get_upload_folder
from PIL import Image

from hf_vit.data.files import File, Skipped
from hf_vit.data.images import thumbnail
from hf_vit.errors import HfVitError
from hf_vit.heads.verdicts import SURE
from hf_vit.inference.batch import prediction_table
from hf_vit.inference.classifier import Classifier, likeliest
from hf_vit.inference.explain.explanation import Explanation
from hf_vit.inference.inputs import Inputs
from hf_vit.inference.output import write_csv
from hf_vit.inference.tiles import TileMap, classify_tiles

# One visitor must not keep the others waiting for long.
MAX_BATCH_IMAGES, MAX_TILES, GALLERY_IMAGES = 2000, 2000, 120
NO_IMAGE = "Add an image, or pick an example."
Track = Callable[..., Iterable[Any]]


class BatchResult(NamedTuple):
    table: str
    gallery: list[tuple[Image.Image, str]]
    answered: int
    skipped: list[Skipped]


def upload(path: str | None) -> File:
    """Under its own name alone, so that no message shows a path on the server."""
    if not path:
        raise HfVitError(NO_IMAGE)
    # Gradio checks only the paths that a request itself marks as files.
    if not Path(path).resolve().is_relative_to(Path(get_upload_folder()).resolve()):
        raise HfVitError("Upload the image itself.")
    return File(Path(path).name, path)


class Service:
    def __init__(self, classifiers: dict[str, Classifier]) -> None:
        self.classifiers = classifiers

    def __getitem__(self, model: str | None) -> Classifier:
        """Only the models that the owner listed. The first is the default."""
        if not model:
            return next(iter(self.classifiers.values()))
        if not isinstance(model, str) or model not in self.classifiers:
            raise HfVitError(f"Choose one of these models: {', '.join(self.classifiers)}.")
        return self.classifiers[model]

    def top(self, model: str | None, probabilities: np.ndarray) -> list[dict[str, Any]]:
        labels = self[model].labels
        return [
            {"label": labels[n], "id": int(n), "score": float(probabilities[n])}
            for n in likeliest(probabilities, 5)
        ]

    def classify(self, image: File, model: str | None) -> list[dict[str, Any]]:
        """The best class has the verdict too, if the model gives one."""
        [answer] = self[model].answers(image)
        top = self.top(model, answer.probabilities)
        return [top[0] | {"verdict": answer.verdict}, *top[1:]] if answer.verdict else top

    def verdict(self, image: File, model: str | None) -> str | None:
        return self[model].answers(image)[0].verdict if self[model].gives_verdicts else None

    def compare(self, image: File) -> list[tuple[str, Explanation, float]]:
        """Each model's explanation, and the seconds that its plain answer takes."""
        rows = []
        for name, classifier in self.classifiers.items():
            explanation = classifier.explain(image)
            pixels = classifier.runtime.send(
                classifier.preprocessing.fit(explanation.preview)[None]
            )
            classifier.logits(pixels).cpu()  # The first call also packs the weights.
            start = time.perf_counter()
            classifier.logits(pixels).cpu()
            rows.append((name, explanation, time.perf_counter() - start))
        return rows

    def batch(
        self, paths: list[str] | None, model: str | None, track: Track, shown: int = GALLERY_IMAGES
    ) -> BatchResult:
        """The first `shown` images make the gallery."""
        classifier, uploads = self[model], [Path(upload(path).path) for path in paths or ()]
        job = Inputs(classifier, uploads, lambda path: path.name)
        if not uploads or len(job.files) > MAX_BATCH_IMAGES:
            raise HfVitError(f"Add from 1 to {MAX_BATCH_IMAGES:,} images, as files or in a zip.")
        answers = list(track(job.answers(), total=len(job.files)))
        gallery = []
        for file, answer in answers[:shown]:
            picture = thumbnail(classifier.preprocessing.decode(file).image, 256)
            doubt = "" if answer.verdict in (None, SURE) else f", {answer.verdict}"
            gallery.append((picture, f"{answer.label} {answer.score:.0%}{doubt}"))
        table = io.StringIO()
        write_csv(table, *prediction_table(classifier, answers))
        return BatchResult(table.getvalue(), gallery, len(answers), job.skipped)

    def tiles(self, image: File, model: str | None, side: float | None, track: Track) -> TileMap:
        return classify_tiles(self[model], image, int(side) if side else None, MAX_TILES, track)
