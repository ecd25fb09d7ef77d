"""The stage `tune`: the encoder itself, under the Trainer."""

import copy
import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import datasets
import evaluate
import torch
from torch import Tensor, nn
from transformers import TrainingArguments

from hf_vit.console import say
from hf_vit.data.augment import blend
from hf_vit.data.preprocess import Preprocessing, send
from hf_vit.errors import Diverged, needs_extra
from hf_vit.heads.calibration import fit_temperature
from hf_vit.heads.task import Targets
from hf_vit.models.base import Encoder, ImageClassifier
from hf_vit.train.clock import Pace
from hf_vit.train.job import TUNING, Job
from hf_vit.train.options import Options
from hf_vit.train.start import scaled_side
from hf_vit.train.symmetry import FLIPS_CHOSEN, choose_flips
from hf_vit.train.trained import HeldOut, Trained
from hf_vit.train.trainer import ImageTrainer, training_arguments
from hf_vit.train.training_set import TrainingSet
from hf_vit.weights.load import Loaded, assemble, reconfigured

LABEL_SMOOTHING = 0.1
# Adapters start at zero and need larger steps than weights that are already right.
LORA_RATE = 10
# Tuning shrinks no picture below this, and gives more epochs to none that is smaller still.
LEAST_SIDE = 96
# `usual_epochs` are for pictures of this side, and a model of this many weights: a ViT-S.
USUAL_SIDE, SMALL_MODEL = 224, 23_000_000
FEWEST_EPOCHS = 3
# `--minutes` is filled with at most this many epochs, by when the images are learnt by heart.
MOST_EPOCHS = 30


class Accuracy(evaluate.Metric):
    """Defined here because `evaluate.load` would fetch its script from the Hub."""

    def _info(self) -> evaluate.MetricInfo:
        features = datasets.Features({"predictions": datasets.Value("bool")})
        return evaluate.MetricInfo("Share of images with every label right", "", features)

    def _compute(self, predictions: list[bool]) -> dict[str, float]:
        """`predictions` says of each image whether it is right."""
        return {"accuracy": sum(predictions) / len(predictions)}


@dataclass
class Supervised:
    """Cross-entropy, with smoothing and mixup in training."""

    targets: Targets
    smoothing: float
    mixup: float

    def __call__(self, model: nn.Module, pixels: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        targets = self.targets.take(rows)
        wanted = targets.task.smoothed(targets.truth(), self.smoothing if model.training else 0)
        wanted, weights = (send(each, pixels.device) for each in (wanted, targets.weights))
        if model.training and self.mixup:
            share = torch.distributions.Beta(self.mixup, self.mixup).sample().item()
            pixels, wanted, weights = (blend(each, share) for each in (pixels, wanted, weights))
        logits = model(pixel_values=pixels).logits
        return targets.task.loss(logits, wanted, weights), logits


def _tuned_blocks(encoder: Encoder, options: Options) -> int:
    count = round(len(encoder.blocks) * options.tuned_share)
    if options.parameter_limit and not options.lora_rank:
        in_a_block = sum(each.numel() for each in encoder.blocks[-1].parameters())
        count = min(count, options.parameter_limit // in_a_block)
    return max(1, count)


def _make_trainable(model: ImageClassifier, job: Job) -> Any:
    encoder, options = model.encoder, job.options
    depth = len(encoder.blocks)
    frozen = depth - _tuned_blocks(encoder, options)
    if options.lora_rank:
        with needs_extra("lora", "LoRA"):
            from peft import LoraConfig, get_peft_model

        blocks = "|".join(map(str, range(frozen, depth)))
        config = LoraConfig(
            r=options.lora_rank,
            lora_alpha=2 * options.lora_rank,
            target_modules=rf"encoder\.blocks\.({blocks})\.(.*\.)?(attn|mlp)\.(qkv|proj|fc1|fc2)",
            modules_to_save=["head"],
        )
        torch.manual_seed(options.seed)
        return get_peft_model(model, config)
    for name, parameter in encoder.named_parameters():
        parameter.requires_grad_(not frozen or encoder.depth_of(name) > frozen)
    return model


def _training_sizes(
    encoder: Encoder, preprocessing: Preprocessing, options: Options
) -> list[tuple[int, int]]:
    """For each half of the schedule."""
    side = min(preprocessing.size)
    # A further size would be compiled anew.
    if not encoder.bears_resizing or options.trainer.get("torch_compile"):
        return [preprocessing.size] * 2
    sizes = []
    for scale in (options.early_scale, options.late_scale):
        scale = max(scale, LEAST_SIDE / side)
        scaled = scaled_side(encoder, preprocessing, scale)
        sizes.append((scaled, scaled) if scale < 1 else preprocessing.size)
    return sizes


def _epochs(encoder: Encoder, preprocessing: Preprocessing, options: Options) -> float:
    """Where `--epochs` is not given."""
    if options.minutes is not None:
        return MOST_EPOCHS
    usual = options.usual_epochs
    # A larger model learns in fewer steps, and each costs more.
    for_its_size = usual * math.sqrt(SMALL_MODEL / max(SMALL_MODEL, encoder.num_parameters()))
    # Smaller pictures make cheaper steps, so they get more.
    cheaper = max(1, USUAL_SIDE / max(LEAST_SIDE, *preprocessing.size))
    return max(1, round(max(for_its_size, min(usual, FEWEST_EPOCHS)) * cheaper))


def _pace(job: Job) -> Pace:
    seconds = None if job.clock.minutes is None else max(1, job.clock.seconds_to_tune())
    has_a_length = job.options.trainer.keys() & {"num_train_epochs", "max_steps"}
    return Pace(seconds, None if has_a_length else job.options.patience)


def _rate_factor(encoder: Encoder, options: Options, name: str) -> float:
    """A parameter's learning rate, as a share of the top block's: layer-wise decay."""
    _, is_in_encoder, own_name = name.partition("encoder.")
    if not is_in_encoder:
        return options.head_rate
    blocks_above = len(encoder.blocks) - encoder.depth_of(own_name)
    return options.layer_decay**blocks_above * (LORA_RATE if "lora_" in name else 1)


def _shorten_to_limit(arguments: TrainingArguments, images: int, limit: int | None) -> None:
    """`max_steps` overrules the epochs, and so this too."""
    batch = (
        arguments.train_batch_size * arguments.world_size * arguments.gradient_accumulation_steps
    )
    steps = arguments.num_train_epochs * images / batch
    if limit and steps > limit and arguments.max_steps <= 0:
        arguments.num_train_epochs *= limit / steps
        say(f"Tuning is shortened to {limit:,} steps. For all of them, add --step-limit none.")


def tune_encoder(job: Job, base: Loaded, start: ImageClassifier, data: TrainingSet) -> Trained:
    """`start` is the base's encoder with a head."""
    options, model, preprocessing = job.options, copy.deepcopy(start), base.preprocessing
    flips: str = options.flips
    if flips == "auto":
        flips = job.on_first(lambda: choose_flips(job, base, data.train))
        say(FLIPS_CHOSEN[flips])
    encoder, validation = model.encoder, data.targets(data.validation)
    settings: dict[str, Any] = {"eval_strategy": "epoch" if data.validation else "no"}
    settings |= {"num_train_epochs": _epochs(encoder, preprocessing, options)} | options.trainer
    smoothing = settings.pop("label_smoothing_factor", LABEL_SMOOTHING)
    arguments = training_arguments(job, TUNING, len(data.train), **settings)
    if options.minutes is None:
        _shorten_to_limit(arguments, len(data.train), options.step_limit)
    _scale_head(model, options.starting_head)

    metric = Accuracy(keep_in_memory=True, cache_dir=str(job.work / "metric"))
    logits = torch.zeros(len(data.validation), len(data.labels))
    measured_at = None

    def measure(result: Any) -> dict[str, float]:
        nonlocal measured_at
        measured_at = trainer.state.global_step
        logits[result.label_ids - len(data.train)] = torch.from_numpy(result.predictions).float()
        return metric.compute(predictions=validation.are_right(logits).tolist())

    trainer = ImageTrainer(
        job,
        "Fine-tuning" if options.pretrained else "Training",
        preprocessing,
        Supervised(data.targets(data.train + data.validation), smoothing, options.mixup),
        partial(_rate_factor, encoder, options),
        data.train,
        data.validation,
        flips,
        _training_sizes(encoder, preprocessing, options),
        _pace(job),
        model=_make_trainable(model, job),
        args=arguments,
        compute_metrics=measure,
    )
    trainer.train_or_resume()
    is_outdated = measured_at != trainer.state.global_step or arguments.load_best_model_at_end
    if data.validation and is_outdated:
        trainer.evaluate()
    tuned = assemble(reconfigured(start.config, partly_new=False), trainer.trained_tensors())
    if not (logits.isfinite().all() and all(p.isfinite().all() for p in tuned.parameters())):
        raise Diverged("The weights are not finite after training. Lower --learning-rate.")
    factor = fit_temperature(logits, validation).factor
    _scale_head(tuned, factor)
    facts = {
        "trained": _what_was_tuned(encoder, options),
        "epochs": round(trainer.state.epoch, 2),
        "flips": flips,
        "learning_rate": arguments.learning_rate,
        "batch_size": trainer.get_total_train_batch_size(arguments),
    }
    held_out = HeldOut(data.validation, logits * factor, "validation")
    return Trained(
        tuned, data.train, held_out, facts, data.train, _curves(trainer.state.log_history)
    )


def _what_was_tuned(encoder: Encoder, options: Options) -> str:
    tuned, depth = _tuned_blocks(encoder, options), len(encoder.blocks)
    what = "all weights" if tuned == depth else f"the top {tuned} of {depth} blocks"
    return f"LoRA of rank {options.lora_rank} on {what}" if options.lora_rank else what


@torch.no_grad()
def _scale_head(model: ImageClassifier, factor: float) -> None:
    for parameter in model.head.parameters():
        parameter.mul_(factor)


def _curves(history: list[dict[str, float]]) -> list[dict[str, Any]]:
    def line(key: str) -> list[tuple[float, float]]:
        points = {round(log["epoch"], 3): log[key] for log in history if key in log}
        return [(epoch, value) for epoch, value in points.items() if math.isfinite(value)]

    charts = {
        "Loss": {"training, smoothed labels": line("loss"), "validation": line("eval_loss")},
        "Accuracy": {"validation": line("eval_accuracy")},
    }
    return [
        {"x": "Epoch", "y": title, "lines": lines}
        for title, lines in charts.items()
        if any(lines.values())
    ]
