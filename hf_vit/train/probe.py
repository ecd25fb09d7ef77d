"""A head on a frozen encoder: the first stage of every effort, and a late one after tuning."""

from dataclasses import replace
from typing import NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from hf_vit.console import say
from hf_vit.data.preprocess import Preprocessing
from hf_vit.data.splits import ALWAYS_TRAIN, assign_folds, unit_numbers
from hf_vit.features.store import Features
from hf_vit.heads.class_names import probe_from_names
from hf_vit.heads.continuing import continue_probe
from hf_vit.heads.linear_probe import ROUGH_STEPS, Head
from hf_vit.heads.selection import Selection, select_probe
from hf_vit.heads.task import Targets
from hf_vit.models.base import Encoder, ImageClassifier
from hf_vit.train.earlier import Earlier
from hf_vit.train.features import ReadOut, candidate_read_outs, features_of
from hf_vit.train.job import TUNING, Job, complete_checkpoints
from hf_vit.train.trained import HeldOut, Trained
from hf_vit.train.training_set import TrainingSet
from hf_vit.weights.load import Loaded
from hf_vit.weights.text_tower import has_text_tower, name_directions


class Probed(NamedTuple):
    trained: Trained
    # With a head that has not seen the validation images, for tuning to start from and to beat.
    to_tune: ImageClassifier
    validation_logits: Tensor


class _Fit(NamedTuple):
    """What the first process works out and sends to the others."""

    read_out: ReadOut
    head: Head
    head_without_validation: Head
    held_out: Tensor  # rows of the pool
    held_out_logits: Tensor
    held_out_folds: list[int]
    validation_logits: Tensor
    learning_curve: list[tuple[int, float]]


def fit_probe(job: Job, base: Loaded, data: TrainingSet, earlier: Earlier) -> Probed:
    encoder = base.encoder
    features = features_of(job, encoder, base.preprocessing, data.train + data.validation)
    fit = job.on_first(lambda: _fit(job, base, features, data, earlier))
    held_out = [data.pool[row] for row in fit.held_out]
    trained = Trained(
        model=data.classifier(encoder, fit.head, **fit.read_out._asdict()),
        learnt_from=data.pool,
        held_out=HeldOut(held_out, fit.held_out_logits, "cross-validation", fit.held_out_folds),
        facts={"trained": "a linear head on the frozen encoder"},
    )
    if fit.learning_curve:
        lines = {"the head, on held-out images": fit.learning_curve}
        trained.curves.append({"x": "Training images", "y": "Accuracy", "lines": lines})
    to_tune = trained.model
    if "tune" in job.options.stages:
        to_tune = data.classifier(encoder, fit.head_without_validation, **fit.read_out._asdict())
    return Probed(trained, to_tune, fit.validation_logits)


def _fit(
    job: Job, base: Loaded, features: Features | None, data: TrainingSet, earlier: Earlier
) -> _Fit:
    assert features is not None
    pool, targets = features.subset(slice(len(data.pool))), data.targets(data.pool)
    folds = torch.tensor(assign_folds(data.pool, job.options.folds, job.options.seed, earlier.seen))
    read_out, selection = _select(job, base, pool, targets, folds, data, earlier)
    stages, is_training = job.options.stages, torch.arange(len(pool)) < len(data.train)
    if "tune" not in stages:
        head = without_validation = selection.fit()
    elif "stop-if-enough" in stages or "keep-better" in stages:  # This head may yet be the result.
        head = selection.fit()
        without_validation = head if is_training.all() else selection.fit(is_training)
    else:  # It is only where tuning starts.
        head = without_validation = selection.fit(is_training, ROUGH_STEPS)
    validation = features.subset(slice(len(data.train), None)).read_out(read_out.parts)
    held_out, logits = selection.predict_held_out(folds, torch.tensor(unit_numbers(data.pool)))
    return _Fit(
        read_out,
        head,
        without_validation,
        held_out,
        logits,
        folds[held_out].tolist(),
        without_validation(validation),
        selection.learning_curve(folds) if len(selection.held_out) else [],
    )


def _select(
    job: Job,
    base: Loaded,
    pool: Features,
    targets: Targets,
    folds: Tensor,
    data: TrainingSet,
    earlier: Earlier,
) -> tuple[ReadOut, Selection]:
    """The head starts from an earlier head, from the classes' names, or from nothing."""
    config, device = base.encoder.config, job.runtime.device
    as_it_is = ReadOut(config.pooling, list(config.extra_pooled_blocks))
    features = pool.read_out(as_it_is.parts)
    if earlier.head is not None:
        statistics = earlier.verdicts.statistics if earlier.verdicts else None
        return as_it_is, continue_probe(earlier.head, statistics, features, targets, folds, device)
    if data.has_few_images and data.task.is_exclusive and has_text_tower(base):
        dtype = job.runtime.dtype if device.type == "cpu" else torch.float32
        if (directions := name_directions(base, data.labels, dtype)) is not None:
            say("With so few images, the head starts from what the base knows of the class names.")
            return as_it_is, probe_from_names(directions, features, targets, folds, device)
    read_outs = _still_possible(candidate_read_outs(base.encoder), base.encoder, job)
    candidates = [pool.read_out(each.parts) for each in read_outs]
    selection = select_probe(candidates, targets, folds, device)
    return read_outs[selection.read_out], selection


def _still_possible(read_outs: list[ReadOut], encoder: Encoder, job: Job) -> list[ReadOut]:
    """A resumed run has its checkpoint's: a close choice could fall otherwise the second time."""
    widths = encoder.config.block_widths
    for folder in complete_checkpoints(job.work / TUNING)[-1:]:
        for file in folder.glob("*.safetensors"):
            with safe_open(file, "pt") as tensors:
                for name in filter(lambda name: name.endswith("head.weight"), tensors.keys()):
                    width = tensors.get_slice(name).get_shape()[1]
                    return [r for r in read_outs if sum(widths[p.block] for p in r.parts) == width]
    return read_outs


def refit_head(
    job: Job, tuned: Trained, preprocessing: Preprocessing, data: TrainingSet
) -> Trained:
    """A head fitted to convergence on plain pictures beats the one that tuning leaves.

    The encoder has seen the training images, so only validation can choose and calibrate.
    """
    encoder, examples = tuned.model.encoder, data.train + data.validation
    features = features_of(job, encoder, preprocessing, examples)

    def fit() -> tuple[Head, Tensor]:
        assert features is not None
        rows, own = torch.arange(len(examples)), features.read_out(encoder.config.read_out)
        folds = torch.where(rows < len(data.train), ALWAYS_TRAIN, 0)
        selection = select_probe([own], data.targets(examples), folds, job.runtime.device)
        logits = selection.predict_held_out(folds, torch.tensor(unit_numbers(examples)))[1]
        return selection.fit(rows < len(data.pool)), logits

    head, logits = job.on_first(fit)
    held_out = replace(tuned.held_out, logits=logits)
    model = data.classifier(encoder, head)
    return replace(tuned, model=model, learnt_from=data.pool, held_out=held_out)
