"""The page: one image and one model on the left, and five ways to look at them on the right."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import gradio as gr

from hf_vit.data.files import File
from hf_vit.demo import views
from hf_vit.demo.api import QUEUE, add_endpoints, csv_file
from hf_vit.demo.service import NO_IMAGE, Service, upload
from hf_vit.errors import HfVitError
from hf_vit.inference.explain.overlays import OPACITY

TITLE = "<h1>hf-vit</h1><p>What a vision transformer sees in your image, and why.</p>"
ALL_HEADS = "all"
CACHE_SWEEP, CACHE_AGE = 600, 3600  # seconds


def _image(payload: dict[str, Any] | None) -> File:
    return upload((payload or {}).get("path"))


class Page:
    """Handlers return a dict of the components that they change."""

    def __init__(self, service: Service, examples: Sequence[str]) -> None:
        self.service, names = service, list(service.classifiers)
        gr.HTML(TITLE, elem_id="title")
        # Only the open tab follows the image and the model.
        self.open_tab = gr.State("Classify")
        with gr.Row():
            with gr.Column(scale=1, min_width=280):
                self.image = gr.Image(
                    label="Image", type="filepath", image_mode=None, height=260, elem_id="image"
                )
                self.model = gr.Radio(names, value=names[0], label="Model", elem_id="model")
                gr.Examples(
                    list(examples),
                    self.image,
                    cache_examples=False,
                    examples_per_page=12,
                    api_visibility="private",
                )
            with gr.Column(scale=2, min_width=280), gr.Tabs():
                for title, fill in [
                    ("Classify", self._classify),
                    ("Look inside", self._look_inside),
                    ("Compare", self._compare),
                    ("Batch", self._batch),
                    ("Large image", self._large_image),
                ]:
                    with gr.Tab(title) as tab:
                        fill(
                            tab.select(
                                lambda name=title: name,
                                None,
                                self.open_tab,
                                api_visibility="private",
                            )
                        )

    def _on(
        self,
        triggers: Sequence[Callable[..., Any]],
        handler: Callable[..., dict[Any, Any]],
        inputs: list[Any],
        outputs: list[Any],
        blank: dict[Any, Any] | None = None,
    ) -> None:
        """A fault in the input shows in the first output, and the others turn `blank`."""

        @wraps(handler)
        def guarded(*args: Any, **kwargs: Any) -> dict[Any, Any]:
            try:
                return handler(*args, **kwargs)
            except HfVitError as error:
                is_fault = str(error) != NO_IMAGE
                return {outputs[0]: views.note(str(error), is_fault)} | (blank or {})

        for trigger in triggers:
            # Gradio's own decoding would refuse or flatten files that `load_image` reads well.
            trigger(
                guarded,
                inputs,
                outputs,
                preprocess=self.image not in inputs,
                api_visibility="private",
                show_progress_on=outputs[0],
                trigger_mode="always_last",
                **QUEUE,
            )

    def _classify(self, opened: Any) -> None:
        view = gr.HTML(views.note(NO_IMAGE), elem_id="view", min_height=120)
        classes = gr.Label(
            label="Click a class to see its evidence", show_heading=False, elem_id="classes"
        )
        with gr.Row():
            opacity = gr.Slider(0, 1, OPACITY, step=0.05, label="Opacity", elem_id="opacity")
            choices = [("Evidence", "evidence"), ("Attention rollout", "rollout")]
            method = gr.Radio(choices, value="evidence", label="Overlay")
        script = "value => { document.body.style.setProperty('--heat-opacity', value) }"
        opacity.change(None, opacity, js=script, api_visibility="private")
        shown = gr.State([])

        def verdict(image: Any, model: str) -> str:
            return views.verdict(self.service.verdict(_image(image), model))

        def show(image: Any, model: str, method_name: str, tab: str) -> dict[Any, Any]:
            if tab != "Classify":
                return {view: gr.skip()}
            explanation = self.service[model].explain(_image(image), method=method_name)
            top = self.service.top(model, explanation.probabilities)
            labels = [row["label"] for row in top]
            # ImageNet has two classes called "crane".
            scores = {
                row["label"] + f" ({row['id']})" * (labels.count(row["label"]) > 1): row["score"]
                for row in top
            }
            ids = [row["id"] for row in top]
            page = verdict(image, model) + views.side_by_side(explanation, method_name)
            return {view: page, classes: scores, shown: ids}

        def pick(image: Any, model: str, ids: list[int], click: gr.SelectData) -> dict[Any, Any]:
            explanation = self.service[model].explain(_image(image), ids[click.index])
            page = verdict(image, model) + views.side_by_side(explanation, "evidence")
            return {view: page, method: "evidence"}

        triggers = [self.image.change, self.model.change, method.input, opened.then]
        inputs = [self.image, self.model, method, self.open_tab]
        self._on(triggers, show, inputs, [view, classes, shown], {classes: None})
        self._on([classes.select], pick, [self.image, self.model, shown], [view, method])

    def _look_inside(self, opened: Any) -> None:
        with gr.Row():
            depth = len(self.service[None].model.encoder.blocks)
            block = gr.Slider(0, max(1, depth - 1), depth - 1, step=1, label="Block", scale=3)
            head = gr.Dropdown([ALL_HEADS], label="Head", filterable=False, min_width=90)
        view = gr.Image(
            show_label=False,
            interactive=False,
            format="jpeg",
            height=480,
            buttons=[],
            elem_id="inside",
        )
        caption, point, scale = gr.HTML(), gr.State(None), gr.State(1.0)

        def show(
            image: Any, model: str, index: Any, which: Any, at: Any, tab: str
        ) -> dict[Any, Any]:
            if tab != "Look inside":
                return {caption: gr.skip()}
            classifier = self.service[model]
            blocks = classifier.model.encoder.blocks
            index = min(int(index or 0), len(blocks) - 1)
            heads = [str(n) for n in range(blocks[index].attn.heads)]
            number = int(which) if which in heads else None
            explanation = classifier.explain(
                _image(image), method="attention", block=index, head=number, point=at
            )
            text = "Where the patch in the green frame looks."
            text = (
                text
                if at
                else "What the model's summary looks at. Click a patch to see where it looks."
            )
            grid = classifier.model.encoder.grids(*classifier.preprocessing.size)[index]
            if classifier.model.encoder.groups(index, grid).any():
                text += " Blue lines are the windows that attention stays within."
            return {
                caption: views.legend("attention", explanation) + views.note(text),
                view: views.inside(classifier, explanation, index, at),
                block: gr.update(maximum=max(1, len(blocks) - 1), value=index),
                head: gr.update(
                    choices=[ALL_HEADS, *heads], value=which if which in heads else ALL_HEADS
                ),
                scale: max(explanation.size) / views.SIDE,
            }

        def locate(factor: float, click: gr.SelectData) -> tuple[float, float]:
            return click.index[0] * factor, click.index[1] * factor

        clicked = view.select(locate, scale, point, api_visibility="private")
        cleared = gr.on(
            [self.image.change, self.model.change],
            lambda: None,
            None,
            point,
            api_visibility="private",
        )
        triggers = [cleared.then, clicked.then, block.input, head.input, opened.then]
        inputs = [self.image, self.model, block, head, point, self.open_tab]
        self._on(triggers, show, inputs, [caption, view, block, head, scale])

    def _compare(self, opened: Any) -> None:
        view = gr.HTML(elem_id="comparison", min_height=120)

        def show(image: Any, tab: str) -> dict[Any, Any]:
            if tab != "Compare":
                return {view: gr.skip()}
            return {view: views.comparison(self.service.compare(_image(image)))}

        self._on([self.image.change, opened.then], show, [self.image, self.open_tab], [view])

    def _batch(self, opened: Any) -> None:
        files = gr.File(label="Images or a zip", file_count="multiple", height=160, elem_id="files")
        with gr.Row():
            start = gr.Button("Classify all", variant="primary")
            download = gr.DownloadButton("Download CSV", interactive=False)
        summary = gr.HTML(elem_id="summary", min_height=60)
        gallery = gr.Gallery(
            show_label=False, columns=4, format="jpeg", interactive=False, visible=False
        )

        def run(
            paths: list[str] | None, model: str, bar: gr.Progress = gr.Progress()
        ) -> dict[Any, Any]:
            result = self.service.batch(paths, model, _shown_on(bar, "images"))
            return {
                summary: views.batch_summary(result),
                gallery: gr.update(value=result.gallery, visible=bool(result.gallery)),
                download: gr.update(value=csv_file(result.table, download), interactive=True),
            }

        blank = {gallery: gr.update(visible=False), download: gr.update(interactive=False)}
        self._on([start.click], run, [files, self.model], [summary, gallery, download], blank)

    def _large_image(self, opened: Any) -> None:
        with gr.Row(equal_height=True):
            size = self.service[None].preprocessing.size[0]
            side = gr.Number(size, label="Tile side, in pixels", precision=0, step=8)
            start = gr.Button("Map the image", variant="primary")
        hint = "For a slide region or an aerial photo. Each tile is classified on its own, so "
        hint += "make it show as much as one training image did."
        view = gr.HTML(views.note(hint), elem_id="map", min_height=120)

        def run(
            image: Any, model: str, pixels: Any, bar: gr.Progress = gr.Progress()
        ) -> dict[Any, Any]:
            tiles = self.service.tiles(_image(image), model, pixels, _shown_on(bar, "tiles"))
            return {view: views.class_map(tiles)}

        self._on([start.click], run, [self.image, self.model, side], [view])


def _shown_on(bar: gr.Progress, unit: str) -> Callable[..., Any]:
    def track(items: Any, total: int) -> Any:
        for done, item in enumerate(items):
            if done % 8 == 0:
                bar((done, total), unit=unit)
            yield item

    return track


def build_app(service: Service, examples: Sequence[str]) -> gr.Blocks:
    cache = (CACHE_SWEEP, CACHE_AGE)
    with gr.Blocks(
        title="hf-vit", fill_width=True, analytics_enabled=False, delete_cache=cache
    ) as app:
        Page(service, examples)
        add_endpoints(service)
    return app.queue(max_size=256)
