"""The end of a run: the model folder, and the report and tables beside it."""

from dataclasses import replace
from pathlib import Path

from hf_vit.data.catalog import Catalog
from hf_vit.data.examples import Example
from hf_vit.data.images import thumbnail
from hf_vit.data.slides.bags import digests_of, tiles_of
from hf_vit.data.summary import summarize
from hf_vit.features.store import remove_old_stores
from hf_vit.inference.classifier import Classifier
from hf_vit.inference.output import save_png
from hf_vit.reports import tables
from hf_vit.reports.groups import group_results
from hf_vit.reports.html import Report, write_report
from hf_vit.train.assessment import Assessment, UserSplit, assess, images_assessed
from hf_vit.train.corrections import Corrections, effect_of_review
from hf_vit.train.features import features_of
from hf_vit.train.job import Job
from hf_vit.train.source import DataSource
from hf_vit.train.stages import Run
from hf_vit.weights import folder
from hf_vit.weights.record import Record
from hf_vit.weights.save import describe_model, new_model, write_model

EXAMPLE_SIDE = 512


def finish(run: Run, catalog: Catalog, source: DataSource | None) -> None:
    """Every process helps to encode the user's test split. The first does the rest."""
    job, result, earlier = run.job, run.result, run.earlier.record
    record = Record(
        earlier.digests | digests_of(result.learnt_from + result.accepted),
        (earlier.tuned_on or frozenset()) | digests_of(result.tuned_on),
        earlier.is_complete,
    )
    user_split = UserSplit.of(catalog, run.data, record)
    examples = images_assessed(run, user_split)
    features = features_of(job, result.model.encoder, run.base.preprocessing, examples)
    job.processes.wait_for_everyone()
    if features is None:
        return
    assessment = assess(run, user_split, features)
    if assessment.scored and (
        effect := effect_of_review(catalog, assessment.scored, run.data.task)
    ):
        assessment.metrics["review"] = effect
        assessment.metrics["warnings"].append(effect)
    del features  # Windows cannot replace a file that is still mapped.
    write_results(run, catalog, source, record, assessment)


def write_results(
    run: Run, catalog: Catalog, source: DataSource | None, record: Record, assessment: Assessment
) -> None:
    """Nothing appears before all is written, so a run that stops here can still be resumed."""
    job, scored = run.job, assessment.scored
    loaded = replace(run.base, model=run.result.model, folder=None)
    with (
        folder.staged(folder.run_folder(job.out), folder.RUN) as results,
        new_model(loaded, job.out, record) as model_folder,
    ):
        write_model(loaded, model_folder)
        describe_model(loaded, model_folder, assessment.metrics)
        if assessment.verdicts:
            assessment.verdicts.save(model_folder, loaded)
        _write_tables(results, run, assessment)
        folder.write_json(results / folder.DATA_FILE, summarize(catalog))
        if source:
            source._replace(corrections=Corrections(job.out).fingerprint()).write(results)
        classifier = Classifier(loaded, *job.runtime)
        report = Report(
            str(job.out),
            catalog,
            assessment.metrics,
            scored,
            assessment.suspects,
            assessment.near_copies,
        )
        write_report(results / folder.REPORT_FILE, classifier, report)
        examples = scored.examples if scored else run.data.train
        _keep_examples(results / folder.EXAMPLES_FOLDER, classifier, examples)
    _tidy(job, catalog)


def _tidy(job: Job, catalog: Catalog) -> None:
    folder.remove_work(job.out)
    in_use = {
        tile.digest for each in catalog.examples + catalog.accepted for tile in tiles_of(each)
    }
    for store in job.stores.values():
        store.forget_others(in_use)
    remove_old_stores(job.features_folder)


def _write_tables(place: Path, run: Run, assessment: Assessment) -> None:
    labels, task, scored = run.data.labels, run.data.task, assessment.scored
    tables.write_predictions(place / folder.PREDICTIONS_FILE, assessment.by_split, labels, task)
    tables.write_suspects(place / folder.SUSPECTS_FILE, assessment.suspects)
    if scored and (
        groups := group_results(scored.examples, scored.probabilities, scored.truth, task)
    ):
        tables.write_groups(place / folder.GROUPS_FILE, groups, labels, task)


def _keep_examples(place: Path, classifier: Classifier, examples: list[Example]) -> None:
    """An image each of a few classes, for `--demo` to offer."""
    place.mkdir()
    one_each = {example.labels: example for example in examples}
    for number, example in enumerate(list(one_each.values())[: folder.DEMO_EXAMPLES]):
        image = classifier.preprocessing.decode(example.source).image
        save_png(thumbnail(image, EXAMPLE_SIDE), place / f"{number}.png")
