"""`hf-vit evaluate`."""

from itertools import count
from pathlib import Path
from typing import Any

import torch

from hf_vit.data.catalog import Catalog
from hf_vit.errors import HfVitError
from hf_vit.inference.classifier import Classifier
from hf_vit.reports.audit import wrong_labels
from hf_vit.reports.html import Report, write_report
from hf_vit.reports.scoring import LEFT_OUT, NO_RECORD, score_examples, share_a_group
from hf_vit.reports.seen_before import NO_FEATURES, have_near_copies, training_features
from hf_vit.weights.folder import (
    EVALUATION,
    METRICS_FILE,
    REPORT_FILE,
    run_folder,
    staged,
    write_json,
)
from hf_vit.weights.save import record_of


def next_report_folder(model: str) -> Path:
    """A new folder in the model's run folder, which for a Hub model lies in the current one."""
    runs = run_folder(Path(model if Path(model).is_dir() else Path(model).name))
    return next(new for n in count(1) if not (new := runs / f"evaluation-{n}").exists())


def evaluate(
    classifier: Classifier, catalog: Catalog, out: Path, keep_trained: bool, specificity: float
) -> dict[str, Any]:
    """Score the test split, or everything if there is none, and write the report to `out`."""
    catalog.require_labels(1)
    if catalog.has_bags and not classifier.pooling:
        raise HfVitError(
            "This model classifies single tiles, and the data has one label for many.\n"
            "`hf-vit predict` maps the slides."
        )
    test = catalog.split("test")
    record = record_of(classifier.loaded)
    trained = record.digests | record.imitated if record and not keep_trained else frozenset()
    name = "test split" if test else "all of the data"
    seeks_copies = bool(record and record.digests and trained) and not classifier.pooling
    training = training_features(classifier, trained) if seeks_copies else None
    features = list[torch.Tensor]() if training else None
    scored = score_examples(classifier, test or catalog.examples, name, trained, features)
    if not scored.examples:
        why, most = max(scored.left_out.items(), key=lambda item: item[1])
        raise HfVitError(
            f"Nothing is left to evaluate: {most:,} images were left out, {LEFT_OUT[why]}.\n"
            "Name other images, or add --keep-trained to score the training images too."
        )
    if training and features is not None:
        if not features:  # An optimized form reads others.
            features = [torch.from_numpy(classifier.embed(e.source for e in scored.examples))]
        scored.has_copy_in_training = have_near_copies(classifier, training, torch.cat(features))
    if test:
        scored.has_group_in_training = share_a_group(scored.examples, catalog.split("train"))
    metrics = scored.metrics(classifier.labels, classifier.task, specificity)
    metrics |= {"unit": "bags"} if catalog.has_bags else {}
    metrics["skipped_files"] = len(catalog.skipped)
    if classifier.loaded.is_ours and not keep_trained and not (record and record.is_complete):
        metrics["warnings"].append(NO_RECORD)
    if seeks_copies and not training:
        metrics["warnings"].append(NO_FEATURES)
    metrics["warnings"] += catalog.warnings
    metrics["read_as"] = catalog.read_as
    with staged(out, EVALUATION) as folder:
        write_json(folder / METRICS_FILE, metrics)
        suspects = wrong_labels(scored, None, classifier.labels, classifier.task)
        model = str(
            classifier.folder
            if classifier.loaded.is_ours
            else classifier.loaded.base_model or classifier.folder
        )
        report = Report(model, catalog, metrics, scored, suspects)
        write_report(folder / REPORT_FILE, classifier, report)
    return metrics | {"report": str(out / REPORT_FILE)}
