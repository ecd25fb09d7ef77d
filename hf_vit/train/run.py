"""A training run from start to end: `hf-vit train`, `hf_vit.finetune` and training/finetune.py."""

import os
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from threading import Event
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object

from hf_vit.console import Progress, is_first_process, quiet_libraries, reporting, say
from hf_vit.data.cached import CachedPreprocessing
from hf_vit.data.catalog import Catalog, load_catalog
from hf_vit.data.checking import Processes
from hf_vit.data.names import counted
from hf_vit.data.scaling import Scaling
from hf_vit.data.slides.bags import tiles_of
from hf_vit.data.slides.tiling import Scale
from hf_vit.data.summary import describe, summarize
from hf_vit.errors import HfVitError
from hf_vit.features.store import checked_images, save_checked_images
from hf_vit.train.bags import train_on_bags
from hf_vit.train.clock import Clock
from hf_vit.train.copies import keep_copies_together
from hf_vit.train.corrections import Corrections
from hf_vit.train.earlier import Earlier, take_over
from hf_vit.train.finish import finish
from hf_vit.train.job import Job, join_processes, leave_together
from hf_vit.train.recipe import resolve
from hf_vit.train.sizing import sized, usual_side
from hf_vit.train.source import NO_DATA, DataSource
from hf_vit.train.stages import Run, learn_accepted, run_stages
from hf_vit.train.start import Start, adapted_encoder, starting_point
from hf_vit.train.training_set import TrainingSet
from hf_vit.train.trial import Trial, has_detail
from hf_vit.weights.folder import claimed, features_folder
from hf_vit.weights.load import Loaded, load_model
from hf_vit.weights.push import Destination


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
    progress: Callable[[Progress], object] | None = None,
    cancel: Event | None = None,
    **settings: Any,
) -> Path:
    """Train a classifier, and return its folder. Called again after a kill, it resumes.

    Args:
        data: A folder, zip, table, Hub id, `datasets.Dataset`, DataFrame or "sample".
        out: The model folder, by default named after the data. The report goes in `OUT.run`.
        recipe: The name of a built-in recipe, or a YAML file of settings.
        push: A Hub repository to upload the model to. It is private unless `public` is true.
        progress: Is called at each step, with its `stage`, and the steps `done` of a `total`.
        cancel: Once this is set, the next step raises `Cancelled`.
        settings: Any option of `hf-vit train`, such as `effort="fast"` or `learning_rate=1e-4`.
    """
    out = default_out(data) if out is None else Path(out).expanduser()
    if isinstance(data, str) and data == NO_DATA:
        raise HfVitError("DATA is empty. Name a folder, zip, table or Hub data set.")
    resolve(recipe, settings)  # A mistyped option is told before anything else.
    with claimed(out, overwrite), quiet_libraries(), _own_random_state():
        destination = _checked_destination(push, public, out)
        with reporting(progress, cancel):
            train(data, out, recipe, settings, is_for_the_public=bool(destination) and public)
        if destination and is_first_process():
            say(f"Pushed to {destination.push(out)['model']}")
    leave_together()
    return out


def _checked_destination(repo: str | None, public: bool, out: Path) -> Destination | None:
    if repo is None:
        return None
    destination, earlier = Destination(repo, public=public), out / "model.safetensors"
    # `overwrite` reaches the Hub only for the very model that it replaces here.
    destination.overwrite = bool(destination.check(earlier if earlier.exists() else None))
    return destination


@contextmanager
def _own_random_state() -> Iterator[None]:
    """A run seeds the global generators, as the Trainer does. The caller gets theirs back."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    try:
        with torch.random.fork_rng(gpus, device_type="cuda"):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def train(
    source: Any,
    out: Path,
    recipe: str | os.PathLike | None,
    settings: dict[str, Any],
    is_for_the_public: bool = False,
) -> None:
    """For a caller that has claimed `out`."""
    options = resolve(recipe, settings)
    clock, start = Clock(options.minutes), starting_point(recipe, settings, options)
    if is_for_the_public:
        start.loaded.licence.check_public()
    options = start.options
    processes, runtime = join_processes(options)
    job = Job(options, processes, runtime, out, clock)
    job.require_shared_disk()
    catalog, earlier = _read_data(source, job, start)
    start = start._replace(loaded=replace(start.loaded, scale=_scale(start, catalog)))
    if catalog.has_bags:
        scaled = replace(start.loaded.preprocessing, scaling=catalog.scaling)
        base = replace(start.loaded, preprocessing=scaled)
        return train_on_bags(job, base, catalog, earlier, DataSource.of(source, options))
    loaded = _prepared(start, catalog, job)
    likeness = keep_copies_together(job, loaded, catalog.split("train", "validation"))
    # Drawn again, now that the near-copies are known.
    catalog.ensure_validation(options.validation_share, options.seed, earlier.seen)
    data = TrainingSet(catalog, earlier, options.balance_classes)
    loaded = _after_trial(start._replace(loaded=loaded), catalog, data, job)
    job.begin(loaded, catalog.examples)
    say(
        f"Training {loaded.base_model or options.base} at {loaded.preprocessing.size[0]} px, "
        f"{options.effort}, on {processes.num_processes} × {runtime.device.type} "
        f"in {str(runtime.dtype).removeprefix('torch.')}."
    )
    run = Run(job, data, earlier, loaded, likeness)
    run_stages(run)
    learn_accepted(run, catalog.accepted)
    finish(run, catalog, DataSource.of(source, options))


def _scale(start: Start, catalog: Catalog) -> Scale:
    """How much a training image shows, so that large pictures can be cut to match."""
    if catalog.scale.tile_size:
        return catalog.scale
    images = [tile for example in catalog.split("train") for tile in tiles_of(example)]
    side, before = usual_side(catalog.scaling, images), start.loaded.scale
    is_as_before = start.continued and side == before.tile_size
    return Scale(side, start.options.mpp or (before.mpp if is_as_before else None))


def _prepared(start: Start, catalog: Catalog, job: Job) -> Loaded:
    """The base, with a preprocessing that suits these images."""
    scaled = replace(start.loaded.preprocessing, scaling=catalog.scaling)
    loaded = sized(start._replace(loaded=replace(start.loaded, preprocessing=scaled)), catalog, job)
    if "tune" in start.options.stages or start.options.converts:
        return replace(loaded, preprocessing=CachedPreprocessing.of(loaded.preprocessing))
    return loaded


def _after_trial(start: Start, catalog: Catalog, data: TrainingSet, job: Job) -> Loaded:
    options = start.options
    if not (trial := Trial.of(job, data)):
        return start.loaded
    is_base_open = options.model == "auto" and options.pretrained
    may_enlarge = start.is_size_open and not options.converts and has_detail(start.loaded, data)
    if not (is_base_open or may_enlarge):
        return start.loaded

    def prepare(name: str) -> Loaded:
        other = adapted_encoder(load_model(name), options, is_continued=False)
        return _prepared(Start(options, replace(other, scale=start.loaded.scale)), catalog, job)

    best = trial.attempt(start.loaded)
    if is_base_open:
        best = trial.larger_base(best, prepare)
    if may_enlarge and (larger := trial.larger_pictures(best)) is not best:
        # Tuning must see the detail that made the difference.
        job.options, best = replace(options, late_scale=1), larger
    return best.base


def read_catalog(
    source: Any, start: Start, already_checked: set[bytes], processes: Processes | None = None
) -> Catalog:
    """As the user keeps it, with no corrections."""
    scaling = start.continued.preprocessing.scaling if start.continued else Scaling()
    if isinstance(source, str) and source == NO_DATA:
        read_as = {"labels": "taught", "groups": "none were found", "splits": "none were given"}
        return Catalog("What was taught", [], [], [], scaling, read_as)
    scale = start.continued.scale if start.continued else Scale()
    return load_catalog(source, start.options, scaling, True, already_checked, scale, processes)


def _correct(catalog: Catalog, source: DataSource | None, out: Path, checked: set[bytes]) -> None:
    corrections = Corrections(out)
    unfit = corrections.apply(catalog, source.data if source else catalog.name, checked)
    if rows := len(corrections.read()):
        rest = f" The other {unfit:,} are of other images or labels." if unfit else ""
        say(f"Using {counted(rows - unfit, 'row')} of {corrections.file}.{rest}")


def _read_data(source: Any, job: Job, start: Start) -> tuple[Catalog, Earlier]:
    options, out = start.options, job.out
    processes = Processes(job.processes.process_index, job.processes.num_processes, gather_object)
    already_checked = checked_images(features_folder(out))
    catalog = read_catalog(source, start, already_checked, processes)
    _correct(catalog, DataSource.of(source, options), out, already_checked)
    catalog.require_labels(1 if start.continued else 2)
    if not catalog.split("train"):
        raise HfVitError(
            f"{catalog.name} has no training images, only validation or test ones.\n"
            "To train on them all the same, add --split none"
        )
    earlier = Earlier()
    if start.continued:
        # A head for bags and a head for images have nothing to teach each other.
        has_bags = catalog.has_bags or start.continued.model.config.bag_pooling
        earlier = take_over(start.continued, catalog, options.keep_classes and not has_bags)
        catalog.require_labels(1 if earlier.head else 2)
        if earlier.head and "probe" not in options.stages:
            raise HfVitError(
                "Keeping the model's classes takes the stage probe.\n"
                "Add it to --stages, or add --keep-classes false"
            )
    catalog.ensure_validation(options.validation_share, options.seed, earlier.seen)
    say(describe(summarize(catalog)))
    if is_first_process():
        save_checked_images(
            features_folder(out), already_checked & {each.digest for each in catalog.examples}
        )
    return catalog, earlier
