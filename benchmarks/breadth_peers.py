"""What one would use in hf-vit's place, for breadth.py. Each takes that file's `Case`."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import datasets
import gradio as gr
import numpy as np
import onnxscript  # noqa: F401  (so that no fork has to import it)
import stock_recipe
import torch
import transformers
from gradio_client import Client, handle_file
from PIL import Image
from pytorch_grad_cam import GradCAM
from pytorch_grad_cam.utils.image import show_cam_on_image
from transformers import AutoImageProcessor, AutoModelForImageClassification, pipeline

from hf_vit.features.runtime import Runtime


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


def train(case: Any) -> None:
    words = case.table, 1e-4, case.out(), case.stock, case.epochs, case.side
    stock_recipe.main(*map(str, words))


def _pipeline(model: Path) -> Any:
    dtype = Runtime.choose().dtype
    return pipeline("image-classification", str(model), dtype=dtype, trust_remote_code=True)


def predict(case: Any, model: Path | None = None) -> None:
    _pipeline(model or case.stock)(case.files, batch_size=16)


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


def export(case: Any) -> None:
    """With a dynamic batch, as ours has. Stock Swin does not export with fused attention."""
    stock = AutoModelForImageClassification.from_pretrained(case.stock, attn_implementation="eager")
    pixels, file = torch.zeros(2, 3, case.side, case.side), f"{case.out()}/m.onnx"
    torch.onnx.export(Logits(stock).eval(), (pixels,), file, dynamic_shapes=({0: "batch"},))


def demo(case: Any, name: str) -> float:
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


def requests(url: str, case: Any, name: str) -> float:
    """The seconds that an endpoint takes, after a first request."""
    # Checking certificates would load them all for each upload, even over plain HTTP.
    client = Client(url, verbose=False, ssl_verify=False)
    uploads = [handle_file(file) for file in (case.files[:2000] if name == "batch" else case.few)]
    client.predict(uploads[:1] if name == "batch" else uploads[0], api_name=f"/{name}")
    start = time.perf_counter()
    for upload in [uploads] if name == "batch" else uploads:
        client.predict(upload, api_name=f"/{name}")
    return time.perf_counter() - start
