"""The stages that a recipe lists. Each takes the run a step further, or ends it early."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch

from hf_vit.console import say
from hf_vit.data.examples import Example
from hf_vit.data.names import some
from hf_vit.data.splits import unit_numbers
from hf_vit.errors import Diverged
from hf_vit.heads.accepted import with_accepted
from hf_vit.heads.calibration import fit_temperature
from hf_vit.heads.cross_fitting import cross_fitted
from hf_vit.heads.linear_probe import Head
from hf_vit.heads.selection import blocks_of
from hf_vit.train.copies import Likeness
from hf_vit.train.earlier import Earlier
from hf_vit.train.features import features_of
from hf_vit.train.job import Job
from hf_vit.train.options import SHORTENING_FIELDS
from hf_vit.train.probe import Probed, fit_probe, refit_head
from hf_vit.train.trained import Trained
from hf_vit.train.training_set import TrainingSet
from hf_vit.weights.load import Loaded

# `stop-if-enough` ends a run whose head has this little to gain.
NEGLIGIBLE_ERROR_RATE = 0.01
# With less time than this many passes over the images take, tuning does more harm than good.
FEWEST_PASSES = 2
# A first head with these error rates puts tuning at the two ends of the recipe's ranges.
ERROR_RATES = (0.15, 0.5)
DISTILL_STEPS = 400


@dataclass
class Run:
    job: Job
    data: TrainingSet
    earlier: Earlier
    base: Loaded  # the encoder that the next stage begins with, and its preprocessing
    likeness: Likeness | None  # of the training and validation images; on the first process
    probed: Probed | None = None
    tuned: Trained | None = None
    warnings: list[str] = field(default_factory=list)
    is_over: bool = False

    @property
    def result(self) -> Trained:
        if self.tuned:
            return self.tuned
        assert self.probed is not None
        return self.probed.trained

    def keep_the_head(self, why: str) -> None:
        say(why)
        self.tuned, self.is_over = None, True


def distill_linformer(run: Run) -> None:
    """Turn the ViT into a Linformer."""
    from hf_vit.train.distill import distill, untrained_linformer

    options, images = run.job.options, run.data.train
    shortening = {
        name: options.config[name] for name in SHORTENING_FIELDS if name in options.config
    }
    torch.manual_seed(options.seed)
    student = untrained_linformer(run.base, **shortening)
    steps = (
        min(DISTILL_STEPS, len(images)) if options.distill_steps is None else options.distill_steps
    )
    run.base = distill(run.job, run.base, student, images, steps)


def probe(run: Run) -> None:
    run.probed = fit_probe(run.job, run.base, run.data, run.earlier)


def stop_if_enough(run: Run) -> None:
    data, held_out = run.data, run.result.held_out
    if data.has_few_images or not data.validation or not held_out.examples:
        why = "there are too few images to show a gain"
    else:
        accuracy = data.targets(held_out.examples).accuracy(held_out.logits)
        if 1 - accuracy > NEGLIGIBLE_ERROR_RATE:
            return
        why = f"the head is already {accuracy:.1%} right on held-out images"
    run.keep_the_head(f"Not tuning the encoder: {why}. To tune all the same, use --effort full.")


def _how_much_to_learn(run: Run) -> float:
    """From 0, where the frozen features nearly do the job and must not be spoilt, to 1."""
    held_out = run.result.held_out
    if not held_out.examples:
        return 0
    error_rate = 1 - run.data.targets(held_out.examples).accuracy(held_out.logits)
    if not run.data.task.is_exclusive:  # With several labels, count each yes or no that matters.
        truth = run.data.targets(held_out.examples).truth()
        said = held_out.logits >= 0
        error_rate = float((said != truth).sum() / (said | truth).sum().clamp(min=1))
    return round(float(np.interp(error_rate, ERROR_RATES, (0, 1))), 1)


def _is_out_of_time(run: Run) -> bool:
    clock, data = run.job.clock, run.data
    if clock.minutes is None:
        return False
    least = FEWEST_PASSES * min(len(data.train), 1000) * clock.seconds_an_image
    return clock.seconds_to_tune() < least


def tune(run: Run) -> None:
    if scarce := run.earlier.would_be_forgotten(run.data.counts):
        run.keep_the_head(
            f"Not tuning the encoder: it would forget {some(scarce)}, which have far fewer images "
            "here than the model learnt them from."
        )
        return
    if run.probed and _is_out_of_time(run):
        run.keep_the_head("Not tuning the encoder: --minutes leaves too little time for it.")
        return
    # The Trainer takes seconds to import, and a head alone does without it.
    from hf_vit.train.tune import tune_encoder

    if run.probed:
        run.job.options = run.job.options.at(_how_much_to_learn(run))
        model = run.probed.to_tune
    else:
        classes, width = len(run.data.labels), run.base.model.config.pooled_size
        head = Head(torch.zeros(classes, width), torch.zeros(classes))
        model = run.data.classifier(run.base.encoder, head)
    try:
        run.tuned = tune_encoder(run.job, run.base, model, run.data)
    except Diverged as error:
        if "keep-better" not in run.job.options.stages:
            raise
        run.warnings.append(f"{error} The fitted head was kept.")
        run.is_over = True
        return
    if run.probed:
        run.tuned.curves = run.probed.trained.curves = run.tuned.curves + run.probed.trained.curves


def blend(run: Run) -> None:
    """Go part of the way back, which keeps more of what the base model knew (WiSE-FT)."""
    assert run.tuned and run.probed
    for new, old in zip(run.tuned.model.parameters(), run.probed.to_tune.parameters(), strict=True):
        new.detach().lerp_(old.detach(), 1 - run.job.options.change_kept)


def refit(run: Run) -> None:
    assert run.tuned
    if run.data.validation:
        run.tuned = refit_head(run.job, run.tuned, run.base.preprocessing, run.data)


def keep_better(run: Run) -> None:
    """Go back to the first head, unless tuning lowered the validation loss."""
    assert run.tuned and run.probed
    if not run.data.validation:
        return
    targets = run.data.targets(run.data.validation)
    before = fit_temperature(run.probed.validation_logits, targets).loss
    after = fit_temperature(run.tuned.held_out.logits, targets).loss
    if after < before:
        # This choice was made on the validation images, and must not flatter their score.
        candidates = [run.tuned.held_out.logits, run.probed.validation_logits]
        blocks = blocks_of(torch.tensor(unit_numbers(run.data.validation)))
        run.tuned.held_out.logits = cross_fitted(candidates, targets, blocks)
    else:
        run.keep_the_head(
            f"Tuning did not lower the validation loss ({before:.3f} to {after:.3f}): "
            "keeping the head."
        )


def learn_accepted(run: Run, accepted: list[Example]) -> None:
    """After the last stage: the head learns from the suggestions that were accepted in bulk."""
    result, data, job = run.result, run.data, run.job
    accepted = list(filter(data.knows, accepted))
    if not accepted:
        return
    examples, model = result.learnt_from + accepted, result.model
    features = features_of(job, model.encoder, run.base.preprocessing, examples)

    def fit() -> Head:
        assert features is not None
        head = Head(model.head.weight.detach(), model.head.bias.detach())
        read_out, is_partial = features.read_out(model.config.read_out), bool(run.earlier.head)
        return with_accepted(head, read_out, data.targets(examples), job.runtime.device, is_partial)

    result.model, result.accepted = data.classifier(model.encoder, job.on_first(fit)), accepted
    result.facts["suggestions_accepted"] = len(accepted)


STAGES: dict[str, Callable[[Run], None]] = {
    "probe": probe,
    "stop-if-enough": stop_if_enough,
    "tune": tune,
    "blend": blend,
    "refit": refit,
    "keep-better": keep_better,
}


def run_stages(run: Run) -> None:
    if run.job.options.converts:
        distill_linformer(run)
    for name in run.job.options.stages:
        if not run.is_over:
            STAGES[name](run)
