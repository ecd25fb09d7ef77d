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
from hf_vit.data.scaling import Scaling
from hf_vit.errors import HfVitError

if TYPE_CHECKING:
    from hf_vit.inference.classifier import Classifier


class Answer(NamedTuple):
    facts: dict[str, Any] | None = None  # for --json
    text: str = ""
    status: int = 0
    then: Callable[[], None] | None = None  # runs after the printing, as a demo does


def _catalog(args: Namespace, scaling: Scaling | None = None, needs_labels: bool = True) -> Catalog:
    options = {field.name: getattr(args, field.name) for field in dataclasses.fields(DataOptions)}
    return load_catalog(args.data, DataOptions(**options), scaling, needs_labels)


def _classifier(args: Namespace) -> "Classifier":
    from hf_vit.inference.classifier import Classifier

    return Classifier.from_pretrained(args.model, device=args.device, dtype=args.dtype)


def _scores(metrics: dict[str, Any]) -> list[str]:
    from hf_vit.reports.metrics import headline

    warnings = [f"Warning: {warning}" for warning in metrics["warnings"]]
    return [*([headline(metrics)] if "accuracy" in metrics else []), *warnings]


def train(args: Namespace) -> Answer:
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
        return Answer()
    metrics, report = json.loads((out / METRICS_FILE).read_bytes()), run_folder(out) / REPORT_FILE
    data = json.loads((run_folder(out) / DATA_FILE).read_bytes())
    # What is said of the data may name files, so the model's own metrics do not have it.
    about_data = {"read_as": data["read_as"], "warnings": data["warnings"] + metrics["warnings"]}

    def open_demo() -> None:
        from hf_vit.demo.serve import serve_trained

        serve_trained(out, args.port)

    return Answer(
        metrics | about_data | {"model": str(out), "report": str(report)},
        "\n".join([*_scores(metrics), f"Model: {out}", f"Report: {report}"]),
        then=open_demo if args.demo else None,
    )


def inspect(args: Namespace) -> Answer:
    from hf_vit.data.summary import describe, summarize

    catalog = _catalog(args)
    catalog.require_labels(2)
    catalog.ensure_validation()
    summary = summarize(catalog)
    return Answer(summary, describe(summary))


def predict(args: Namespace) -> Answer:
    from hf_vit.inference.batch import Predictions
    from hf_vit.inference.output import new_text_file, write_csv

    job = Predictions(_classifier(args), args.inputs)
    if args.out:
        job.check_out(args.out, args.overwrite)
    if args.tile is not None:
        columns, rows = job.tiles(args.tile or None, args.out, args.overwrite)
    else:
        columns, rows = job.plain() if args.kaggle is None else job.kaggle(args.kaggle)
    facts: dict[str, Any] = {"out": args.out and str(args.out)}
    if args.out:
        with new_text_file(args.out) as file:
            write_csv(file, columns, rows)
            job.require_answers(args.out)
    elif args.json:
        facts["predictions"] = [dict(zip(columns, row, strict=True)) for row in rows]
    else:
        write_csv(sys.stdout, columns, rows)
    facts |= {"images": job.answered, "skipped": [each._asdict() for each in job.skipped]}
    text = f"Classified {job.answered:,} images into {args.out}" if args.out else ""
    return Answer(facts, text, int(bool(job.skipped)))


def evaluate(args: Namespace) -> Answer:
    from hf_vit.data.summary import describe_skipped
    from hf_vit.reports import evaluation
    from hf_vit.weights.folder import EVALUATION, check_output

    out = args.out or evaluation.next_report_folder(args.model)
    check_output(out, EVALUATION, args.overwrite)
    classifier = _classifier(args)
    catalog = _catalog(args, classifier.preprocessing.scaling)
    metrics = evaluation.evaluate(classifier, catalog, out, args.keep_trained)
    skipped = describe_skipped([each._asdict() for each in catalog.skipped])
    return Answer(metrics, "\n".join([*_scores(metrics), *skipped, f"Report: {metrics['report']}"]))


def explain(args: Namespace) -> Answer:
    from hf_vit.inference.batch import Predictions

    job = Predictions(_classifier(args), args.inputs)
    options = {name: getattr(args, name) for name in ("label", "method", "block", "head", "point")}
    drawn = job.overlays(args.out, args.overwrite, **options)
    lines = [
        f"{each['file']}: {each['label']} {each['score']:.1%} → {each['out']}" for each in drawn
    ]
    facts = {"overlays": drawn, "skipped": [each._asdict() for each in job.skipped]}
    return Answer(facts, "\n".join(lines), int(bool(job.skipped)))


def convert(args: Namespace) -> Answer:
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
        Answer({"model": str(args.out)}, f"Model: {args.out}") if is_first_process() else Answer()
    )


def optimize(args: Namespace) -> Answer:
    from hf_vit.optimize import run
    from hf_vit.weights.folder import claimed
    from hf_vit.weights.load import load_model

    with claimed(args.out, args.overwrite), quiet_libraries():
        loaded = load_model(args.model)
        catalog = _catalog(args, loaded.preprocessing.scaling, needs_labels=False)
        facts = run.optimize(loaded, catalog, args.out, args.max_drop, args.device, args.dtype)
    return Answer(facts | {"model": str(args.out)}, f"{run.describe(facts)}\nModel: {args.out}")


def export(args: Namespace) -> Answer:
    from hf_vit.inference.onnx import export_onnx
    from hf_vit.weights.folder import ONNX_FILE

    difference, file = export_onnx(args.model, args.out, args.overwrite), args.out / ONNX_FILE
    text = f"Wrote {file}. Its logits are within {difference:.1e} of PyTorch's at batch 1 and 3."
    return Answer({"onnx": str(file), "max_difference": difference}, text)


def demo(args: Namespace) -> Answer:
    from hf_vit.demo.serve import serve

    serve(args.models, args.host, args.port, device=args.device, dtype=args.dtype)
    return Answer()


def push(args: Namespace) -> Answer:
    from hf_vit.weights.push import Destination

    destination = Destination(args.repo, args.space, args.public, args.overwrite)
    with quiet_libraries():
        links = destination.push(args.model)
    return Answer(links, "\n".join(f"{kind.capitalize()}: {url}" for kind, url in links.items()))
