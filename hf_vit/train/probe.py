"""A head on a frozen encoder: the first stage of every effort, and a late one after tuning."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from hf_vit.console import say
from hf_vit.data.preprocess import Preprocessing
from hf_vit.data.splits import ALWAYS_TRAIN, assign_folds, unit_numbers
from hf_vit.features.kept import ReadOut, candidate_read_outs
from hf_vit.features.store import Features
from hf_vit.heads.class_names import probe_from_names
from hf_vit.heads.continuing import continue_probe
from hf_vit.heads.linear_probe import ROUGH_STEPS, Head
from hf_vit.heads.selection import Selection, select_probe
from hf_vit.heads.task import Targets
from hf_vit.models.base import Encoder, ImageClassifier
from hf_vit.train.earlier import Earlier
from hf_vit.train.features import features_of
from hf_vit.train.job import Job
from hf_vit.train.trained import HeldOut, Trained
from hf_vit.train.training_set import TrainingSet
from hf_vit.weights.load import Loaded
from hf_vit.weights.text_tower import has_text_tower, name_directions


class Probed(NamedTuple):
    trained: Trained
    # With a head that has not seen the validation images, for tuning to start from and to beat.
    to_tune: ImageClassifier
    validation_logits: Tensor


class _Fitted(NamedTuple):
    head: Head
    read_out: ReadOut

    def on(self, encoder: Encoder, data: TrainingSet) -> ImageClassifier:
        return data.classifier(encoder, self.head, **self.read_out._asdict())


class _Fit(NamedTuple):
    """What the first process works out and sends to the others."""

    best: _Fitted
    to_tune: _Fitted
    held_out: Tensor  # rows of the pool
    held_out_logits: Tensor
    held_out_folds: list[int]
    validation_logits: Tensor
    learning_curve: list[tuple[int, float]]


def fit_probe(job: Job, base: Loaded, data: TrainingSet, earlier: Earlier) -> Probed:
    features = features_of(job, base.encoder, base.preprocessing, data.train + data.validation)
    fit = job.on_first(lambda: _fit(job, base, features, data, earlier))
    held_out = [data.pool[row] for row in fit.held_out]
    trained = Trained(
        model=fit.best.on(base.encoder, data),
        learnt_from=data.pool,
        held_out=HeldOut(held_out, fit.held_out_logits, "cross-validation", fit.held_out_folds),
        facts={"trained": "a linear head on the frozen encoder"},
    )
    if fit.learning_curve:
        lines = {"the head, on held-out images": fit.learning_curve}
        trained.curves.append({"x": "Training images", "y": "Accuracy", "lines": lines})
    to_tune = fit.to_tune.on(base.encoder, data) if "tune" in job.options.stages else trained.model
    return Probed(trained, to_tune, fit.validation_logits)


def _fit(
    job: Job, base: Loaded, features: Features | None, data: TrainingSet, earlier: Earlier
) -> _Fit:
    assert features is not None
    pool, targets = features.subset(slice(len(data.pool))), data.targets(data.pool)
    folds = torch.tensor(assign_folds(data.pool, job.options.folds, job.options.seed, earlier.seen))
    read_out, selection = _select(job, base, pool, targets, folds, data, earlier)
    best = without_validation = to_tune = _Fitted(selection.fit(), read_out)
    if "tune" in job.options.stages:
        is_training = torch.arange(len(pool)) < len(data.train)
        if not is_training.all():
            without_validation = to_tune = _Fitted(selection.fit(is_training), read_out)
        # Tuning reads the last block alone, so that its loss shapes every block. That also keeps
        # the shape of a checkpoint from resting on a close choice among read-outs.
        last_block = [r for r in candidate_read_outs(base.encoder) if not r.extra_pooled_blocks][-1]
        if read_out != last_block and not selection.has_prior:
            other = select_probe(
                [pool.read_out(last_block.parts)], targets, folds, job.runtime.device
            )
            to_tune = _Fitted(other.fit(is_training, ROUGH_STEPS), last_block)
    validation = features.subset(slice(len(data.train), None)).read_out(read_out.parts)
    held_out, logits = selection.predict_held_out(folds, torch.tensor(unit_numbers(data.pool)))
    return _Fit(
        best,
        to_tune,
        held_out,
        logits,
        folds[held_out].tolist(),
        without_validation.head(validation),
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
    read_outs = candidate_read_outs(base.encoder)
    candidates = [pool.read_out(each.parts) for each in read_outs]
    selection = select_probe(candidates, targets, folds, device)
    return read_outs[selection.read_out], selection


def refit_head(
    job: Job, tuned: Trained, preprocessing: Preprocessing, data: TrainingSet
) -> Trained:
    """A head fitted to convergence on plain pictures beats the one that tuning leaves.

    The encoder has seen the training images, so only validation can choose and calibrate.
    """
    encoder, examples = tuned.model.encoder, data.train + data.validation
    features = features_of(job, encoder, preprocessing, examples)

    def fit() -> tuple[_Fitted, Tensor]:
        assert features is not None
        rows, read_outs = torch.arange(len(examples)), candidate_read_outs(encoder)
        candidates = [features.read_out(each.parts) for each in read_outs]
        folds = torch.where(rows < len(data.train), ALWAYS_TRAIN, 0)
        selection = select_probe(candidates, data.targets(examples), folds, job.runtime.device)
        logits = selection.predict_held_out(folds, torch.tensor(unit_numbers(examples)))[1]
        return _Fitted(selection.fit(rows < len(data.pool)), read_outs[selection.read_out]), logits

    fitted, logits = job.on_first(fit)
    held_out = replace(tuned.held_out, logits=logits)
    model = fitted.on(encoder, data)
    return replace(tuned, model=model, learnt_from=data.pool, held_out=held_out)
