"""What `optimize` writes: cheaper forms of a model, the first handing unsure images to the next."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor

from hf_vit.console import say
from hf_vit.data.preprocess import Preprocessing
from hf_vit.errors import HfVitError
from hf_vit.features.runtime import Runtime
from hf_vit.heads.task import task_of
from hf_vit.inference.optimized.int8 import has_int8, quantized
from hf_vit.inference.optimized.merging import Merging
from hf_vit.models.base import Encoder, ImageClassifier
from hf_vit.weights.folder import write_json
from hf_vit.weights.load import OPTIMIZED_FILES, identity, read_json, read_tensors

FORMAT_VERSION = 1
PLAN_FILE, TENSORS_FILE = OPTIMIZED_FILES


class Form(NamedTuple):
    """A cheaper way to run an encoder."""

    size: tuple[int, int]
    int8: bool = False
    merging: float = 0.0

    def __str__(self) -> str:
        merging = f" merge {self.merging:.0%}" if self.merging else ""
        return f"{self.size[0]} px{' int8' if self.int8 else ''}{merging}"


@dataclass(eq=False)
class Stage:
    form: Form
    weight: Tensor  # of a head for this form
    bias: Tensor
    margin: float = 0.0  # Images with a smaller margin go on to the next stage.

    def to(self, device: torch.device) -> "Stage":
        return replace(self, weight=self.weight.to(device), bias=self.bias.to(device))


@dataclass
class Cascade:
    model: ImageClassifier
    preprocessing: Preprocessing
    stages: list[Stage]
    int8: Encoder | None  # Where there is none, int8 forms run in floats.

    def encode(self, pixels: Tensor, form: Form) -> Tensor:
        """Pooled features of a uint8 batch."""
        encoder = self.int8 if form.int8 and self.int8 else self.model.encoder
        if pixels.shape[-2:] != form.size:
            encoder = encoder.shrunk(form.size[0] / pixels.shape[-2])
            pixels = pixels if pixels.is_cpu else pixels.float()
            pixels = F.interpolate(pixels, form.size, mode="bicubic", antialias=True)
        merge = Merging(form.merging, encoder.blocks) if form.merging else None
        return encoder(
            self.preprocessing.normalize(pixels), pooled_only=True, merge=merge
        ).pooler_output

    def __call__(self, pixels: Tensor, first: int = 0) -> Tensor:
        stage = self.stages[first]
        features = self.encode(pixels, stage.form)
        with torch.autocast(pixels.device.type, enabled=False):
            logits = F.linear(features.float(), stage.weight, stage.bias)
        if first + 1 < len(self.stages):
            unsure = task_of(self.model.config).margins(logits) < stage.margin
            if unsure.any():
                logits[unsure] = self(pixels[unsure], first + 1)
        return logits


def save_plan(
    folder: Path,
    model: ImageClassifier,
    stages: list[Stage],
    quantization: dict[str, Tensor],
    measured: dict[str, Any],
) -> None:
    tensors = {f"int8.{name}": values for name, values in quantization.items()}
    for index, stage in enumerate(stages):
        tensors |= {f"head.{index}.weight": stage.weight, f"head.{index}.bias": stage.bias}
    save_file({k: t.cpu().contiguous().clone() for k, t in tensors.items()}, folder / TENSORS_FILE)
    plan = [each.form._asdict() | {"margin": each.margin} for each in stages]
    head = {"format_version": FORMAT_VERSION, "model": identity(model)}
    write_json(folder / PLAN_FILE, head | {"stages": plan, "measured": measured})
    shutil.copymode(folder / PLAN_FILE, folder / TENSORS_FILE)


def load_cascade(
    folder: Path, model: ImageClassifier, preprocessing: Preprocessing, runtime: Runtime
) -> Cascade | None:
    """`model` must still be in fp32, as the int8 weights are made from it."""
    if not (folder / PLAN_FILE).exists():
        return None
    plan = read_json(folder / PLAN_FILE)
    if plan["format_version"] > FORMAT_VERSION:
        raise HfVitError(f"{folder / PLAN_FILE} is from a newer hf-vit. Upgrade hf-vit.")
    if plan["model"] != identity(model):
        say(f"{PLAN_FILE} was made for other weights and is not used. Run `hf-vit optimize` again.")
        return None
    tensors = read_tensors(folder / TENSORS_FILE)
    stages = [
        Stage(
            Form(tuple(each["size"]), each["int8"], each["merging"]),
            tensors.pop(f"head.{index}.weight"),
            tensors.pop(f"head.{index}.bias"),
            each["margin"],
        ).to(runtime.device)
        for index, each in enumerate(plan["stages"])
    ]
    quantization = {name.removeprefix("int8."): values for name, values in tensors.items()}
    int8 = (
        quantized(model.encoder, quantization, runtime.dtype)
        if quantization and has_int8(runtime)
        else None
    )
    return Cascade(model, preprocessing, stages, int8)
