"""`hf-vit optimize`: measure the forms, choose, confirm on other images, save."""

import copy
import math
import os
import random
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_vit.console import progress, say
from hf_vit.data.catalog import Catalog, classes_of
from hf_vit.data.examples import Example
from hf_vit.data.splits import assign_folds, units
from hf_vit.errors import HfVitError
from hf_vit.inference.cascade import Cascade, Stage, save_plan
from hf_vit.inference.classifier import Classifier
from hf_vit.inference.int8 import has_int8, quantized
from hf_vit.inference.runtime import pixel_batches
from hf_vit.models.base import Encoder
from hf_vit.optimize.calibration import calibrate
from hf_vit.optimize.forms import Form, batches, refit, sizes, timed_features
from hf_vit.optimize.search import Judge, Plan, best_plan
from hf_vit.reports.metrics import wilson_interval
from hf_vit.reports.scoring import TRAINED_FILE, match_classes, truth_table
from hf_vit.weights.load import load_model
from hf_vit.weights.save import run_folder, staged, write_model

MOST_IMAGES, FEWEST_IMAGES, CALIBRATION_IMAGES = 1200, 6, 32
# Below this share of the original's accuracy, still smaller sizes are not worth trying.
HOPELESS = 0.7


def _choose_images(
    catalog: Catalog, classifier: Classifier
) -> tuple[list[Example], list[Example], dict[str, int] | None]:
    """Images to search on and images to confirm on, and their classes' ids if they have labels."""
    images, ids = catalog.split("train", "validation"), None
    if len(classes_of(images)) > 1:
        ids = match_classes(classes_of(images), classifier)
        images = [each for each in images if all(label in ids for label in each.labels or ())]
    else:  # A lone folder's name is no label.
        images += [example for example in catalog.unlabelled if example.split != "test"]
    together = units(images)
    if len(together) < FEWEST_IMAGES:
        raise HfVitError(
            f"{catalog.name} has {len(together)} distinct images or groups outside a test split, "
            f"which is never searched on. Give at least {FEWEST_IMAGES}, and a few hundred if you can."
        )
    random.Random(0).shuffle(together)
    confirm = [images[n] for unit in together[::3] for n in unit][: MOST_IMAGES // 3]
    del together[::3]
    return [images[n] for unit in together for n in unit][: 2 * MOST_IMAGES // 3], confirm, ids


def _measure_forms(
    classifier: Classifier,
    int8: Encoder | None,
    images: list[Example],
    pixels: Tensor,
    truth: Tensor | None,
) -> tuple[list[Form], Judge]:
    model, own = classifier.model, classifier.preprocessing.size
    head = model.head.weight.cpu(), model.head.bias.cpu()
    features, seconds = timed_features(classifier, model.encoder, pixels, own)
    judge = Judge(F.linear(features, *head), truth, classifier.multi_label)
    forms = [Form(Stage(own, False, *head), judge.original, seconds)]
    folds = torch.tensor(
        assign_folds([Example(e.source, None, "train", e.group, e.digest) for e in images], 5, 0)
    )

    def show(form: Form) -> float:
        right = judge.right(form.logits).mean().item()
        say(f"  {form.stage!s:<14}{1 / form.seconds:>10.1f}{right:>12.1%}")
        return right

    say(f"  {'form':<14}{'images/s':>10}{'agreement' if truth is None else 'accuracy':>12}")
    best, encoder = show(forms[0]), model.encoder
    for size in progress("Trying forms", sizes(classifier), unit="form"):
        if size == own and int8 is None:
            continue
        used = int8 if size == own and int8 else encoder
        features, seconds = timed_features(classifier, used, pixels, size)
        *fitted, logits = refit(*head, features, judge.original, folds)
        forms.append(Form(Stage(size, used is int8, *fitted), logits, seconds))
        right = show(forms[-1])
        if (
            used is int8
            and size == own
            and seconds < 0.9 * forms[0].seconds
            and right > 0.95 * best
        ):
            encoder = used  # It earns its place in the smaller sizes too.
        if size != own and right < HOPELESS * best:
            break
    return forms, judge


def _timed_logits(
    classifier: Classifier, run: Callable[[Tensor], Tensor], pixels: Tensor
) -> tuple[Tensor, float]:
    with torch.inference_mode(), classifier.runtime.autocast():
        run(next(batches(classifier, pixels)))
        start = time.perf_counter()
        logits = torch.cat([run(batch).cpu() for batch in batches(classifier, pixels)])
    return logits, len(pixels) / (time.perf_counter() - start)


def optimize(
    model: str | os.PathLike,
    catalog: Catalog,
    out: Path,
    max_drop: float = 1.0,
    device: str | None = None,
    dtype: str | None = None,
) -> dict[str, Any]:
    """`max_drop` is in points of accuracy or, with no labels, of agreement with the original."""
    if not 0 <= max_drop <= 100:
        raise HfVitError("--max-drop is in points, from 0 to 100.")
    loaded = load_model(model)
    classifier = Classifier(copy.deepcopy(loaded), device, dtype, optimized=False)
    original, runtime, preprocessing = (
        loaded.require_head(),
        classifier.runtime,
        loaded.preprocessing,
    )
    search, confirm, ids = _choose_images(catalog, classifier)

    def read(images: list[Example]) -> tuple[Tensor, Tensor | None]:
        parts = pixel_batches((each.source for each in images), preprocessing, 64)
        truth = ids and torch.from_numpy(truth_table(images, ids, len(classifier.labels)))
        return torch.cat([part.whole() for part in parts]), truth if ids else None

    say(f"Searching on {len(search):,} images; {len(confirm):,} others will confirm the result.")
    pixels, truth = read(search)
    codings, int8 = {}, None
    if has_int8(runtime):
        sample = preprocessing.normalize(pixels[:CALIBRATION_IMAGES]).split(4)
        # Every second batch is small, since the same codings serve every size.
        small = sizes(classifier)[len(sizes(classifier)) // 2]
        sample = [
            F.interpolate(x, small, mode="bicubic", antialias=True) if n % 2 else x
            for n, x in enumerate(sample)
        ]
        codings = calibrate(original.encoder, sample)
        int8 = quantized(original.encoder, codings, runtime.dtype)
    forms, judge = _measure_forms(classifier, int8, search, pixels, truth)

    pixels, truth = read(confirm)
    before, speed_before = _timed_logits(classifier, classifier.logits, pixels)
    check = Judge(before, truth, classifier.multi_label)
    plans = [best_plan(forms, judge, max_drop / 100 * share) for share in (1, 0.5, 0)]
    safer = [best_plan([forms[0], form], judge, 0) for form in forms[1:]]
    plans += [min(safer or plans, key=lambda plan: plan.seconds), Plan([forms[0].stage], 0, 0)]
    rejected: list[str] = []
    for plan in plans:
        if str(plan) in rejected:
            continue
        stages = [stage.to(runtime.device) for stage in plan.stages]
        cascade = Cascade(classifier.model, preprocessing, stages, int8)
        after, speed = _timed_logits(classifier, cascade, pixels)
        losses = check.losses(after)
        if 100 * losses.mean() <= max_drop + 1e-6:
            break
        say(
            f"{plan} lost {100 * losses.mean():.1f} points on the other images; trying a safer form."
        )
        rejected.append(str(plan))
    facts = {
        "form": str(plan),
        "measure": "agreement" if ids is None else "accuracy",
        "images_per_second": {"before": speed_before, "after": speed},
        "score": {
            "before": check.right(before).mean().item(),
            "after": check.right(after).mean().item(),
        },
        "drop": 100 * losses.mean().item(),
        "drop_upper_bound": 100 * _upper_bound(losses),
        "max_drop": max_drop,
        "search_images": len(search),
        "confirmation_images": len(confirm),
        "rejected": rejected,
        "tried": [
            {
                "form": str(f.stage),
                "images_per_second": 1 / f.seconds,
                "score": judge.right(f.logits).mean().item(),
            }
            for f in forms
        ],
    }
    with staged(out) as folder:
        write_model(loaded, folder)
        uses_int8 = any(stage.int8 for stage in plan.stages)
        save_plan(folder, original, plan.stages, codings if uses_int8 else {}, facts)
    _carry_over_trained(loaded.folder, out)
    return facts


def _upper_bound(losses: Tensor) -> float:
    """On the true drop, with 95% confidence (after Newcombe's interval for a difference)."""
    count, broken, mended = len(losses), int((losses > 0).sum()), int((losses < 0).sum())
    above = wilson_interval(broken, count, z=1.645)[1] - broken / count
    below = mended / count - wilson_interval(mended, count, z=1.645)[0]
    return (broken - mended) / count + math.hypot(above, below)


def _carry_over_trained(source: Path | None, out: Path) -> None:
    """So that `evaluate` still leaves out the training images."""
    record = source and run_folder(source) / TRAINED_FILE
    if record and record.exists() and record.parent != run_folder(out):
        run_folder(out).mkdir(exist_ok=True)
        shutil.copyfile(record, run_folder(out) / TRAINED_FILE)


def describe(facts: dict[str, Any]) -> str:
    speed, score = facts["images_per_second"], facts["score"]
    lines = [
        f"Chosen: {facts['form']}.",
        f"On {facts['confirmation_images']:,} images that the search did not see: "
        f"{speed['before']:.1f} → {speed['after']:.1f} images/s "
        f"({speed['after'] / speed['before']:.1f}×), "
        f"{facts['measure']} {score['before']:.1%} → {score['after']:.1%}.",
    ]
    if facts["drop_upper_bound"] > facts["max_drop"]:
        lines.append(
            f"Those are too few to be sure: the drop could be up to {facts['drop_upper_bound']:.1f} "
            "points. `hf-vit evaluate` on more images narrows that."
        )
    return "\n".join(lines)
