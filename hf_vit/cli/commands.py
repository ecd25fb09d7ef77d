"""One function for each command. Each imports only what it needs."""

import dataclasses
import json
import sys
from argparse import Namespace
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from hf_vit.cli.arguments import SETTING
from hf_vit.console import is_first_process, quiet_libraries
from hf_vit.data.catalog import Catalog, load_catalog
from hf_vit.data.examples import DataOptions
from hf_vit.data.slides.bags import gathered
from hf_vit.data.slides.formats import are_slides
from hf_vit.errors import HfVitError

if TYPE_CHECKING:
    from hf_vit.inference.classifier import Classifier
    from hf_vit.inference.inputs import Answers, Inputs
    from hf_vit.inference.output import Table
    from hf_vit.weights.load import Loaded


class Outcome(NamedTuple):
    facts: dict[str, Any] | None = None  # for --json
    text: str = ""
    status: int = 0
    then: Callable[[], None] | None = None  # runs after the printing, as a demo does


def _data_options(args: Namespace) -> dict[str, Any]:
    return {field.name: getattr(args, field.name) for field in dataclasses.fields(DataOptions)}


def _catalog(args: Namespace, model: "Loaded | None" = None, needs_labels: bool = True) -> Catalog:
    """As that model reads it."""
    options = DataOptions(**_data_options(args))
    if model is None:
        return load_catalog(args.data, options, None, needs_labels)
    scaling = model.preprocessing.scaling
    catalog = load_catalog(args.data, options, scaling, needs_labels, scale=model.scale)
    if model.model.config.bag_pooling and not catalog.has_bags:
        catalog.examples = gathered(catalog.examples)
    return catalog


def _classifier(args: Namespace, needs_head: bool = True) -> "Classifier":
    from hf_vit.inference.classifier import Classifier

    classifier = Classifier.from_pretrained(args.model, device=args.device, dtype=args.dtype)
    if needs_head:
        classifier.loaded.require_head()
    return classifier


def _scores(metrics: dict[str, Any]) -> list[str]:
    from hf_vit.reports.metrics import headline

    warnings = [f"Warning: {warning}" for warning in metrics["warnings"]]
    lines = [headline(metrics)] if "accuracy" in metrics else []
    if pooled := metrics.get("by_group"):
        low, high = pooled["accuracy_interval"]
        lines.append(
            f"By group: {pooled['accuracy']:.1%} ({low:.1%} to {high:.1%}) of {pooled['groups']:,}"
        )
    return lines + warnings


def train(args: Namespace) -> Outcome:
    from hf_vit.train.run import finetune
    from hf_vit.weights.folder import DATA_FILE, METRICS_FILE, REPORT_FILE, run_folder

    settings = {
        name.removeprefix(SETTING).replace("-", "_"): value
        for name, value in vars(args).items()
        if name.startswith(SETTING)
    }
    run = {name: getattr(args, name) for name in ("recipe", "overwrite", "push", "public")}
    out = finetune(args.data, args.out, **run, **settings)
    if not is_first_process():
        return Outcome()
    metrics, report = json.loads((out / METRICS_FILE).read_bytes()), run_folder(out) / REPORT_FILE
    data = json.loads((run_folder(out) / DATA_FILE).read_bytes())
    # What is said of the data may name files, so the model's own metrics do not have it.
    about_data = {"read_as": data["read_as"], "warnings": data["warnings"] + metrics["warnings"]}

    def open_demo() -> None:
        from hf_vit.demo.serve import serve_trained

        serve_trained(out, args.port)

    return Outcome(
        metrics | about_data | {"model": str(out), "report": str(report)},
        "\n".join([*_scores(metrics), f"Model: {out}", f"Report: {report}"]),
        then=open_demo if args.demo else None,
    )


def inspect(args: Namespace) -> Outcome:
    from hf_vit.data.summary import describe, summarize

    catalog = _catalog(args)
    catalog.require_labels(2)
    catalog.ensure_validation()
    summary = summarize(catalog)
    return Outcome(summary, describe(summary))


def _inputs(args: Namespace, needs_head: bool = True) -> "Inputs":
    from hf_vit.inference.inputs import Inputs

    return Inputs(_classifier(args, needs_head), args.inputs)


def _about(inputs: "Inputs", facts: dict[str, Any], text: str) -> Outcome:
    skipped = [each._asdict() for each in inputs.skipped]
    return Outcome(facts | {"skipped": skipped}, text, status=int(bool(skipped)))


def _prediction_table(inputs: "Inputs", args: Namespace) -> "Table":
    from hf_vit.inference import batch, patients, sorting, submission

    if inputs.classifier.pooling:
        if args.like or args.kaggle is not None or args.sort_into:
            raise HfVitError("--like, --kaggle and --sort-into do not go with a model of bags.")
        answers: Answers = patients.folder_answers(inputs, args.mpp)
    elif args.like:
        return submission.table_like(inputs, args.like, args.kaggle)
    elif args.kaggle is not None:
        return submission.kaggle_table(inputs, args.kaggle)
    else:
        answers = inputs.answers()
    if args.sort_into:
        answers = sorting.sorted_into(inputs, answers, args.sort_into, args.overwrite)
    return batch.prediction_table(inputs.classifier, answers, args.top_k, args.probabilities)


def _check_prediction_flags(args: Namespace, by_tile: bool) -> None:
    is_submission = args.like or args.kaggle is not None
    if (by_tile or is_submission) and (args.probabilities or args.top_k != 1 or args.sort_into):
        raise HfVitError(
            "--probabilities, --top-k and --sort-into do not go with slides, --tile, --like or "
            "--kaggle."
        )
    if by_tile and is_submission:
        raise HfVitError("--like and --kaggle do not go with slides or --tile.")
    if not by_tile and (args.keep_blank or (args.mpp and not args.bags)):
        raise HfVitError("--mpp and --keep-blank are for slides. For other images, add --tile.")


def predict(args: Namespace) -> Outcome:
    from hf_vit.inference.output import new_text_file, write_csv
    from hf_vit.inference.slide_job import SlideJob, TileOptions

    inputs, job = _inputs(args), None
    if args.bags and not inputs.classifier.pooling:
        raise HfVitError("--bags needs a model that learnt from one label for many tiles.")
    by_tile = args.tile is not None or (are_slides(inputs.files) and not args.bags)
    _check_prediction_flags(args, by_tile)
    if args.out:
        inputs.check_table(args.out, args.overwrite, *filter(None, [args.like]))
    if by_tile:
        options = TileOptions(args.tile or None, args.mpp, args.keep_blank)
        job = SlideJob(inputs, options, args.out, args.overwrite, args.tile is None)
    columns, rows = (job.columns, job.rows()) if job else _prediction_table(inputs, args)
    facts: dict[str, Any] = {"out": args.out and str(args.out)}
    if args.out:
        with new_text_file(args.out) as file:
            write_csv(file, columns, rows)
            inputs.require_answers(args.out)
    elif args.json:
        facts["predictions"] = [dict(zip(columns, row, strict=True)) for row in rows]
    else:
        write_csv(sys.stdout, columns, rows)
    unit = "bags" if inputs.classifier.pooling else "images"
    text = f"Classified {inputs.answered:,} {unit} into {args.out}" if args.out else ""
    if job:
        facts["slides"], text = job.summaries, job.finish() if args.out else ""
    return _about(inputs, facts | {"images": inputs.answered}, text)


def embed(args: Namespace) -> Outcome:
    from hf_vit.inference.batch import save_embeddings

    if args.out.suffix != ".parquet":
        raise HfVitError(f"Embeddings are written as Parquet. Use --out {args.out.stem}.parquet")
    inputs = _inputs(args, needs_head=False)
    inputs.check_table(args.out, args.overwrite)
    save_embeddings(inputs, args.out)
    width = inputs.classifier.loaded.model.config.pooled_size
    text = f"Wrote {width:,} features for each of {inputs.answered:,} images to {args.out}"
    return _about(inputs, {"out": str(args.out), "images": inputs.answered, "width": width}, text)


def evaluate(args: Namespace) -> Outcome:
    from hf_vit.data.summary import describe_skipped
    from hf_vit.reports import evaluation
    from hf_vit.weights.folder import EVALUATION, check_output

    out = args.out or evaluation.next_report_folder(args.model)
    check_output(out, EVALUATION, args.overwrite)
    classifier = _classifier(args)
    catalog = _catalog(args, classifier.loaded)
    metrics = evaluation.evaluate(classifier, catalog, out, args.keep_trained, args.specificity)
    skipped = describe_skipped([each._asdict() for each in catalog.skipped])
    return Outcome(
        metrics, "\n".join([*_scores(metrics), *skipped, f"Report: {metrics['report']}"])
    )


def explain(args: Namespace) -> Outcome:
    from hf_vit.inference.batch import save_overlays

    inputs = _inputs(args)
    options = {name: getattr(args, name) for name in ("label", "method", "block", "head", "point")}
    drawn = save_overlays(inputs, args.out, args.overwrite, **options)
    lines = [
        f"{each['file']}: {each['label']} {each['score']:.1%} → {each['out']}" for each in drawn
    ]
    return _about(inputs, {"overlays": drawn}, "\n".join(lines))


def convert(args: Namespace) -> Outcome:
    if bool(args.to) != bool(args.data) or (not args.to and (args.steps or args.k)):
        raise HfVitError("--to linformer and --data IMAGES go together, with --steps and --k.")
    with quiet_libraries():
        if args.to:
            from hf_vit.train.distill import convert_to_linformer

            convert_to_linformer(
                args.model, args.data, args.out, args.overwrite, args.steps, args.k
            )
        else:
            from hf_vit.weights import save

            save.convert(args.model, args.out, args.overwrite)
    return (
        Outcome({"model": str(args.out)}, f"Model: {args.out}") if is_first_process() else Outcome()
    )


def optimize(args: Namespace) -> Outcome:
    from hf_vit.train.clock import Clock

    clock = Clock(args.minutes)  # before the slow imports
    from hf_vit.optimize import results, run
    from hf_vit.weights.folder import claimed
    from hf_vit.weights.load import load_model

    with claimed(args.out, args.overwrite), quiet_libraries():
        loaded = load_model(args.model)
        catalog = _catalog(args, loaded, needs_labels=False)
        settings = (args.max_drop, args.device, args.dtype, args.unseen)
        facts = run.optimize(loaded, catalog, args.out, clock, *settings)
    text = f"{results.describe(facts)}\nModel: {args.out}"
    return Outcome(facts | {"model": str(args.out)}, text)


def export(args: Namespace) -> Outcome:
    from hf_vit.inference.onnx.export import export_onnx

    facts = export_onnx(args.model, args.out, args.overwrite, args.int8)
    text = (
        f"Form: {facts['form']}.\n"
        f"Wrote {facts['classifier']} ({facts['megabytes']:.1f} MB) for pictures, and "
        f"{facts['onnx']} for pixel values.\n"
        f"Its logits are within {facts['max_difference']:.1e} of PyTorch's at batch 1 and 3."
    )
    return Outcome(facts, text)


def demo(args: Namespace) -> Outcome:
    from hf_vit.demo.serve import serve

    serve(args.models, args.host, args.port, args.share, device=args.device, dtype=args.dtype)
    return Outcome()


def teach(args: Namespace) -> Outcome:
    from hf_vit.demo.teach.server import opened, serve

    given = {name: value for name, value in _data_options(args).items() if value}
    settings = {name: getattr(args, name) for name in ("model", "device", "dtype")}
    with opened(args.folder, args.data, args.unlabelled, given, **settings) as lesson:
        serve(lesson, args.port)
    return Outcome()


def push(args: Namespace) -> Outcome:
    from hf_vit.demo.static import browser_model
    from hf_vit.weights.push import Destination

    destination = Destination(args.repo, args.space, args.public, args.overwrite, args.static)
    with quiet_libraries():
        links = destination.push(args.model, browser_model)
    return Outcome(links, "\n".join(f"{kind.capitalize()}: {url}" for kind, url in links.items()))
