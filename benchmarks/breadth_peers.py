"""What one would use in hf-vit's place, for breadth.py. Each takes that file's `Case`."""

import time
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import gradio as gr
import httpx
import numpy as np
import onnxruntime
import onnxscript  # noqa: F401  (so that no fork has to import it)
import openslide
import probe_peer
import stock_recipe
import torch
import transformers
from gradio_client import Client, handle_file
from PIL import Image
from pytorch_grad_cam import GradCAM
from pytorch_grad_cam.utils.image import show_cam_on_image
from transformers import AutoImageProcessor, AutoModelForImageClassification, pipeline

from hf_vit.features.runtime import Runtime

SLIDE_TILE = 224


class Told(NamedTuple):
    """What a run says of itself."""

    seconds: float | None = None  # if only a part of it counts
    accuracy: float | None = None


def timed(run: Callable[[Any], Any], items: list[Any]) -> Told:
    """After a first call."""
    run(items[0])
    start = time.perf_counter()
    for item in items:
        run(item)
    return Told(time.perf_counter() - start)


class Logits(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixel_values: torch.Tensor) -> torch.Tensor:
        return self.model(pixel_values).logits


def inspect(case: Any) -> None:
    """Decoding each image, as finding the broken ones takes."""
    for row in datasets.load_dataset("imagefolder", data_dir=case.folder, cache_dir=case.out())[
        "train"
    ]:
        row["image"].load()


def tune(case: Any) -> Told:
    words = case.table, 1e-4, case.out(), case.stock, case.epochs, case.side
    return Told(accuracy=stock_recipe.main(*map(str, words)))


def probe(case: Any) -> Told:
    return Told(accuracy=probe_peer.main(*map(str, (case.table, 0, case.stock, case.side))))


def _pipeline(model: Path) -> Any:
    dtype = Runtime.choose().dtype
    return pipeline("image-classification", str(model), dtype=dtype, trust_remote_code=True)


def predict(case: Any, model: Path | None = None) -> None:
    _pipeline(model or case.stock)(case.files, batch_size=16)


def embed(case: Any) -> None:
    dtype = Runtime.choose().dtype
    run = pipeline("image-feature-extraction", str(case.stock), dtype=dtype)
    [each[0, 0] for each in run(case.files, batch_size=16, return_tensors=True)]


def _grad_cam(case: Any) -> Callable[[Any], Image.Image]:
    model = AutoModelForImageClassification.from_pretrained(case.stock)
    processor = AutoImageProcessor.from_pretrained(case.stock)
    kinds = torch.nn.LayerNorm, transformers.models.resnet.modeling_resnet.ResNetStage
    layers = [each for each in model.modules() if isinstance(each, kinds)]

    def as_image(x: torch.Tensor) -> torch.Tensor:
        side = int(x.shape[1] ** 0.5)
        return x if x.ndim == 4 else x[:, -side * side :].mT.unflatten(2, (side, side))

    layer = layers[-3 if isinstance(layers[-1], torch.nn.LayerNorm) else -1]
    cam = GradCAM(Logits(model), [layer], as_image)

    def overlay(image: Image.Image) -> Image.Image:
        cells = cam(processor(image, return_tensors="pt").pixel_values, None)[0]
        heat = np.asarray(Image.fromarray(cells).resize(image.size)).clip(0, 1)
        return Image.fromarray(show_cam_on_image(np.float32(image) / 255, heat, use_rgb=True))

    return overlay


def explain(case: Any, out: str | None = None) -> None:
    overlay = _grad_cam(case)
    for number, file in enumerate(case.few):
        picture = overlay(transformers.image_utils.load_image(str(file)))
        if out:
            picture.save(f"{out}/{number}.png", compress_level=1)


def explain_to_files(case: Any) -> None:
    explain(case, case.out())


def export(case: Any) -> str:
    """With a dynamic batch, as ours has. Stock Swin does not export with fused attention."""
    stock = AutoModelForImageClassification.from_pretrained(case.stock, attn_implementation="eager")
    pixels, file = torch.zeros(2, 3, case.side, case.side), f"{case.out()}/m.onnx"
    torch.onnx.export(Logits(stock).eval(), (pixels,), file, dynamic_shapes=({0: "batch"},))
    return file


def run_onnx(case: Any) -> Told:
    session = onnxruntime.InferenceSession(export(case))
    processor = AutoImageProcessor.from_pretrained(case.stock)

    def answer(file: str) -> Any:
        pixels = processor(Image.open(file), return_tensors="np").pixel_values
        return session.run(None, {"pixel_values": pixels})

    return timed(answer, case.files)


def tiles(case: Any) -> None:
    """Every tile that is not white, from OpenSlide into a batched pipeline."""
    slide, side = openslide.OpenSlide(case.slide), SLIDE_TILE
    corners = product(*(range(0, length, side) for length in slide.dimensions))
    read = (slide.read_region(corner, 0, (side, side)).convert("RGB") for corner in corners)
    list(_pipeline(case.stock)((t for t in read if np.asarray(t).mean() < 240), batch_size=16))


def demo(case: Any, name: str) -> Told:
    """A plain Gradio app with the same endpoint."""
    run, overlay = _pipeline(case.stock), _grad_cam(case) if name == "explain" else None

    def explained(image: Image.Image) -> Any:
        image.thumbnail((1024, 1024))  # as ours does
        return run(image), overlay(image)

    function, given, shown = {
        "classify": (lambda image: run(image), gr.Image(type="pil"), gr.JSON()),
        "explain": (explained, gr.Image(type="pil"), [gr.JSON(), gr.Image(format="png")]),
        "batch": (
            lambda files: run([*map(str, files)], batch_size=16),
            gr.File(file_count="multiple"),
            gr.JSON(),
        ),
    }[name]
    app = gr.Interface(function, given, shown, api_name=name)
    return requests(app.launch(prevent_thread_lock=True, quiet=True)[1], case, name)


def requests(url: str, case: Any, name: str) -> Told:
    # Checking certificates would load them all for each upload, even over plain HTTP.
    client = Client(url, verbose=False, ssl_verify=False)
    call = partial(client.predict, api_name=f"/{name}")
    if name != "batch":
        return timed(call, [handle_file(file) for file in case.few])
    uploads = [handle_file(file) for file in case.files[:2000]]
    call(uploads[:1])
    start = time.perf_counter()
    call(uploads)
    return Told(time.perf_counter() - start)


def posts(url: str, case: Any) -> Told:
    with httpx.Client(base_url=url, timeout=120) as client:

        def post(file: Path) -> None:
            client.post("/classify", files={"image": file.read_bytes()}).raise_for_status()

        return timed(post, case.few)
