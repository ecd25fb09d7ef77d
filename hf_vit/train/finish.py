"""The end of a run: the model folder, its metrics and its report."""

from pathlib import Path
from typing import Any

from hf_vit.data.catalog import Catalog
from hf_vit.data.examples import Example
from hf_vit.data.images import thumbnail
from hf_vit.data.summary import summarize
from hf_vit.inference.classifier import Classifier
from hf_vit.inference.output import save_png
from hf_vit.reports.html import write_report
from hf_vit.reports.scoring import Scored, score_examples, truth_table
from hf_vit.train.job import Job
from hf_vit.train.task import Outcome, Task
from hf_vit.weights.folder import (
    DATA_FILE,
    DEMO_EXAMPLES,
    EXAMPLES_FOLDER,
    REPORT_FILE,
    RUN,
    run_folder,
    staged,
    write_json,
)
from hf_vit.weights.load import Loaded
from hf_vit.weights.record import Record
from hf_vit.weights.save import describe_model, new_model, write_model


def finish(
    job: Job,
    out: Path,
    earlier: Record | None,
    loaded: Loaded,
    outcome: Outcome,
    task: Task,
    catalog: Catalog,
) -> None:
    """The model folder appears last, so a run that stops here can still be resumed."""
    earlier = earlier or Record()
    trained = earlier.digests | {example.digest for example in outcome.learnt_from}
    record = earlier._replace(digests=trained)
    with staged(run_folder(out), RUN) as results, new_model(loaded, out, record) as folder:
        write_model(loaded, folder)
        # Read back, so that the figures are those of the files.
        device, dtype = job.runtime
        classifier = Classifier.from_pretrained(folder, device=device, dtype=dtype)
        scored = held_out = _held_out(outcome, task, classifier)
        for split in ("test",) if catalog.made_validation else ("test", "validation"):
            examples = catalog.split(split)
            if any(set(each.labels or ()) <= task.ids.keys() for each in examples):
                result = score_examples(classifier, examples, f"{split} split", trained)
                if result.examples:
                    scored = result
                    break
        metrics: dict[str, Any] = scored.metrics(classifier) if scored else {"warnings": []}
        metrics["warnings"] += outcome.warnings
        if not outcome.held_out:
            metrics["warnings"].append(
                "No image could be held out, so the probabilities are not calibrated. "
                "Each class needs at least two images, or two groups."
            )
        metrics["curves"] = outcome.curves
        metrics["training"] = {
            "effort": job.options.effort,
            **outcome.facts,
            "training_images": len(outcome.learnt_from),
            "image_size": loaded.preprocessing.size[0],
            "device": device.type,
            "precision": str(dtype).removeprefix("torch."),
            "seed": job.options.seed,
        }
        describe_model(loaded, folder, metrics)
        widest = outcome.cross_validated and _held_out(outcome.cross_validated, task, classifier)
        report = results / REPORT_FILE
        write_report(report, classifier, metrics, scored, widest or held_out, catalog.skipped)
        write_json(results / DATA_FILE, summarize(catalog))
        _keep_examples(
            results / EXAMPLES_FOLDER, classifier, scored.examples if scored else task.train
        )


def _held_out(outcome: Outcome, task: Task, classifier: Classifier) -> Scored | None:
    if not outcome.held_out:
        return None
    truth = truth_table(outcome.held_out, task.ids, len(task.labels))
    return Scored(
        outcome.held_out, classifier.activate(outcome.logits), truth, outcome.evaluated_on
    )


def _keep_examples(folder: Path, classifier: Classifier, examples: list[Example]) -> None:
    """An image each of a few classes, for `--demo` to offer."""
    folder.mkdir()
    one_each = {example.labels: example for example in examples}
    for place, example in enumerate(list(one_each.values())[:DEMO_EXAMPLES]):
        image = classifier.preprocessing.decode(example.source).image
        save_png(thumbnail(image, 512), folder / f"{place}.png")
