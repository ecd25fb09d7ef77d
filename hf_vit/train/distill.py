"""A Linformer from a pretrained ViT: copy the weights, then learn to give the ViT's features."""

import copy
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hf_vit.data.augment import blend
from hf_vit.data.catalog import load_catalog
from hf_vit.data.examples import DataOptions, Example
from hf_vit.data.preprocess import send
from hf_vit.errors import HfVitError
from hf_vit.models.base import Encoder, ImageClassifier
from hf_vit.models.linformer import HFLinformerConfig, SequenceProjection
from hf_vit.models.vit import HFViTConfig
from hf_vit.train.clock import Clock, Pace
from hf_vit.train.job import Job, join_processes, leave_together
from hf_vit.train.options import Options
from hf_vit.train.trainer import ImageTrainer, training_arguments
from hf_vit.weights.folder import claimed, remove_work
from hf_vit.weights.load import Loaded, assemble, load_model
from hf_vit.weights.save import record_of, save_model

PROJECTION_RATE = 0.4
BATCH, LEARNING_RATE = 8, 3e-4
CONVERSION_STEPS, CONVERSION_MINUTES = 2800, 25
# The keys, as a share of the tokens. A model that is only converted gets no tuning to make up for
# what pooling loses, and is meant for larger images, where the same keys pool far more.
# Untrained, ViT-S at 448 px agreed with its teacher on 68% of photos with all, and 55% with 3/4.
KEYS_FOR_TRAINING, KEYS_FOR_CONVERSION = 1 / 3, 1
# In a conversion, this share of the steps has pictures of twice the side, and so a quarter as many.
LARGE_SHARE = 0.75


def untrained_linformer(
    teacher: Loaded, share: float = KEYS_FOR_TRAINING, **shortening: Any
) -> Loaded:
    """The ViT's weights, with projections that start by pooling the tokens to this share."""
    config, encoder = teacher.model.config, teacher.encoder
    if type(config) is not HFViTConfig:
        raise HfVitError("Only a ViT can be turned into a Linformer.")
    if config.positions == "rotary":
        raise HfVitError(
            "A ViT with rotary positions, such as DINOv3, cannot become a Linformer: keys that are "
            "turned by their places cannot be pooled. Start from another ViT."
        )
    side = min(teacher.preprocessing.size)
    grid = config.grid(side, side)
    bands = math.isqrt(max(0, int(grid.tokens * share) - grid.prefix))
    fields = config.to_dict() | {"image_size": side, "k": grid.prefix + max(1, bands) ** 2}
    del fields["model_type"], fields["stock_rounding"]
    config = HFLinformerConfig.from_dict(fields | shortening)
    if config.k < 1:
        raise HfVitError("k must be at least 1.")
    tensors = {n.removeprefix("encoder."): t.clone() for n, t in teacher.model.state_dict().items()}
    if "pos_embed" in tensors:
        tensors["pos_embed"] = encoder.positions(grid).detach().clone()
    for index in range(config.projection_count):
        projection = SequenceProjection(config)
        for name, start in zip(("weight", "bias"), projection.pooling_start(), strict=True):
            tensors[f"projections.{index}.{name}"] = start.expand_as(
                getattr(projection, name)
            ).clone()
    return replace(teacher, model=assemble(config, tensors))


class Imitation:
    """The distance from the teacher's tokens after every second block, and at the end."""

    def __init__(self, job: Job, teacher: Encoder) -> None:
        self.runtime, self.teacher = (
            job.runtime,
            copy.deepcopy(teacher).eval().requires_grad_(False),
        )
        self.teacher.config.stock_rounding = False
        self.runtime.place(self.teacher)

    def __call__(self, model: nn.Module, pixels: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        # Half are blends: the teacher can label any picture, and a few are soon learnt by heart.
        shares = torch.rand(len(pixels), 1, 1, 1).sub(0.5).clamp(min=0)
        pixels = blend(pixels, send(shares, pixels.device))
        with torch.no_grad(), self.runtime.autocast():
            wanted = self.teacher(pixels, output_hidden_states=True)
        got = model(pixel_values=pixels, output_hidden_states=True)

        def distance(ours: Tensor, theirs: Tensor) -> Tensor:
            # A few tokens have huge norms, so each counts by its direction alone.
            return 1 - F.cosine_similarity(ours.float(), theirs.float(), dim=-1)

        pairs = list(zip(got.hidden_states, wanted.hidden_states, strict=True))[2::2]
        blocks = sum(distance(*pair).mean() for pair in pairs) / max(1, len(pairs))
        last = distance(got.last_hidden_state, wanted.last_hidden_state)
        if self.teacher.config.class_token:
            summary = last[:, 0]
        else:
            summary = distance(got.pooler_output, wanted.pooler_output)
        return blocks + last.mean() + summary.mean(), got.pooler_output


class AtTwoSizes(Imitation):
    """For pixels of twice the model's side."""

    def __call__(self, model: nn.Module, pixels: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        is_large = torch.rand(()) < LARGE_SHARE
        pixels = pixels[: math.ceil(len(pixels) / 4)] if is_large else F.avg_pool2d(pixels, 2)
        return super().__call__(model, pixels, rows)


def distill(
    job: Job,
    teacher: Loaded,
    student: Loaded,
    images: list[Example],
    steps: int,
    two_sizes: bool = False,
) -> Loaded:
    """Only attention learns. The MLPs hold most of what the ViT knows, and stay as they are."""
    if not steps:
        return student
    encoder = student.encoder
    for name, parameter in encoder.named_parameters():
        parameter.requires_grad_(any(part in name for part in (".attn.", "norm", "projections.")))
    arguments = training_arguments(
        job,
        "distilling",
        len(images),
        max_steps=steps,
        per_device_train_batch_size=job.options.trainer.get("per_device_train_batch_size", BATCH),
        learning_rate=LEARNING_RATE,
        warmup_steps=0.05,
        weight_decay=0,
    )
    preprocessing, (height, width) = student.preprocessing, student.preprocessing.size
    trainer = ImageTrainer(
        job,
        "Distilling",
        preprocessing.at_size((2 * height, 2 * width)) if two_sizes else preprocessing,
        (AtTwoSizes if two_sizes else Imitation)(job, teacher.encoder),
        lambda name: PROJECTION_RATE if "projections." in name else 1,
        images,
        [],
        # The teacher sees the same picture, so no flip can make a label wrong.
        flips="mirror" if job.options.flips == "auto" else job.options.flips,
        pace=Pace(job.clock.seconds_left()) if two_sizes and job.clock.minutes else None,
        model=encoder,
        args=arguments,
    )
    trainer.train_or_resume()
    tensors = trainer.trained_tensors()
    if isinstance(student.model, ImageClassifier):
        tensors |= student.model.head.state_dict(prefix="head.")
    return replace(student, model=assemble(student.model.config, tensors))


def convert_to_linformer(
    model: str, data: Any, out: Path, overwrite: bool, steps: int | None, k: int | None
) -> None:
    """Labels are not used, and a test split is left alone."""
    with claimed(out, overwrite):
        _convert(model, data, out, steps, k)
    leave_together()


def _convert(model: str, data: Any, out: Path, steps: int | None, k: int | None) -> None:
    minutes = CONVERSION_MINUTES if steps is None else None
    steps = CONVERSION_STEPS if steps is None else steps
    config = {} if k is None else {"k": k}
    options = Options(min_crop=0.4, colour_jitter=0.3, distill_steps=steps, config=config)
    torch.manual_seed(options.seed)
    teacher = load_model(model)
    student = untrained_linformer(teacher, KEYS_FOR_CONVERSION, **options.config)
    catalog = load_catalog(data, DataOptions(label_level="none"), teacher.preprocessing.scaling)
    images = [each for each in catalog.examples + catalog.unlabelled if each.split != "test"]
    if not images:
        raise HfVitError(f"{data} has no images to distil on, outside a test split.")
    job = Job(options, *join_processes(options), out, Clock(minutes))
    job.require_shared_disk()
    job.begin(student, images)
    student = distill(job, teacher, student, images, steps, two_sizes=True)
    job.processes.wait_for_everyone()
    if job.processes.is_main_process:
        save_model(student, out, record_of(teacher))
        remove_work(out)
