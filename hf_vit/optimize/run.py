"""`hf-vit optimize`: measure the forms, choose, confirm on other images, save."""

import copy
import math
import random
from dataclasses import replace
from itertools import chain, cycle
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_vit.console import say
from hf_vit.data.catalog import Catalog, classes_of
from hf_vit.data.examples import Example
from hf_vit.data.splits import assign_folds, units
from hf_vit.errors import HfVitError
from hf_vit.features.runtime import pixel_batches
from hf_vit.inference.classifier import Classifier
from hf_vit.inference.optimized.cascade import Cascade, save_plan
from hf_vit.inference.optimized.int8 import has_int8, quantized
from hf_vit.models.base import Encoder
from hf_vit.optimize.forms import Trials, sizes, timed
from hf_vit.optimize.quantization import choose_quantization
from hf_vit.optimize.search import Baseline, plans
from hf_vit.reports.intervals import wilson_interval
from hf_vit.reports.scoring import match_classes, truth_of
from hf_vit.weights.load import Loaded
from hf_vit.weights.save import new_copy, record_of

MOST_IMAGES, FEWEST_IMAGES, CALIBRATION_IMAGES = 1200, 6, 32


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
    record = record_of(classifier.loaded)
    fresh = [each for each in images if not record or each.digest not in record.digests]
    if 2 * len(fresh) >= min(len(images), MOST_IMAGES):
        images = fresh
    else:
        say("The model was trained on these images, so new ones may lose more.")
    together = units(images)
    if len(together) < FEWEST_IMAGES:
        raise HfVitError(
            f"{catalog.name} has {len(together)} distinct images or groups outside a test split, "
            f"which is never searched on. Give at least {FEWEST_IMAGES}; hundreds are better."
        )
    random.Random(0).shuffle(together)
    confirm = _in_turns(together[::3], MOST_IMAGES // 3)
    del together[::3]
    search = _in_turns(together, 2 * MOST_IMAGES // 3)
    return [images[n] for n in search], [images[n] for n in confirm], ids


def _in_turns(groups: list[list[int]], most: int) -> list[int]:
    """One of each group, then a second of each, so that no large group crowds the others out."""
    chance = random.Random(0)
    turns = (enumerate(chance.sample(group, min(most, len(group)))) for group in groups)
    return [n for _, n in sorted(chain(*turns), key=lambda pair: pair[0])[:most]]


def _quantization(original: Encoder, classifier: Classifier, pixels: Tensor) -> dict[str, Tensor]:
    """Every second batch is small, since the same quantization serve every size."""
    own, *smaller = sizes(classifier)
    both = cycle([own, *smaller[1:2]])
    batches = classifier.preprocessing.normalize(pixels[:CALIBRATION_IMAGES]).split(4)
    resized = [F.interpolate(x, next(both), mode="bicubic", antialias=True) for x in batches]
    return choose_quantization(original, resized)


def optimize(
    loaded: Loaded,
    catalog: Catalog,
    out: Path,
    max_drop: float = 1.0,
    device: str | None = None,
    dtype: str | None = None,
) -> dict[str, Any]:
    """`max_drop` is in points of accuracy or, with no labels, of agreement with the original."""
    if not 0 <= max_drop <= 100:
        raise HfVitError("--max-drop is in points, from 0 to 100.")
    if loaded.model.config.bag_pooling or catalog.has_bags:
        raise HfVitError("Optimizing is for models and data of single images, not of bags.")
    classifier = Classifier(copy.deepcopy(loaded), device, dtype, optimized=False)
    original, runtime = loaded.require_head(), classifier.runtime
    search, confirm, ids = _choose_images(catalog, classifier)

    def read(images: list[Example]) -> tuple[Tensor, Tensor | None]:
        parts = pixel_batches((each.source for each in images), loaded.preprocessing, 64)
        pixels, classes = torch.cat([part.whole() for part in parts]), len(classifier.labels)
        return pixels, torch.from_numpy(truth_of(images, ids, classes)) if ids else None

    say(f"Searching on {len(search):,} images; {len(confirm):,} others will confirm the result.")
    pixels, truth = read(search)
    quantization = _quantization(original.encoder, classifier, pixels) if has_int8(runtime) else {}
    int8 = quantized(original.encoder, quantization, runtime.dtype) if quantization else None
    cascade = Cascade(classifier.model, loaded.preprocessing, [], int8)
    # The heads learn the original's logits, so labels play no part in their folds.
    folds = torch.tensor(assign_folds([replace(each, labels=None) for each in search], 5, 0))
    trials = Trials(classifier, cascade, pixels, truth, folds)
    candidates = plans(trials.run(), trials.baseline, max_drop / 100)

    pixels, truth = read(confirm)
    before, seconds_before = timed(classifier, classifier.logits, pixels)
    check, rejected = Baseline(before, truth, classifier.task), []
    for plan in {str(plan): plan for plan in candidates}.values():
        cascade.stages = [stage.to(runtime.device) for stage in plan.stages]
        after, seconds = timed(classifier, cascade, pixels)
        losses = check.losses(after)
        drop = 100 * losses.mean().item()
        if losses.sum() <= round(max_drop / 100 * len(losses)):  # Images come whole.
            break
        say(f"{plan}: lost {drop:.1f} points on the other images. Trying a safer one.")
        rejected.append(str(plan))
    facts = {
        "form": str(plan),
        "measure": "agreement" if ids is None else "accuracy",
        "images_per_second": {"before": 1 / seconds_before, "after": 1 / seconds},
        "score": {"before": check.score(before), "after": check.score(after)},
        "drop": drop,
        "drop_upper_bound": 100 * _upper_bound(losses),
        "max_drop": max_drop,
        "search_images": len(search),
        "confirmation_images": len(confirm),
        "rejected": rejected,
        "tried": [
            {
                "form": str(trial.stage.form),
                "images_per_second": 1 / trial.seconds,
                "score": trials.baseline.score(trial.logits),
            }
            for trial in trials.done
        ],
    }
    with new_copy(loaded, out) as folder:
        uses_int8 = any(stage.form.int8 for stage in plan.stages)
        save_plan(folder, original, plan.stages, quantization if uses_int8 else {}, facts)
    return facts


def _upper_bound(losses: Tensor) -> float:
    """On the true drop, with 95% confidence (after Newcombe's interval for a difference)."""
    count, broken, mended = len(losses), int((losses > 0).sum()), int((losses < 0).sum())
    above = wilson_interval(broken, count, 0.9)[1] - broken / count
    below = mended / count - wilson_interval(mended, count, 0.9)[0]
    return (broken - mended) / count + math.hypot(above, below)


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
            f"Those are too few to be sure: the drop could reach {facts['drop_upper_bound']:.1f} "
            "points. `hf-vit evaluate` on more images narrows that."
        )
    return "\n".join(lines)
