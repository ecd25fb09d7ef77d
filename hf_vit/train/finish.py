"""The end of a run: the model folder, its metrics and its report."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from hf_vit.data.catalog import Catalog
from hf_vit.data.examples import Example
from hf_vit.data.images import thumbnail
from hf_vit.data.summary import summarize
from hf_vit.features.store import Features, remove_old_stores
from hf_vit.heads.linear_probe import Head
from hf_vit.heads.statistics import Statistics
from hf_vit.inference.classifier import Classifier
from hf_vit.inference.output import save_png
from hf_vit.reports.html import write_report
from hf_vit.reports.scoring import NO_RECORD, Scored
from hf_vit.train.features import features_of
from hf_vit.train.stages import Run
from hf_vit.train.trained import HeldOut
from hf_vit.train.training_set import TrainingSet
from hf_vit.weights import folder
from hf_vit.weights.record import Record
from hf_vit.weights.save import describe_model, new_model, write_model

EXAMPLE_SIDE = 512


def finish(run: Run, catalog: Catalog) -> None:
    """Every process helps to encode the user's test split. The first writes the files."""
    job, result, earlier = run.job, run.result, run.earlier.record
    record = Record(
        earlier.digests | {example.digest for example in result.learnt_from},
        (earlier.tuned_on or frozenset()) | {example.digest for example in result.tuned_on},
        earlier.is_complete,
    )
    split, scorable, left_out = _own_split(catalog, run.data, record)
    encoder, examples = result.model.encoder, result.learnt_from + scorable
    features = features_of(job, encoder, run.start.preprocessing, examples)
    job.processes.wait_for_everyone()
    if features is None:
        return
    features, learnt = features.read_out(encoder.config.read_out), len(result.learnt_from)
    held_out = result.held_out
    if scorable:
        head = Head(result.model.head.weight.detach(), result.model.head.bias.detach())
        held_out = HeldOut(scorable, head(features.subset(slice(learnt, None))), f"{split} split")
    scored = _scored(held_out, run.data, left_out)
    _write(run, catalog, record, scored, features.subset(slice(learnt)))
    del features  # Windows cannot replace a file that is still mapped.
    folder.remove_work(job.out)
    for store in job.stores.values():
        store.forget_others({example.digest for example in catalog.examples})
    remove_old_stores(job.features_folder)


def _own_split(
    catalog: Catalog, data: TrainingSet, record: Record
) -> tuple[str, list[Example], dict[str, int]]:
    """The user's test split, or else their validation split: what can be scored and what cannot."""
    for split in ("test",) if catalog.made_validation else ("test", "validation"):
        examples = catalog.split(split)
        fresh = [example for example in examples if example.digest not in record.digests]
        if scorable := list(filter(data.knows, fresh)):
            left_out = {
                "trained_on": len(examples) - len(fresh),
                "unknown_class": len(fresh) - len(scorable),
            }
            return split, scorable, left_out
    return "", [], {}


def _scored(held_out: HeldOut, data: TrainingSet, left_out: dict[str, int]) -> Scored | None:
    if not held_out.examples:
        return None
    probabilities = data.task.probabilities(held_out.logits).numpy()
    truth = data.targets(held_out.examples).truth().numpy()
    return Scored(held_out.examples, probabilities, truth, held_out.name, left_out)


def _write(
    run: Run, catalog: Catalog, record: Record, scored: Scored | None, learnt: Features
) -> None:
    """Nothing appears before all is written, so a run that stops here can still be resumed."""
    job, data = run.job, run.data
    loaded = replace(run.start, model=run.result.model, folder=None)
    metrics = _metrics(run, scored)
    statistics = Statistics.measure(learnt, data.targets(run.result.learnt_from))
    if statistics and run.earlier.statistics and not run.tuned:
        statistics = statistics.after(run.earlier.statistics)
    with (
        folder.staged(folder.run_folder(job.out), folder.RUN) as results,
        new_model(loaded, job.out, record) as model_folder,
    ):
        write_model(loaded, model_folder)
        describe_model(loaded, model_folder, metrics)
        if statistics:
            statistics.save(model_folder, loaded)
        # The first head's held-out predictions reach many more labels than a validation split.
        widest = run.probed.trained.held_out if run.probed else run.result.held_out
        classifier = Classifier(loaded, *job.runtime)
        audited = _scored(widest, data, {})
        report = results / folder.REPORT_FILE
        write_report(report, classifier, metrics, scored, audited, catalog.skipped)
        folder.write_json(results / folder.DATA_FILE, summarize(catalog))
        examples = scored.examples if scored else data.train
        _keep_examples(results / folder.EXAMPLES_FOLDER, classifier, examples)


def _metrics(run: Run, scored: Scored | None) -> dict[str, Any]:
    options, result, (device, dtype) = run.job.options, run.result, run.job.runtime
    metrics = scored.metrics(run.data.labels, run.data.task) if scored else {"warnings": []}
    metrics["warnings"] += run.warnings
    if not run.earlier.record.is_complete:
        metrics["warnings"].append(NO_RECORD)
    if not result.held_out.examples:
        metrics["warnings"].append(
            "No image could be held out, as the earlier model had learnt from them."
            if run.earlier.seen
            else "No image could be held out, so the probabilities are not calibrated. "
            "Each class needs at least two images, or two groups."
        )
    metrics["curves"] = result.curves
    metrics["training"] = {
        "effort": options.effort,
        **result.facts,
        "training_images": len(result.learnt_from),
        "image_size": run.start.preprocessing.size[0],
        "device": device.type,
        "precision": str(dtype).removeprefix("torch."),
        "seed": options.seed,
    }
    return metrics


def _keep_examples(place: Path, classifier: Classifier, examples: list[Example]) -> None:
    """An image each of a few classes, for `--demo` to offer."""
    place.mkdir()
    one_each = {example.labels: example for example in examples}
    for number, example in enumerate(list(one_each.values())[: folder.DEMO_EXAMPLES]):
        image = classifier.preprocessing.decode(example.source).image
        save_png(thumbnail(image, EXAMPLE_SIDE), place / f"{number}.png")
