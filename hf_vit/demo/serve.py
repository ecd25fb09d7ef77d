"""Starting the app."""

import os
import sys
import tempfile
import webbrowser
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import gradio as gr
from gradio.media import get_image

from hf_vit.console import say
from hf_vit.demo.app import build_app
from hf_vit.demo.http import plain_routes
from hf_vit.demo.service import PRIVATE, PUBLIC, Service
from hf_vit.errors import HfVitError
from hf_vit.inference.classifier import Classifier
from hf_vit.train.earlier import was_trained_here
from hf_vit.weights.folder import EXAMPLES_FOLDER, run_folder

PRETRAINED = (
    "timm/vit_small_patch16_224.augreg_in21k_ft_in1k",
    "microsoft/swin-tiny-patch4-window7-224",
)
STOCK_EXAMPLES = ("cheetah1.jpg", "lion.jpg", "tower.jpg")
LOOPBACK = "127.0.0.1"


def load_models(models: Sequence[str | os.PathLike], **options: Any) -> dict[str, Classifier]:
    """By the last part of each name: visitors have no business with the owner's paths."""
    classifiers: dict[str, Classifier] = {}
    for place, model in enumerate(models, 1):
        name = os.path.basename(os.path.abspath(model))
        name = f"{name} ({place})" if name in classifiers else name
        classifiers[name] = Classifier.from_pretrained(model, **options)
        classifiers[name].loaded.require_head()
    return classifiers


def examples_for(classifiers: Iterable[Classifier], is_private: bool) -> list[Path]:
    """A trained model's own images, for its owner's eyes alone; stock photos for other models."""
    own, wants_stock = list[Path](), False
    for classifier in classifiers:
        if not was_trained_here(classifier.loaded):
            wants_stock = True
        elif is_private and classifier.folder:
            own += sorted((run_folder(classifier.folder) / EXAMPLES_FOLDER).glob("*.png"))
    return own or [Path(get_image(name)) for name in STOCK_EXAMPLES if wants_stock]


def launch(
    classifiers: dict[str, Classifier],
    host: str | None = LOOPBACK,
    port: int | None = None,
    share: bool = False,
) -> gr.Blocks:
    """Returns once the app is listening. With no `host`, Gradio's environment decides."""
    is_private = host == LOOPBACK and not share
    service = Service(classifiers, PRIVATE if is_private else PUBLIC)
    app = build_app(service, examples_for(classifiers.values(), is_private))
    app.launch(
        server_name=host,
        server_port=port,
        share=share,
        app_kwargs={"routes": plain_routes(service)},
        max_file_size=f"{service.limits.upload_mb}mb",
        state_session_capacity=200,
        enable_monitoring=False,
        run_history=False,
        ssr_mode=False,
        footer_links=["api"],
        theme=gr.themes.Default(primary_hue="orange", neutral_hue="zinc").set(
            body_text_color_subdued="*neutral_500", body_text_color_subdued_dark="*neutral_400"
        ),
        css_paths=Path(__file__).with_name("style.css"),
        prevent_thread_lock=True,
        quiet=True,
    )
    return app


def _run(
    classifiers: dict[str, Classifier], host: str | None, port: int | None, share: bool
) -> None:
    # Gradio serves whatever is in its temporary folder, which by default all its apps share.
    with tempfile.TemporaryDirectory(prefix="hf-vit-demo-") as folder:
        os.environ["GRADIO_TEMP_DIR"] = folder
        app = launch(classifiers, host, port, share)
        print(f"The demo is at {app.local_url} (Ctrl+C stops it)", flush=True)
        if share:
            link = app.share_url
            print(
                f"Anyone can use it at {link}" if link else "No public link could be made.",
                flush=True,
            )
        if sys.stdout.isatty():
            webbrowser.open(str(app.local_url))
        app.block_thread()


def serve(
    models: Sequence[str | os.PathLike] = (),
    host: str | None = LOOPBACK,
    port: int | None = None,
    share: bool = False,
    **options: Any,
) -> None:
    """Until interrupted. `options` are those of `Classifier`."""
    _run(load_models(models or PRETRAINED, **options), host, port, share)


def serve_trained(model: Path, port: int | None) -> None:
    """A model beside a pretrained one."""
    classifiers = load_models([model])
    try:
        classifiers |= load_models(PRETRAINED[:1])
    except HfVitError as error:
        say(f"Showing your model alone: {error}")
    _run(classifiers, LOOPBACK, port, share=False)
