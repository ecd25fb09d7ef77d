"""What a search found, as figures, as text and as a model folder."""

from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

from hf_vit.data.examples import Example
from hf_vit.data.slides.bags import digests_of
from hf_vit.heads.verdicts import Verdicts
from hf_vit.inference.optimized.stored import Plan, save_plan
from hf_vit.optimize.confirm import Confirmation
from hf_vit.optimize.search import Confirmed
from hf_vit.reports.metrics import SPECIFICITY
from hf_vit.reports.scoring import Scored
from hf_vit.train.earlier import was_trained_here, whole_record
from hf_vit.weights.load import Loaded, assemble, reconfigured
from hf_vit.weights.record import Record
from hf_vit.weights.save import new_version, record_of, saved_metrics


class Found(NamedTuple):
    plan: Plan
    confirmation: Confirmation
    result: Confirmed
    stands_alone: bool  # whether a student answers everything, as an ordinary model
    student_base: str | None  # a Hub id, unless it started from the original
    student_images: list[Example]
    search_images: list[Example]


def facts_of(found: Found, max_drop: float) -> dict[str, Any]:
    confirmation, result, images = found.confirmation, found.result, found.confirmation.views.images
    first, *rest = (stage.form for stage in found.plan.stages)
    later = [f", then {form} for {result.reaching(n):.0%}" for n, form in enumerate(rest, 1)]
    before, after = confirmation.trials.original.seconds, confirmation.seconds(result)
    return {
        "form": "".join([str(first), *later]),
        "is_student": found.stands_alone,
        "student_base": found.student_base,
        "measure": "accuracy" if confirmation.has_labels else "agreement",
        "images_per_second": {"before": 1 / before, "after": 1 / after},
        "score": {
            "before": confirmation.score(confirmation.reference.logits),
            "after": confirmation.score(result.logits),
        },
        "drop": 100 * confirmation.drop(result.logits),
        "drop_upper_bound": 100 * result.upper_bound,
        "max_drop": max_drop,
        "confirmation_images": int(images.is_labelled.sum())
        if confirmation.has_labels
        else len(images.examples),
    }


def describe(facts: dict[str, Any]) -> str:
    if why := facts.get("declined"):
        return f"Kept the exact model. {why}"
    speed, score = facts["images_per_second"], facts["score"]
    return (
        f"Chosen: {facts['form']}.\n"
        f"Speed, without reading the files: {speed['before']:.1f} → {speed['after']:.1f} images/s "
        f"({speed['after'] / speed['before']:.1f}×).\n"
        "On images that the search did not see: "
        f"{facts['measure']} {score['before']:.1%} → {score['after']:.1%}.\n"
        f"With 95% confidence, it loses at most {facts['drop_upper_bound']:.2f} points on images "
        "like these."
    )


def _metrics_of_weights(loaded: Loaded) -> dict[str, Any]:
    """Without those of a cascade that the folder may have."""
    metrics = (saved_metrics(loaded.folder) if loaded.is_ours else None) or {}
    return metrics.get("original", metrics)


def is_student(loaded: Loaded) -> bool:
    return bool(_metrics_of_weights(loaded).get("optimized"))


def save_exact(loaded: Loaded, out: Path) -> None:
    verdicts, metrics = Verdicts.of(loaded), _metrics_of_weights(loaded)
    with new_version(loaded, loaded, out, record_of(loaded), metrics) as folder:
        if verdicts:
            verdicts.save(folder, loaded)


def _metrics(found: Found) -> dict[str, Any]:
    confirmation, images = found.confirmation, found.confirmation.views.images
    if not confirmation.has_labels:
        return {"warnings": []}
    examples = list(compress(images.examples, images.is_labelled.tolist()))
    name = "confirmation" + ", corrected for training" * bool(images.reference.memory.any())
    scored = Scored(examples, *confirmation.labelled(found.result.logits), name)
    classifier = confirmation.trials.classifier
    return scored.metrics(classifier.labels, classifier.task, SPECIFICITY)


def _record(loaded: Loaded, found: Found) -> Record:
    record, learnt = whole_record(loaded), frozenset(digests_of(found.student_images))
    if found.stands_alone:
        tuned_on = (record.tuned_on or frozenset()) | learnt
        record = record._replace(digests=record.digests | learnt, tuned_on=tuned_on)
    is_complete = record.is_complete or not was_trained_here(loaded)
    return record._replace(
        is_complete=is_complete, imitated=learnt | digests_of(found.search_images)
    )


def _student_model(loaded: Loaded, plan: Plan) -> tuple[Loaded, Plan | None]:
    """As an ordinary model, with a plan if it is to run in int8."""
    assert plan.student is not None
    [stage], (encoder, quantization), original = plan.stages, plan.student, loaded.model.config
    config = reconfigured(
        encoder.config, id2label=original.id2label, problem_type=original.problem_type
    )
    tensors = encoder.state_dict() | {"head.weight": stage.weight, "head.bias": stage.bias}
    preprocessing = loaded.preprocessing.at_size(stage.form.size)
    student = replace(loaded, model=assemble(config, tensors), preprocessing=preprocessing)
    own_stage = replace(stage, form=stage.form._replace(student=False))
    in_int8 = Plan([own_stage], quantization, None, plan.probability_floor)
    return student, in_int8 if stage.form.int8 else None


def save_found(loaded: Loaded, found: Found, facts: dict[str, Any], out: Path) -> None:
    earlier = _metrics_of_weights(loaded)
    metrics = _metrics(found) | {"optimized": facts}
    metrics |= {"training": earlier["training"]} if "training" in earlier else {}
    plan: Plan | None = found.plan
    if found.stands_alone:
        model, plan = _student_model(loaded, found.plan)
        familiarity, floor = found.plan.stages[0].familiarity, found.plan.probability_floor
        verdicts = familiarity.with_floor(floor) if familiarity and floor is not None else None
    else:
        model, verdicts, metrics["original"] = loaded, Verdicts.of(loaded), earlier
    with new_version(loaded, model, out, _record(loaded, found), metrics) as folder:
        if verdicts:
            verdicts.save(folder, model)
        if plan:
            save_plan(folder, model.require_head(), plan, facts)
