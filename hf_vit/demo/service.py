"""What the app can do, apart from how it looks. The page and the API both call this."""

import io
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gradio.utils import get_upload_folder
from PIL import Image

from hf_vit.data.files import File, Skipped
from hf_vit.data.images import thumbnail
from hf_vit.data.names import distinct_names
from hf_vit.data.slides.formats import is_slide
from hf_vit.data.slides.reading import Slide
from hf_vit.errors import HfVitError
from hf_vit.heads.verdicts import SURE
from hf_vit.inference.batch import prediction_table
from hf_vit.inference.classifier import Answer, Classifier, likeliest
from hf_vit.inference.explain.explanation import Explanation
from hf_vit.inference.inputs import Inputs
from hf_vit.inference.output import write_csv
from hf_vit.inference.tiles import TileMap, classify_tiles

# One visitor must not keep the others waiting for long.
MAX_BATCH_IMAGES, GALLERY_IMAGES = 2000, 120
MAX_UPLOAD_MB = 200
NO_IMAGE = "Add an image, or pick an example."
Point = tuple[float, float]
Track = Callable[..., Iterable[Any]]


class Limits(NamedTuple):
    upload_mb: int
    tiles: int


# On the owner's own machine, a whole slide keeps nobody else waiting.
PUBLIC, PRIVATE = Limits(MAX_UPLOAD_MB, 2000), Limits(10_000, 200_000)


class BatchResult(NamedTuple):
    table: str
    gallery: list[tuple[Image.Image, str]]
    answered: int
    skipped: list[Skipped]


class Compared(NamedTuple):
    model: str
    answer: Answer
    explanation: Explanation
    seconds: float  # that the answer alone takes


def upload(path: str | None) -> File:
    """Under its own name alone, so that no message shows a path on the server."""
    if not path:
        raise HfVitError(NO_IMAGE)
    # Gradio checks only the paths that a request itself marks as files.
    if not Path(path).resolve().is_relative_to(Path(get_upload_folder()).resolve()):
        raise HfVitError("Upload the image itself.")
    if not Path(path).is_file():
        raise HfVitError(f"{Path(path).name} has expired on the server. Add it again.")
    return File(Path(path).name, path)


class Service:
    def __init__(self, classifiers: dict[str, Classifier], limits: Limits = PUBLIC) -> None:
        self.classifiers, self.limits = classifiers, limits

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

    def attention(
        self, image: File, model: str, block: int, head: int | None, click: Point | None
    ) -> tuple[Explanation, Point | None]:
        """Also the clicked pixel, if the model sees it. `click` is in units of the longer side."""
        explain = partial(self[model].explain, image, method="attention", block=block, head=head)
        summary = explain()
        if click is None:
            return summary, None
        (width, height), (left, top, right, bottom) = summary.size, summary.seen
        x, y = (share * max(width, height) for share in click)
        if left <= x / width <= right and top <= y / height <= bottom:
            return explain(point=(x, y)), (x, y)
        return summary, None

    def compare(self, image: File) -> list[Compared]:
        rows = []
        for name, classifier in self.classifiers.items():
            [answer] = classifier.answers(image)  # The first call also packs the weights.
            explanation = classifier.explain(image, int(answer.probabilities.argmax()))
            pixels = classifier.preprocessing.fit(explanation.preview)[None]
            start = time.perf_counter()
            classifier.logits(classifier.runtime.send(pixels)).cpu()
            rows.append(Compared(name, answer, explanation, time.perf_counter() - start))
        return rows

    def batch(
        self, files: Iterable[File], model: str | None, track: Track, shown: int = GALLERY_IMAGES
    ) -> BatchResult:
        """The first `shown` images make the gallery."""
        classifier, uploads = self[model], list(files)
        names = distinct_names([file.name for file in uploads], "(file {})", 1)
        job = Inputs(classifier, [Path(file.path) for file in uploads], names)
        if not uploads or len(job.files) > MAX_BATCH_IMAGES:
            raise HfVitError(f"Add from 1 to {MAX_BATCH_IMAGES:,} images, as files or in a zip.")
        answers = list(track(job.answers(), total=len(job.files)))
        gallery = []
        for file, answer in answers[:shown]:
            picture = thumbnail(classifier.preprocessing.decode(file).image, 256)
            doubt = "" if answer.verdict in (None, SURE) else f", {answer.verdict}"
            gallery.append((picture, f"{answer.label} {answer.score:.0%}{doubt}: {file.name}"))
        table = io.StringIO()
        write_csv(table, *prediction_table(classifier, answers))
        return BatchResult(table.getvalue(), gallery, len(answers), job.skipped + job.others)

    def tiles(self, image: File, model: str | None, side: float | None, track: Track) -> TileMap:
        side = int(side) if side else None
        return classify_tiles(self[model], image, side, limit=self.limits.tiles, track=track)

    def preview(self, image: File, side: int) -> Image.Image:
        if not is_slide(image):
            return self[None].preprocessing.decode(image).image
        slide = Slide(image)
        return slide.overview(max(1, max(slide.size) // side))
