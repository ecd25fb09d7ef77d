"""What one would use in hf-vit's place, for breadth.py. Each takes that file's `Case`."""

import time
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

from hf_vit.inference.onnx import Logits


def inspect(case: Any) -> None:
    """Decoding each image, as finding the broken ones takes."""
    for row in datasets.load_dataset("imagefolder", data_dir=case.folder, cache_dir=case.out())[
        "train"
    ]:
        row["image"].load()


def train(case: Any) -> None:
    stock_recipe.main(str(case.table), "1e-4", case.out(), str(case.stock), "3", str(case.side))


def _pipeline(model: Path) -> Any:
    return pipeline("image-classification", str(model), dtype=torch.bfloat16)


def predict(case: Any, model: Path | None = None) -> None:
    _pipeline(model or case.stock)(case.files, batch_size=16)


def explain(case: Any, out: str | None = None) -> None:
    model = AutoModelForImageClassification.from_pretrained(case.stock)
    processor = AutoImageProcessor.from_pretrained(case.stock)
    kinds = torch.nn.LayerNorm, transformers.models.resnet.modeling_resnet.ResNetStage
    layers = [each for each in model.modules() if isinstance(each, kinds)]

    def as_image(x: torch.Tensor) -> torch.Tensor:
        side = int(x.shape[1] ** 0.5)
        return x if x.ndim == 4 else x[:, -side * side :].mT.unflatten(2, (side, side))

    layer = layers[-3 if isinstance(layers[-1], torch.nn.LayerNorm) else -1]
    with GradCAM(Logits(model), [layer], as_image) as cam:
        for number, file in enumerate(case.few):
            image = transformers.image_utils.load_image(str(file))
            cells = cam(processor(image, return_tensors="pt").pixel_values, None)[0]
            heat = np.asarray(Image.fromarray(cells).resize(image.size)).clip(0, 1)
            overlay = show_cam_on_image(np.float32(image) / 255, heat, use_rgb=True)
            if out:
                Image.fromarray(overlay).save(f"{out}/{number}.png", compress_level=1)


def explain_to_files(case: Any) -> None:
    explain(case, case.out())


def export(case: Any) -> None:
    """Stock Swin exports neither with a dynamic batch nor with fused attention."""
    stock = AutoModelForImageClassification.from_pretrained(case.stock, attn_implementation="eager")
    model = Logits(stock).eval()
    torch.onnx.export(model, (torch.zeros(2, 3, case.side, case.side),), f"{case.out()}/m.onnx")


def demo(case: Any) -> float:
    run = _pipeline(case.stock)
    app = gr.Interface(lambda image: run(image), gr.Image(type="pil"), gr.JSON(), api_name="run")
    client = Client(app.launch(prevent_thread_lock=True, quiet=True)[1], verbose=False)
    client.predict(handle_file(case.few[0]), api_name="/run")
    start = time.perf_counter()
    for file in case.few:
        client.predict(handle_file(file), api_name="/run")
    return time.perf_counter() - start
