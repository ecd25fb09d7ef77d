"""Cheaper forms of a model, each handing the images that it is unsure of to the next."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_vit.data.preprocess import Preprocessing
from hf_vit.features.runtime import Runtime
from hf_vit.heads.task import Task
from hf_vit.heads.verdicts import Familiarity
from hf_vit.inference.close_calls import Output
from hf_vit.inference.optimized.int8 import Quantization, quantized, usable_weight_bits
from hf_vit.inference.optimized.merging import Merging
from hf_vit.models.base import Encoder


class Form(NamedTuple):
    """A cheaper way to get an image's features."""

    size: tuple[int, int]
    int8: bool = False
    merging: float = 0.0
    student: bool = False  # whether the encoder is a student's, and not the model's own

    def __str__(self) -> str:
        words = ["student"] * self.student + [f"{self.size[0]} px"] + ["int8"] * self.int8
        return " ".join(words + [f"merge {self.merging:.0%}"] * bool(self.merging))


@dataclass(eq=False)
class Stage:
    form: Form
    weight: Tensor  # of a head for this form
    bias: Tensor
    margin: float = 0.0  # Images with a smaller margin go on to the next stage.
    familiarity: Familiarity | None = None  # of this form's features

    def to(self, device: torch.device) -> "Stage":
        return replace(self, weight=self.weight.to(device), bias=self.bias.to(device))


class Encoders(NamedTuple):
    """The same weights in floats and, where the device can run that, in int8."""

    floats: Encoder
    int8: Encoder | None = None

    @classmethod
    def of(cls, encoder: Encoder, quantization: Quantization, runtime: Runtime) -> "Encoders":
        """`encoder` must still be in fp32. It is moved to the device, and cast."""
        int8 = None
        encoder.eval().requires_grad_(False)
        if quantization.layers and quantization.weight_bits <= usable_weight_bits(runtime):
            int8 = quantized(encoder, quantization, runtime.dtype)
        runtime.place(encoder)
        return cls(encoder, int8)


def features_at(encoder: Encoder, form: Form, inputs: Tensor, own_side: int) -> Tensor:
    """Pooled features of normalized pixels that have the form's size."""
    if form.size[0] != own_side and not form.student:
        encoder = encoder.shrunk(form.size[0] / own_side)
    merge = Merging(form.merging, encoder.blocks) if form.merging else None
    return encoder(inputs, pooled_only=True, merge=merge).pooler_output


@dataclass
class Cascade:
    preprocessing: Preprocessing
    task: Task
    own: Encoders
    student: Encoders | None = None  # It takes the same normalized pixels.
    stages: list[Stage] = field(default_factory=list)
    probability_floor: float | None = None  # as in `Verdicts`; None where it gives none

    def encoders(self, form: Form) -> Encoders:
        return self.student if form.student and self.student else self.own

    @property
    def is_coarse(self) -> bool:
        """Whether a stage rounds to 8 bits or merges tokens, which magnifies any rounding."""
        forms = [stage.form for stage in self.stages]
        return any(form.merging or (form.int8 and self.encoders(form).int8) for form in forms)

    def encode(self, pixels: Tensor, form: Form) -> Tensor:
        """Pooled features of a uint8 batch."""
        floats, int8 = self.encoders(form)
        if pixels.shape[-2:] != form.size:
            pixels = pixels if pixels.is_cpu else pixels.float()
            pixels = F.interpolate(pixels, form.size, mode="bicubic", antialias=True)
        encoder = int8 if form.int8 and int8 else floats
        inputs = self.preprocessing.normalize(pixels)
        return features_at(encoder, form, inputs, self.preprocessing.size[0]).float()

    def __call__(self, pixels: Tensor, first: int = 0) -> Output:
        stage = self.stages[first]
        features = self.encode(pixels, stage.form)
        with torch.autocast(pixels.device.type, enabled=False):
            logits = F.linear(features, stage.weight, stage.bias)
            strangeness = stage.familiarity(features.cpu()) if stage.familiarity else None
        output = Output(logits, None, strangeness)
        if first + 1 < len(self.stages):
            unsure = (self.task.margins(logits) < stage.margin).nonzero()[:, 0].cpu()
            if len(unsure):
                rows = _padded(unsure) if pixels.is_cuda else unsure
                output.put(rows, self(pixels[rows], first + 1))
        return output


def _padded(rows: Tensor) -> Tensor:
    """The last is repeated up to a power of two, since cuDNN plans anew for each batch size."""
    size = 1 << (len(rows) - 1).bit_length()
    return rows[torch.arange(size).clamp(max=len(rows) - 1)]
