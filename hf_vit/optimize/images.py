"""The user's images, with the original's answers, shared out among the steps of a search."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hf_vit.console import progress
from hf_vit.data.augment import DRAWS, Augmentation
from hf_vit.data.catalog import Catalog, classes_of
from hf_vit.data.examples import Example
from hf_vit.data.preprocess import Preprocessing
from hf_vit.data.splits import ALWAYS_TRAIN, assign_folds, unit_numbers, units
from hf_vit.errors import HfVitError
from hf_vit.features.runtime import pixel_batches
from hf_vit.features.store import FeatureStore
from hf_vit.heads.calibration import fit_temperature
from hf_vit.heads.selection import select_probe
from hf_vit.heads.task import Targets, Task, truth_table
from hf_vit.inference.classifier import Classifier
from hf_vit.optimize.budget import Reference
from hf_vit.reports.scoring import match_classes
from hf_vit.train.copies import Likeness, mark
from hf_vit.weights.record import Record

FEWEST_IMAGES = 6
# Fewer labels say too little of how often the original is right when it is unsure.
LABELS_FOR_CALIBRATION = 50
# Where images are few, each is also seen cropped, mirrored and recoloured, up to this many in all.
MOST_VIEWS = 4
VIEWS = Augmentation(min_crop=0.6, flips="mirror", colour=0.15)


def usable_images(catalog: Catalog, classifier: Classifier) -> tuple[list[Example], dict[str, int]]:
    """All outside a test split, and their classes' ids. Other labels are taken off."""
    images, ids = catalog.split("train", "validation"), {}
    if len(classes_of(images)) > 1:  # A lone folder's name is no label.
        ids = match_classes(classes_of(images), classifier)
        images = [each for each in images if all(label in ids for label in each.labels or ())]
    unlabelled = [replace(each, labels=None) for each in catalog.unlabelled if each.split != "test"]
    images = [each if ids else replace(each, labels=None) for each in images] + unlabelled
    if (count := len(units(images))) < FEWEST_IMAGES:
        raise HfVitError(
            f"{catalog.name} has {count} distinct images or groups outside a test split, "
            f"which is never searched on. Give at least {FEWEST_IMAGES}; hundreds are better."
        )
    return images, ids


def in_turns(groups: list[list[int]]) -> list[int]:
    """One of each group, then a second of each, so that no large group crowds the others out."""
    chance = random.Random(0)
    turns = (enumerate(chance.sample(group, len(group))) for group in groups)
    return [row for _, row in sorted(chain(*turns), key=lambda pair: pair[0])]


def most_telling(images: list[Example], record: Record) -> list[Example]:
    """New images first, and last those that the encoder was tuned on."""
    groups = units(images)
    random.Random(0).shuffle(groups)

    def familiarity(image: Example) -> int:
        return (image.digest in record.digests) + (image.digest in (record.tuned_on or ()))

    return sorted((images[row] for row in in_turns(groups)), key=familiarity)


@dataclass
class Images:
    """Images with what the original makes of them."""

    examples: list[Example]
    features: Tensor
    reference: Reference
    truth: Tensor  # booleans [images, classes]; all false without a label
    is_labelled: Tensor
    can_confirm: Tensor  # false where nothing tells how the original would answer it as a new image

    def take(self, chosen: list[int]) -> "Images":
        rows = torch.tensor(chosen, dtype=torch.long)
        return Images(
            [self.examples[row] for row in chosen],
            self.features[rows],
            self.reference.take(rows),
            self.truth[rows],
            self.is_labelled[rows],
            self.can_confirm[rows],
        )


def original_features(
    classifier: Classifier, store: FeatureStore | None, examples: list[Example]
) -> Tensor:
    """Those that training left in the model's run folder are not computed again."""
    config, digests = classifier.model.config, [each.digest for each in examples]
    missing = set(store.missing(digests) if store else digests)
    is_new = torch.tensor([digest in missing for digest in digests])
    features = torch.zeros(len(examples), config.pooled_size)
    if store and not is_new.all():
        stored = store.get([digest for digest in digests if digest not in missing])
        features[~is_new] = stored.read_out(config.read_out)[:]
    sources = [each.source for each in examples if each.digest in missing]
    features[is_new] = torch.from_numpy(classifier.embed(progress("Reading features", sources)))
    return features


def targets_from(truth: Tensor, task: Task) -> Targets:
    """`truth` is booleans [images, classes]."""
    count, classes = truth.shape
    labels = task.encode([row.nonzero()[:, 0].tolist() for row in truth], classes)
    return Targets(task, labels, torch.ones(count), classes)


def answered(
    classifier: Classifier,
    examples: list[Example],
    features: Tensor,
    ids: dict[str, int],
    record: Record,
) -> Images:
    """It marks the examples' look-alikes, which then stay together."""
    task, classes, head = classifier.task, len(classifier.labels), classifier.model.head
    mark(examples, Likeness.among(examples, features).sets(range(len(examples))))
    actual = head(features.to(head.weight.device)).cpu()
    is_labelled = torch.tensor([each.labels is not None for each in examples])
    own_ids = [[ids[label] for label in each.labels or ()] for each in examples]
    truth = torch.from_numpy(truth_table(own_ids, classes))
    # An image that the head was fitted on had the label that the head now gives it, nearly always.
    answers = torch.from_numpy(task.decide(task.probabilities(actual).numpy()))
    targets = targets_from(torch.where(is_labelled[:, None], truth, answers), task)
    rows, held_out = _cross_validated(examples, features, targets, record, classifier)
    logits = actual.index_copy(0, rows, held_out)
    can_confirm = torch.tensor([each.digest not in record.digests for each in examples])
    can_confirm[rows] = True
    for unit in units(examples):
        if any(examples[row].digest in (record.tuned_on or ()) for row in unit):
            can_confirm[unit] = False
    reference, scored = Reference(task, logits, actual - logits), is_labelled & can_confirm
    if scored.sum() >= LABELS_FOR_CALIBRATION:
        reference.calibration = fit_temperature(logits[scored], targets.take(scored)).factor
    return Images(examples, features, reference, truth, is_labelled, can_confirm)


def _cross_validated(
    examples: list[Example],
    features: Tensor,
    targets: Targets,
    record: Record,
    classifier: Classifier,
) -> tuple[Tensor, Tensor]:
    """Rows that the head was fitted on, and their logits from heads that were not."""
    fitted = [row for row, each in enumerate(examples) if each.digest in record.digests]
    rows = torch.tensor(fitted, dtype=torch.long)
    own = [examples[row] for row in fitted]
    folds = torch.tensor(assign_folds(own, 5, 0, record.tuned_on or ()))
    if (folds == ALWAYS_TRAIN).all():
        return rows[:0], torch.zeros(0, targets.classes)
    device = classifier.runtime.device
    selection = select_probe([features[rows]], targets.take(rows), folds, device)
    held_out, logits = selection.predict_held_out(folds, torch.tensor(unit_numbers(own)))
    return rows[held_out], logits


class Shares(NamedTuple):
    """No group, and no set of look-alikes, is in two of them."""

    learn: Images  # a student
    search: Images
    confirm: Images


def shared_out(images: Images, for_search: int, for_confirmation: int) -> Shares:
    """With few images, up to two thirds confirm."""
    groups = units(images.examples)
    random.Random(0).shuffle(groups)
    groups.sort(key=lambda group: not images.can_confirm[group].all())
    total, checkable = len(images.examples), sum(bool(images.can_confirm[g].all()) for g in groups)

    def dealt(wanted: int, share: float, most_groups: int) -> list[int]:
        """Whole groups are taken, at least that share of them, and then `wanted` of their rows."""
        sizes = np.cumsum([len(group) for group in groups])
        enough = int(np.searchsorted(sizes, wanted)) + 1
        count = min(most_groups, max(enough, math.floor(share * len(groups))))
        taken, groups[:] = groups[:count], groups[count:]
        return in_turns(taken)[:wanted]

    wanted = min(for_confirmation, 2 * total // 3)
    confirm = dealt(wanted, min(1 / 3, wanted / total), min(checkable, 2 * len(groups) // 3))
    search = dealt(for_search, min(1 / 6, for_search / total), len(groups))
    return Shares(*map(images.take, (in_turns(groups), search, confirm)))


@dataclass
class Views:
    """Each of some images, first as it is and then altered. Rows go view after view."""

    images: Images
    count: int

    @classmethod
    def of(cls, images: Images, rows_wanted: int) -> "Views":
        count = round(rows_wanted / max(1, len(images.examples)))
        return cls(images, min(MOST_VIEWS, max(1, count)))

    def __len__(self) -> int:
        return self.count * len(self.images.examples)

    @property
    def likely_worth(self) -> float:
        """In independent images, before that is measured: a further view counts about half."""
        return (len(self) + len(self.images.examples)) / 2

    @property
    def units(self) -> np.ndarray:
        return np.tile(unit_numbers(self.images.examples), self.count)

    def batches(self, preprocessing: Preprocessing, size: int, first: int = 0) -> Iterator[Tensor]:
        """uint8 pixels, from this view on. They are the same at every call."""
        for view in range(first, self.count):
            sources = [example.source for example in self.images.examples]
            draws = torch.rand(len(sources), DRAWS, generator=torch.Generator().manual_seed(view))
            batches = pixel_batches(sources, preprocessing, size)
            for batch, own in zip(batches, draws.split(size), strict=True):
                pixels = batch.whole()
                yield VIEWS(pixels, own, preprocessing.size).round_().byte() if view else pixels

    def reference(self, classifier: Classifier) -> Reference:
        """What the head remembers of an image, it is taken to remember of its views."""
        plain, runtime = self.images.reference, classifier.runtime
        size = runtime.batch_size(classifier.preprocessing)
        altered = self.batches(classifier.preprocessing, size, first=1)
        actual = [classifier.logits(runtime.send(pixels)).cpu() for pixels in altered]
        memory = plain.memory.repeat(self.count, 1)
        return replace(plain, logits=torch.cat([plain.actual, *actual]) - memory, memory=memory)
