"""A training run from start to end: `hf-vit train`, `hf_vit.finetune` and training/finetune.py."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from hf_vit.console import quiet_libraries, say
from hf_vit.data.catalog import Catalog, load_catalog
from hf_vit.data.kept import Keeping
from hf_vit.data.summary import describe, summarize
from hf_vit.errors import HfVitError
from hf_vit.models import ARCHITECTURES
from hf_vit.train.finish import finish
from hf_vit.train.head import Head, calibrate
from hf_vit.train.job import Job, join_processes
from hf_vit.train.options import SHORTENING_FIELDS, Options
from hf_vit.train.probe import Probe, fit_probe, refit_head
from hf_vit.train.recipe import resolve
from hf_vit.train.start import adapted_encoder, architecture_of, new_encoder
from hf_vit.train.task import Outcome, Task
from hf_vit.weights.folder import claimed, remove_work
from hf_vit.weights.load import Loaded, load_model
from hf_vit.weights.push import Destination
from hf_vit.weights.save import record_of

TUNING_OPTIONS = {
    *("flips", "min_crop", "colour_jitter", "trivial_augment", "mixup", "muon"),
    *("tuned_share", "layer_decay", "epoch_decay", "lora_rank"),
}
# `balanced` stops at the head when it has this little to gain, or too few images to show a gain.
NEGLIGIBLE_ERROR_RATE, FEWEST_IMAGES_A_CLASS = 0.01, 10
CHANGE_KEPT = 0.7
DISTILL_STEPS = 400


def default_out(data: Any) -> Path:
    name = Path(os.path.abspath(data)).stem if isinstance(data, str | os.PathLike) else "hf-vit"
    return Path(f"{name}-model")


def finetune(
    data: Any,
    out: str | os.PathLike | None = None,
    *,
    recipe: str | os.PathLike | None = None,
    overwrite: bool = False,
    push: str | None = None,
    public: bool = False,
    **settings: Any,
) -> Path:
    """Train a classifier, and return its folder. Called again after a kill, it resumes.

    Args:
        data: A folder, zip, CSV, Parquet file, Hub id, `datasets.Dataset` or "sample".
        out: The model folder, by default named after the data. The report goes in `OUT.run`.
        recipe: The name of a built-in recipe, or a YAML file of settings.
        push: A Hub repository to upload the model to. It is private unless `public` is true.
        settings: Any option of `hf-vit train`, such as `effort="fast"` or `learning_rate=1e-4`.
    """
    out = default_out(data) if out is None else Path(out).expanduser()
    options = resolve(recipe, settings)
    destination = Destination(push, public=public) if push else None
    if destination:
        # `overwrite` reaches the Hub only for the very model that it replaces here.
        earlier = out / "model.safetensors"
        destination.overwrite = bool(destination.check(earlier if earlier.exists() else None))
    with claimed(out, overwrite), quiet_libraries():
        options, start = _starting_point(recipe, settings, options)
        processes, runtime = join_processes(options)
        catalog = _read_data(data, options)
        start.preprocessing = replace(start.preprocessing, scaling=catalog.scaling)
        job = Job.begin(options, processes, runtime, out, start, catalog.examples)
        task = Task(catalog, options.balance_classes)
        say(
            f"Training {start.base_model or options.model} at {start.preprocessing.size[0]} px, "
            f"{options.effort}, on {processes.num_processes} × {runtime.device.type} "
            f"in {str(runtime.dtype).removeprefix('torch.')}."
        )
        if options.effort != "fast":
            start.preprocessing = Keeping.of(start.preprocessing)
        if options.converts:
            start = _as_linformer(job, start, task)
        outcome = _learn(job, start, task)
        processes.wait_for_everyone()
        if processes.is_main_process:
            finish(
                job,
                out,
                record_of(load_model(options.model)) if options.pretrained else None,
                replace(start, model=outcome.model),
                outcome,
                task,
                catalog,
            )
            remove_work(out)
            if destination:
                say(f"Pushed to {destination.push(out)['model']}")
    return out


def _starting_point(
    recipe: str | os.PathLike | None, settings: dict[str, Any], options: Options
) -> tuple[Options, Loaded]:
    """The options in full, which takes knowing the architecture, and the encoder."""
    if not options.pretrained:
        new = options.model if options.model in ARCHITECTURES else None
        options = resolve(recipe, settings, new)
        return options, new_encoder(options)
    base, converts = load_model(options.model), options.converts
    options = resolve(recipe, settings, "linformer" if converts else architecture_of(base))
    if options.effort == "fast" and (idle := _tuning_asked(options)):
        raise HfVitError(f"{min(idle)} has no effect with --effort fast. Use balanced or full.")
    if options.lora_rank and base.model.config.partly_new:
        raise HfVitError("LoRA would leave this model's new modules random. Drop --lora-rank.")
    return options, adapted_encoder(base, options, SHORTENING_FIELDS if converts else ())


def _tuning_asked(options: Options) -> set[str]:
    precision = {"bf16", "fp16", "use_cpu"}
    return (TUNING_OPTIONS | options.trainer.keys() - precision) & options.chosen


def _read_data(data: Any, options: Options) -> Catalog:
    catalog = load_catalog(data, options, needs_labels=True)
    catalog.require_labels(2)
    if not catalog.split("train"):
        raise HfVitError(
            f"{catalog.name} has no training images, only validation or test ones.\n"
            "To train on them all the same, add --split none"
        )
    catalog.ensure_validation(options.validation_share, options.seed)
    say(describe(summarize(catalog)))
    return catalog


def _as_linformer(job: Job, vit: Loaded, task: Task) -> Loaded:
    from hf_vit.train.distill import distill, untrained_linformer

    config, steps = job.options.config, job.options.distill_steps
    torch.manual_seed(job.options.seed)
    student = untrained_linformer(vit, **{k: config[k] for k in SHORTENING_FIELDS if k in config})
    steps = min(DISTILL_STEPS, len(task.train)) if steps is None else steps
    return distill(job, vit, student, task.train, steps)


def _learn(job: Job, start: Loaded, task: Task) -> Outcome:
    options = job.options
    probe = fit_probe(job, start, task) if options.pretrained else None
    if probe and (options.effort == "fast" or _head_is_enough(probe, task, options)):
        return probe.outcome
    # The Trainer takes seconds to import, and a head alone does without it.
    from hf_vit.train.trainer import Diverged
    from hf_vit.train.tune import tune

    if probe is None:
        shape = (len(task.labels), start.model.config.pooled_size)
        model = task.classifier(start.encoder, Head(torch.zeros(shape), torch.zeros(shape[0])))
        return tune(job, model, start.preprocessing, task)
    try:
        tuned = tune(job, probe.start, start.preprocessing, task)
    except Diverged as error:
        if options.effort == "full":
            raise
        probe.outcome.warnings.append(f"{error} The fitted head was kept.")
        return probe.outcome
    if options.effort == "balanced" and not start.model.config.partly_new:
        # Part of the way back, which keeps more of what the base model knew (WiSE-FT).
        for new, old in zip(tuned.model.parameters(), probe.start.parameters(), strict=True):
            new.detach().lerp_(old.detach(), 1 - CHANGE_KEPT)
    if task.validation:
        tuned = refit_head(job, start, tuned, task)
    validation = task.targets(task.validation)
    before = calibrate(probe.validation_logits, validation)[1]
    after = calibrate(tuned.logits, validation)[1]
    tuned.curves = probe.outcome.curves = tuned.curves + probe.outcome.curves
    if options.effort == "full" or not task.validation or after < before:
        tuned.cross_validated = probe.outcome
        return tuned
    say(
        f"Tuning did not lower the validation loss ({before:.3f} to {after:.3f}): keeping the head."
    )
    return probe.outcome


def _head_is_enough(probe: Probe, task: Task, options: Options) -> bool:
    if options.effort != "balanced" or _tuning_asked(options) - {"flips"}:
        return False
    if task.validation and probe.start.config.partly_new:
        return False
    if not task.validation or len(task.train) < FEWEST_IMAGES_A_CLASS * len(task.labels):
        why = "there are too few images to show a gain"
    elif probe.error_rate <= NEGLIGIBLE_ERROR_RATE:
        why = f"the head is already {1 - probe.error_rate:.1%} right on held-out images"
    else:
        return False
    say(f"Not tuning the encoder: {why}.")
    return True
