"""Named endpoints for `gradio_client`. They take files as they are, whatever the format."""

import html
import tempfile
from collections.abc import Callable, Iterable
from functools import partial, wraps
from pathlib import Path
from typing import Any

import gradio as gr
from PIL import Image

from hf_vit.demo.service import Service, upload
from hf_vit.errors import HfVitError
from hf_vit.inference.maps import figure
from hf_vit.inference.output import save_png

# Every event takes its turn on the same few threads, as each would otherwise claim all cores.
QUEUE: dict[str, Any] = {"concurrency_id": "models", "concurrency_limit": 2}


def plain_errors(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except HfVitError as error:
            # Gradio shows the message as HTML.
            raise gr.Error(html.escape(str(error), False), print_exception=False) from None

    return guarded


def _cached(component: Any, name: str, write: Callable[[Path], Any]) -> str:
    """A file in Gradio's cache, which clears it away in time."""
    with tempfile.TemporaryDirectory() as folder:
        write(file := Path(folder, name))
        return str(component.move_resource_to_block_cache(file))


def csv_file(table: str, component: gr.File | gr.DownloadButton) -> str:
    return _cached(component, "predictions.csv", lambda f: f.write_text(table, "utf-8", "replace"))


def _untracked(items: Iterable[Any], total: int) -> Iterable[Any]:
    return items


def add_endpoints(service: Service) -> None:
    names = list(service.classifiers)
    with gr.Group(visible=False):
        file, files = gr.File(), gr.File(file_count="multiple")
        choice, text = gr.Dropdown(names, value=names[0]), gr.Textbox("")
        methods = gr.Radio(["evidence", "rollout"], value="evidence")
        numbers = [gr.Number(None) for _ in range(4)]
        facts, picture, download = gr.JSON(), gr.Image(format="png"), gr.File()

    def png(image: Image.Image) -> str:
        return _cached(picture, "image.png", partial(save_png, image))

    def classify(image: str, model: str) -> Any:
        """The five likeliest classes."""
        return service.classify(upload(image), model)

    def explain(image: str, model: str, label: str = "", method: str = "evidence") -> Any:
        """The likeliest classes, and the overlay for a class: by default the predicted one."""
        explanation = service[model].explain(upload(image), label or None, method)
        overlay = png(explanation.overlay(max_side=1024))
        return service.top(model, explanation.probabilities), overlay

    def attention(
        image: str,
        model: str,
        block: float | None = None,
        head: float | None = None,
        x: float | None = None,
        y: float | None = None,
    ) -> Any:
        """One block's raw attention; with x and y, that of the patch at this pixel."""
        explanation = service[model].explain(
            upload(image),
            method="attention",
            block=-1 if block is None else int(block),
            head=None if head is None else int(head),
            point=None if x is None or y is None else (x, y),
        )
        return png(explanation.overlay(max_side=1024))

    def compare(image: str) -> Any:
        """Every model's answer and time."""
        return [
            {"model": name, "label": answer.label, "score": answer.score, "seconds": seconds}
            for name, answer, _, seconds in service.compare(upload(image))
        ]

    def batch(images: list[str], model: str) -> Any:
        """A CSV for many images or zips, and the files that were skipped."""
        result = service.batch(map(upload, images or ()), model, _untracked, shown=0)
        return csv_file(result.table, download), [each._asdict() for each in result.skipped]

    def tiles(image: str, model: str, side: float | None = None) -> Any:
        """A large image's class map, and each class's share of its area."""
        tiled = service.tiles(upload(image), model, side, _untracked)
        whole = {tiled.answer.label: tiled.answer.score} if tiled.answer else {}
        return png(figure(tiled)), whole or tiled.shares()

    endpoints: list[tuple[Callable[..., Any], list[Any], list[Any]]] = [
        (classify, [file, choice], [facts]),
        (explain, [file, choice, text, methods], [facts, picture]),
        (attention, [file, choice, *numbers], [picture]),
        (compare, [file], [facts]),
        (batch, [files, choice], [download, facts]),
        (tiles, [file, choice, numbers[0]], [picture, facts]),
    ]
    trigger = gr.Button(visible=False)
    for function, inputs, outputs in endpoints:
        trigger.click(plain_errors(function), inputs, outputs, api_name=function.__name__, **QUEUE)
