"""The second stage: the encoder itself, under the Trainer."""

import copy
import math
from dataclasses import dataclass
from typing import Any

import datasets
import evaluate
import torch
from torch import Tensor, nn

from hf_vit.data.augment import blend
from hf_vit.data.preprocess import Preprocessing, send
from hf_vit.errors import needs_extra
from hf_vit.models.base import Encoder, ImageClassifier, classification_loss
from hf_vit.train.head import Targets, calibrate
from hf_vit.train.job import TUNING, Job
from hf_vit.train.options import Options
from hf_vit.train.start import scaled_side
from hf_vit.train.task import Outcome, Task
from hf_vit.train.trainer import Diverged, ImageTrainer, training_arguments
from hf_vit.weights.load import assemble, reconfigured

LABEL_SMOOTHING = 0.1
# Adapters start at zero and need larger steps than weights that are already right.
LORA_RATE = 10
# Without a limit, a large data set would make `balanced` take as long as `full`.
MOST_BALANCED_STEPS = 5_000
# The first half of `full` sees half the pixels, where pictures have enough to spare.
EARLY_SCALE, LEAST_SIDE_TO_SCALE = 0.7, 224


class Accuracy(evaluate.Metric):
    """Defined here because `evaluate.load` would fetch its script from the Hub."""

    def _info(self) -> evaluate.MetricInfo:
        answer = datasets.List(datasets.Value("int32"))
        features = datasets.Features({"predictions": answer, "references": answer})
        return evaluate.MetricInfo("Share of images with every label right", "", features)

    def _compute(self, predictions: list[Any], references: list[Any]) -> dict[str, float]:
        right = sum(said == label for said, label in zip(predictions, references, strict=True))
        return {"accuracy": right / len(references)}


@dataclass
class Supervised:
    """Cross-entropy, with smoothing and mixup in training."""

    targets: Targets
    smoothing: float
    mixup: float

    def __call__(self, model: nn.Module, pixels: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        targets = self.targets.take(rows)
        wanted, weights = (send(each, pixels.device) for each in (targets.dense(), targets.weights))
        if model.training:
            even = 1 / (2 if targets.multi_label else targets.classes)
            wanted = wanted + self.smoothing * (even - wanted)
            if self.mixup:
                share = torch.distributions.Beta(self.mixup, self.mixup).sample().item()
                pixels, wanted, weights = (blend(each, share) for each in (pixels, wanted, weights))
        logits = model(pixel_values=pixels).logits
        return classification_loss(logits, wanted, targets.multi_label, weights), logits


def _make_trainable(model: ImageClassifier, job: Job) -> Any:
    encoder, options = model.encoder, job.options
    depth = len(encoder.blocks)
    frozen = depth - max(1, round(depth * options.tuned_share))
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


def _early_size(
    encoder: Encoder, preprocessing: Preprocessing, options: Options
) -> tuple[int, int]:
    """A size that the user asked for holds throughout, and a second would be compiled anew."""
    is_fixed = {"image_size", "image_scale", "torch_compile"} & options.chosen
    can_shrink = encoder.bears_resizing and min(preprocessing.size) >= LEAST_SIDE_TO_SCALE
    if options.effort == "full" and options.pretrained and can_shrink and not is_fixed:
        side = scaled_side(encoder, preprocessing, EARLY_SCALE)
        return side, side
    return preprocessing.size


def tune(job: Job, start: ImageClassifier, preprocessing: Preprocessing, task: Task) -> Outcome:
    options, model = job.options, copy.deepcopy(start)
    encoder, depth = model.encoder, len(model.encoder.blocks)
    validation = task.targets(task.validation)
    settings: dict[str, Any] = {
        "eval_strategy": "epoch" if task.validation else "no"
    } | options.trainer
    smoothing = settings.pop("label_smoothing_factor", LABEL_SMOOTHING)
    arguments = training_arguments(job, TUNING, len(task.train), **settings)
    steps = arguments.num_train_epochs * len(task.train) / arguments.train_batch_size
    length_chosen = {"num_train_epochs", "max_steps"} & options.chosen
    if options.effort == "balanced" and not length_chosen:
        cap = MOST_BALANCED_STEPS * arguments.world_size * arguments.gradient_accumulation_steps
        arguments.num_train_epochs *= min(1, cap / steps)
    if options.pretrained and smoothing:
        # A calibrated head is surer than smoothed labels allow, and would pull the features apart.
        _scale_head(model, 0.5)

    def rate_of(name: str) -> float:
        below = depth - encoder.depth_of(name.partition("encoder.")[2]) if "encoder." in name else 0
        return options.layer_decay**below * (LORA_RATE if "lora_" in name else 1)

    metric = Accuracy(keep_in_memory=True, cache_dir=str(job.work / "metric"))
    latest: dict[str, Any] = {}

    def measure(result: Any) -> dict[str, float]:
        logits = torch.zeros(len(task.validation), len(task.labels))
        logits[result.label_ids - len(task.train)] = torch.from_numpy(result.predictions).float()
        latest.update(step=trainer.state.global_step, logits=logits)
        said = validation.answers(logits)
        answers = (each.view(len(said), -1).int().tolist() for each in (said, validation.labels))
        return metric.compute(**dict(zip(("predictions", "references"), answers, strict=True)))

    trainer = ImageTrainer(
        job,
        "Fine-tuning" if options.pretrained else "Training",
        preprocessing,
        Supervised(task.targets(task.train + task.validation), smoothing, options.mixup),
        rate_of,
        task.train,
        task.validation,
        _early_size(encoder, preprocessing, options),
        model=_make_trainable(model, job),
        args=arguments,
        compute_metrics=measure,
    )
    trainer.train_or_resume()
    is_current = latest.get("step") == trainer.state.global_step
    if task.validation and (not is_current or arguments.load_best_model_at_end):
        trainer.evaluate()
    logits = latest.get("logits", torch.zeros(0, len(task.labels)))
    tuned = assemble(reconfigured(start.config, partly_new=False), trainer.trained_tensors())
    if not (logits.isfinite().all() and all(p.isfinite().all() for p in tuned.parameters())):
        raise Diverged("The weights are not finite after training. Lower --learning-rate.")
    factor = calibrate(logits, validation)[0]
    _scale_head(tuned, factor)
    tuned_blocks = max(1, round(depth * options.tuned_share))
    what = "all weights" if tuned_blocks == depth else f"the top {tuned_blocks} of {depth} blocks"
    facts = {
        "trained": f"LoRA of rank {options.lora_rank} on {what}" if options.lora_rank else what,
        "epochs": round(trainer.state.epoch, 2),
        "learning_rate": arguments.learning_rate,
        "batch_size": trainer.get_total_train_batch_size(arguments),
    }
    curves = _curves(trainer.state.log_history)
    return Outcome(tuned, task.train, task.validation, logits * factor, "validation", facts, curves)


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
