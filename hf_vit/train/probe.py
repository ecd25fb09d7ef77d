"""A head on a frozen encoder: the first stage of every effort, and the last after tuning."""

from dataclasses import replace
from itertools import compress
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from hf_vit.data.splits import ALWAYS_TRAIN, assign_folds
from hf_vit.models.base import Encoder, ImageClassifier
from hf_vit.train.features import extract_features
from hf_vit.train.head import ROUGH_STEPS, Head, calibrate, choose_head
from hf_vit.train.job import TUNING, Job, complete_checkpoints
from hf_vit.train.task import Outcome, Task
from hf_vit.weights.load import Loaded, assemble, reconfigured

FOLDS = 5


class Probe(NamedTuple):
    outcome: Outcome
    # A head that has not seen the validation images, for tuning to start from and to beat.
    start: ImageClassifier
    validation_logits: Tensor
    error_rate: float


def _readings(encoder: Encoder) -> list[dict[str, Any]]:
    """What a head might read, from least to most.

    Earlier blocks tell textures apart, as in tissue or materials, but mislead when a class has
    only a few examples.
    """
    depth = len(encoder.blocks)
    earlier = sorted({depth * sixth // 6 - 1 for sixth in range(1, 6)} - {-1})
    poolings = [each for each in encoder.config.poolings if "class" in each] or ["mean"]
    readings = [(pooling, list[int]()) for pooling in poolings]
    readings += [(poolings[-1], blocks) for blocks in (earlier[-2:], earlier) if blocks]
    return [{"pooling": pooling, "extra_pooled_blocks": blocks} for pooling, blocks in readings]


def _columns(encoder: Encoder, reading: dict[str, Any]) -> Tensor:
    """Where a reading lies in the features of the fullest one. Blocks are in rising order."""
    config, own = encoder.config, reconfigured(encoder.config, **reading)
    skipped_mean = config.block_widths[-1] if own.pooling != config.pooling else 0
    return torch.arange(own.pooled_size) + config.pooled_size - own.pooled_size - skipped_mean


def _resumed_width(job: Job) -> int | None:
    """Of the head in a checkpoint. A close choice could fall otherwise the second time."""
    for folder in complete_checkpoints(job.work / TUNING)[-1:]:
        for file in folder.glob("*.safetensors"):
            with safe_open(file, "pt") as tensors:
                for name in filter(lambda name: name.endswith("head.weight"), tensors.keys()):
                    return tensors.get_slice(name).get_shape()[1]
    return None


def fit_probe(job: Job, start: Loaded, task: Task) -> Probe:
    readings = _readings(start.encoder)
    encoder = assemble(
        reconfigured(start.encoder.config, **readings[-1]), start.encoder.state_dict()
    )
    features = extract_features(job, replace(start, model=encoder), task.train + task.validation)
    targets, pooled = task.targets(task.pool), len(task.pool)
    width = job.on_first(lambda: _resumed_width(job))
    columns = [_columns(encoder, reading) for reading in readings]
    allowed = [width in (None, len(each)) for each in columns]
    readings, candidates = list(compress(readings, allowed)), list(compress(columns, allowed))

    def fit() -> tuple[int, Head, Head, Tensor, Tensor, Tensor, list[tuple[int, float]]]:
        assert features is not None
        folds = torch.tensor(assign_folds(task.pool, FOLDS, job.options.seed))
        choice = choose_head(features[:pooled], candidates, targets, folds, job.runtime.device)
        factor = calibrate(choice.logits, targets.take(choice.held_out))[0]
        effort, only_train = job.options.effort, torch.arange(pooled) < len(task.train)
        if effort == "full":  # Its head is only a start, and is never kept.
            head = unseen = choice.fit(only_train, ROUGH_STEPS).scaled(factor)
        else:
            head = unseen = choice.fit().scaled(factor)
        if effort == "balanced" and not only_train.all():
            unseen = choice.fit(only_train).scaled(factor)
        validation = unseen(features[len(task.train) :, choice.problem.columns])
        curve = choice.learning_curve(folds) if len(choice.held_out) else []
        logits = choice.logits * factor
        return choice.candidate, head, unseen, choice.held_out, logits, validation, curve

    chosen, head, unseen, rows, logits, validation, curve = job.on_first(fit)
    wrong = ~targets.take(rows).right(logits)
    outcome = Outcome(
        model=task.classifier(encoder, head, **readings[chosen]),
        learnt_from=task.pool,
        held_out=[task.pool[row] for row in rows],
        logits=logits,
        evaluated_on="cross-validation",
        facts={"trained": "a linear head on the frozen encoder"},
    )
    if curve:
        lines = {"the head, on held-out images": curve}
        outcome.curves.append({"x": "Training images", "y": "Accuracy", "lines": lines})
    start_model = task.classifier(encoder, unseen, **readings[chosen])
    return Probe(outcome, start_model, validation, wrong.sum().item() / max(1, len(wrong)))


def refit_head(job: Job, start: Loaded, tuned: Outcome, task: Task) -> Outcome:
    """A head fitted to convergence on plain pictures beats the one that tuning leaves.

    The encoder has seen the training images, so only validation can choose and calibrate.
    """
    encoder, examples = tuned.model.encoder, task.train + task.validation
    features = extract_features(job, replace(start, model=encoder), examples, resume=False)

    def fit() -> tuple[Head, Tensor]:
        assert features is not None
        rows, targets = torch.arange(len(examples)), task.targets(examples)
        folds = torch.where(rows < len(task.train), ALWAYS_TRAIN, 0)
        columns = torch.arange(features.shape[1])
        choice = choose_head(features, [columns], targets, folds, job.runtime.device)
        factor = calibrate(choice.logits, targets.take(choice.held_out))[0]
        return choice.fit(rows < len(task.pool)).scaled(factor), choice.logits * factor

    head, logits = job.on_first(fit)
    return replace(
        tuned, model=task.classifier(encoder, head), learnt_from=task.pool, logits=logits
    )
