"""The page: one image and one model on the left, and five ways to look at them on the right.

Two rules keep every result true to the inputs on screen. A view has a single listener, whose runs
take turns and end with the latest inputs. And that listener never writes to an input.
"""

from collections.abc import Callable, Sequence
from functools import wraps
from pathlib import Path
from typing import Any, NamedTuple

import gradio as gr

from hf_vit.data.files import File
from hf_vit.data.names import distinct_names
from hf_vit.demo import views
from hf_vit.demo.api import QUEUE, add_endpoints, csv_file, plain_errors
from hf_vit.demo.picker import (
    Picked,
    files_picker,
    image_picker,
    picked_file,
    picked_image,
    script,
)
from hf_vit.demo.service import NO_IMAGE, Service
from hf_vit.errors import HfVitError
from hf_vit.inference import maps
from hf_vit.inference.explain.overlays import OPACITY
from hf_vit.inference.tiles import TileMap

TITLE = "<h1>hf-vit</h1><p>What a vision transformer sees in your image, and why.</p>"
ALL_HEADS, PREDICTED = "all", -1
CACHE_SWEEP, CACHE_AGE = 600, 3600  # seconds
PRIVATE: dict[str, Any] = {"api_visibility": "private"}
# For handlers that take no time, and so need not wait behind a model.
AT_ONCE = PRIVATE | {"queue": False, "show_progress": "hidden", "trigger_mode": "always_last"}
SET_OPACITY = "value => { document.body.style.setProperty('--heat-opacity', value) }"
# On a phone the results lie below the inputs.
SHOW_RESULTS = """picked => {
    if (picked.length && innerWidth < 640) document.getElementById('results').scrollIntoView()
}"""
SHOW_TILE = "() => document.getElementById('tile').scrollIntoView({ block: 'nearest' })"

Changes = dict[Any, Any]  # components, and their new values


class Click(NamedTuple):
    """A pixel that was clicked in Look inside. It holds for that image and that model alone."""

    picked: Picked
    model: str
    point: tuple[float, float]


class Mapped(NamedTuple):
    model: str
    tiles: TileMap
    reduction: float  # of the map on the page


class Page:
    def __init__(self, service: Service, examples: Sequence[Path]) -> None:
        self.service, self.examples, names = service, examples, list(service.classifiers)
        gr.HTML(TITLE, elem_id="title")
        # Only the open tab follows the image and the model. The others are empty.
        self.open_tab = gr.Textbox("Classify", visible="hidden")
        tabs = {
            "Classify": self._classify,
            "Look inside": self._look_inside,
            "Compare": self._compare,
            "Batch": self._batch,
            "Large image": self._large_image,
        }
        with gr.Row():
            with gr.Column(scale=1, min_width=280):
                preview = gr.HTML(views.DROP_HERE, elem_id="preview")
                self.image = image_picker(examples)
                self.model = gr.Radio(names, value=names[0], label="Model", elem_id="model")
            with gr.Column(scale=2, min_width=280, elem_id="results"), gr.Tabs():
                for title, fill in tabs.items():
                    with gr.Tab(title) as tab:
                        fill()
                    tab.select(None, None, self.open_tab, js=f"() => {title!r}", **PRIVATE)

        def show(picked: Picked) -> Changes:
            image = picked and self.service.preview(self._file(picked), views.SIDE)
            return {preview: views.preview(image) if image else views.DROP_HERE}

        self._follow(show, [self.image], {preview: ""})
        self.image.change(None, self.image, js=SHOW_RESULTS, **PRIVATE)

    def _file(self, picked: Picked) -> File:
        return picked_image(picked, self.examples)

    def _follow(
        self,
        handler: Callable[..., Changes],
        inputs: list[Any],
        blank: Changes,
        button: gr.Button | None = None,
    ) -> None:
        """Runs `handler` when an input changes, or `button` is pressed.

        Any output that it does not give turns `blank`. A fault shows in the first output.
        """
        first = next(iter(blank))

        @wraps(handler)
        def guarded(*values: Any) -> Changes:
            try:
                return blank | handler(*values)
            except HfVitError as error:
                return blank | {first: views.note(str(error), is_error=str(error) != NO_IMAGE)}

        triggers = [each.change for each in inputs] + ([button.click] if button else [])
        gr.on(
            triggers,
            guarded,
            inputs,
            list(blank),
            # Gradio would refuse a class or a block that the model of a moment ago does not have.
            preprocess=False,
            show_progress_on=first,
            trigger_mode="always_last",
            **PRIVATE,
            **QUEUE,
        )

    def _class_choices(self, model: str | None) -> list[tuple[str, int]]:
        names = distinct_names(self.service[model].labels)
        return [("the predicted class", PREDICTED), *((name, n) for n, name in enumerate(names))]

    def _classify(self) -> None:
        view = gr.HTML(
            views.note(NO_IMAGE), js_on_load=script("overlay.js"), elem_id="view", min_height=120
        )
        classes = gr.Label(
            label="Click a class to see its evidence", show_heading=False, elem_id="classes"
        )
        with gr.Row():
            target = gr.Dropdown(
                self._class_choices(None),
                value=PREDICTED,
                label="Evidence for",
                min_width=220,
                elem_id="target",
            )
            choices = [("Evidence", "evidence"), ("Attention rollout", "rollout")]
            method = gr.Radio(choices, value="evidence", label="Overlay")
            opacity = gr.Slider(0, 1, OPACITY, step=0.05, label="Opacity", elem_id="opacity")

        def show(picked: Picked, model: str, chosen: Any, how: str, tab: str) -> Changes:
            if tab != "Classify":
                return {}
            classifier, file = self.service[model], self._file(picked)
            [answer], names = classifier.answers(file), distinct_names(classifier.labels)
            label = chosen if chosen in range(len(names)) else int(answer.probabilities.argmax())
            explanation = classifier.explain(file, label, how)
            top = self.service.top(model, answer.probabilities)
            return {
                view: views.answer(model, file.name, answer) + views.side_by_side(explanation, how),
                classes: {names[row["id"]]: row["score"] for row in top},
            }

        def pick(model: str, click: gr.SelectData) -> tuple[int, str]:
            return dict(self._class_choices(model)).get(click.value, PREDICTED), "evidence"

        def offer_classes(model: str) -> Any:
            return gr.update(choices=self._class_choices(model), value=PREDICTED)

        inputs = [self.image, self.model, target, method, self.open_tab]
        self._follow(show, inputs, {view: "", classes: None})
        classes.select(pick, self.model, [target, method], **AT_ONCE)
        self.model.change(offer_classes, self.model, target, **AT_ONCE)
        self.image.change(None, None, target, js=f"() => {PREDICTED}", **PRIVATE)
        opacity.change(None, opacity, js=SET_OPACITY, **PRIVATE)

    def _blocks_and_heads(self, model: str | None) -> tuple[dict[str, Any], dict[str, Any]]:
        """The settings of the two controls."""
        blocks = self.service[model].model.encoder.blocks
        heads = map(str, range(max(block.attn.heads for block in blocks)))
        return (
            {"maximum": max(1, len(blocks) - 1), "value": len(blocks) - 1},
            {"choices": [ALL_HEADS, *heads], "value": ALL_HEADS},
        )

    def _look_inside(self) -> None:
        for_block, for_head = self._blocks_and_heads(None)
        with gr.Row():
            block = gr.Slider(0, step=1, label="Block", scale=3, elem_id="block", **for_block)
            head = gr.Dropdown(label="Head", filterable=False, min_width=90, **for_head)
        view = gr.Image(
            show_label=False,
            interactive=False,
            format="jpeg",
            height=480,
            buttons=["download"],
            elem_id="inside",
        )
        caption, clicked = gr.HTML(elem_id="caption"), gr.State(None)

        def show(
            picked: Picked, model: str, index: Any, which: Any, click: Click | None, tab: str
        ) -> Changes:
            if tab != "Look inside":
                return {}
            file, index = self._file(picked), int(index or 0)
            point = click.point if click and click[:2] == (picked, model) else None
            number = int(which) if str(which).isdecimal() else None
            explanation, point = self.service.attention(file, model, index, number, point)
            classifier = self.service[model]
            title = views.source(model, f"{file.name}, block {index}")
            return {
                caption: title + views.inside_caption(classifier, explanation, index, point),
                view: views.inside(classifier, explanation, index, point),
            }

        def locate(picked: Picked, model: str, click: gr.SelectData) -> Click:
            return Click(picked, model, (click.index[0] / views.SIDE, click.index[1] / views.SIDE))

        def offer_blocks(model: str) -> list[Any]:
            return [gr.update(**settings) for settings in self._blocks_and_heads(model)]

        inputs = [self.image, self.model, block, head, clicked, self.open_tab]
        self._follow(show, inputs, {caption: "", view: None})
        view.select(locate, [self.image, self.model], clicked, **PRIVATE)
        self.model.change(offer_blocks, self.model, [block, head], **AT_ONCE)

    def _compare(self) -> None:
        view = gr.HTML(elem_id="comparison", min_height=120)

        def show(picked: Picked, tab: str) -> Changes:
            if tab != "Compare":
                return {}
            file = self._file(picked)
            return {view: views.comparison(file.name, self.service.compare(file))}

        self._follow(show, [self.image, self.open_tab], {view: ""})

    def _batch(self) -> None:
        files = files_picker()
        with gr.Row():
            start = gr.Button("Classify all", variant="primary")
            download = gr.DownloadButton("Download CSV", interactive=False)
        summary = gr.HTML(elem_id="summary", min_height=60)
        gallery = gr.Gallery(
            show_label=False, columns=4, format="jpeg", interactive=False, visible=False
        )

        def run(
            picked: Picked, model: str, event: gr.EventData, bar: gr.Progress = gr.Progress()
        ) -> Changes:
            if event.target is not start:
                return {}
            result = self.service.batch(map(picked_file, picked), model, _shown_on(bar, "images"))
            return {
                summary: views.batch_summary(model, result),
                gallery: gr.update(value=result.gallery, visible=bool(result.gallery)),
                download: gr.update(value=csv_file(result.table, download), interactive=True),
            }

        blank = {
            summary: "",
            gallery: gr.update(value=None, visible=False),
            download: gr.update(value=None, interactive=False),
        }
        self._follow(run, [files, self.model], blank, start)

    def _large_image(self) -> None:
        side = gr.Number(
            0, label="Tile side, in pixels", info="0 matches the training images", precision=0
        )
        start = gr.Button("Map the image", variant="primary")
        hint = views.note(
            "For a whole slide, a region of one, or an aerial photo. Each tile that is not blank "
            "is classified on its own."
        )
        caption, mapped = gr.HTML(hint, elem_id="map", min_height=60), gr.State(None)
        view = gr.Image(
            show_label=False,
            interactive=False,
            format="jpeg",
            height=520,
            buttons=["download"],
            visible=False,
            elem_id="tiles",
        )
        detail = gr.HTML(js_on_load=script("overlay.js"), elem_id="tile")

        def run(
            picked: Picked,
            model: str,
            pixels: Any,
            event: gr.EventData,
            bar: gr.Progress = gr.Progress(),
        ) -> Changes:
            if event.target is not start:
                return {}
            file = self._file(picked)
            tiles = self.service.tiles(file, model, pixels, _shown_on(bar, "tiles"))
            drawn = maps.overlay(tiles, 2 * views.SIDE)
            return {
                caption: views.source(model, file.name) + views.map_caption(tiles),
                view: gr.update(value=drawn, visible=True),
                mapped: Mapped(model, tiles, tiles.picture.size[0] / drawn.width),
            }

        def show_tile(shown: Mapped | None, click: gr.SelectData) -> str:
            row = shown and shown.tiles.row_at(*(at * shown.reduction for at in click.index))
            if shown is None or row is None:
                return views.note("That place is blank.") if shown else ""
            tile, answer = shown.tiles.tile(row), shown.tiles.answers[row]
            explanation = self.service[shown.model].explain(tile, int(shown.tiles.winners[row]))
            title = views.answer(shown.model, tile.name, answer)
            return title + views.side_by_side(explanation, "evidence")

        blank = {
            caption: hint,
            view: gr.update(value=None, visible=False),
            detail: "",
            mapped: None,
        }
        self._follow(run, [self.image, self.model, side], blank, start)
        shown = view.select(plain_errors(show_tile), mapped, detail, **PRIVATE, **QUEUE)
        shown.then(None, js=SHOW_TILE, **PRIVATE)


def _shown_on(bar: gr.Progress, unit: str) -> Callable[..., Any]:
    def track(items: Any, total: int) -> Any:
        for done, item in enumerate(items):
            if done % 8 == 0:
                bar((done, total), unit=unit)
            yield item

    return track


def build_app(service: Service, examples: Sequence[Path]) -> gr.Blocks:
    cache = (CACHE_SWEEP, CACHE_AGE)
    with gr.Blocks(
        title="hf-vit", fill_width=True, analytics_enabled=False, delete_cache=cache
    ) as app:
        Page(service, examples)
        add_endpoints(service)
    return app.queue(max_size=256)
