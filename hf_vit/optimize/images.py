"""The user's images, with the original's answers, shared out among the steps of a search."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hf_vit.console import progress, say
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
from hf_vit.heads.task import Targets, Task
from hf_vit.inference.classifier import Classifier
from hf_vit.optimize.budget import Reference
from hf_vit.optimize.search import MOST_COUNTED_IN_A_GROUP
from hf_vit.reports.scoring import match_classes, truth_of
from hf_vit.train.copies import Likeness, mark
from hf_vit.train.earlier import has_frozen_encoder, was_trained_here, whole_record
from hf_vit.weights.load import Loaded
from hf_vit.weights.record import Record

FEWEST_IMAGES = 6
# Fewer labels say too little of how often the original is right when it is unsure.
LABELS_FOR_CALIBRATION = 50
# Where images are few, each is also seen cropped, mirrored and recoloured, up to this many in all.
MOST_VIEWS = 4
VIEWS = Augmentation(min_crop=0.6, flips="mirror", colour=0.15)
NO_RECORD = (
    "There is no whole record of what this model was trained on, so these images count as its "
    "training images. If they are not, add --unseen."
)


def usable_images(catalog: Catalog, classifier: Classifier) -> tuple[list[Example], dict[str, int]]:
    """All outside a test split, and their classes' ids. Labels that do not fit are taken off."""
    images, ids = catalog.split("train", "validation"), {}
    if len(classes_of(images)) > 1:  # A lone folder's name is no label.
        ids = match_classes(classes_of(images), classifier)

    def fits(labels: tuple[str, ...]) -> bool:
        is_one_too_many_or_few = classifier.task.is_exclusive and len(labels) != 1
        return bool(ids) and set(labels) <= ids.keys() and not is_one_too_many_or_few

    images = [each if fits(each.labels or ()) else replace(each, labels=None) for each in images]
    images += [replace(each, labels=None) for each in catalog.unlabelled if each.split != "test"]
    if (count := len(units(images))) < FEWEST_IMAGES:
        raise HfVitError(
            f"{catalog.name} has {count} distinct images or groups outside a test split, "
            f"which is never searched on. Give at least {FEWEST_IMAGES}; hundreds are better."
        )
    return images, ids


def known_images(loaded: Loaded, images: list[Example], are_unseen: bool) -> Record:
    """What the model has learnt from or, without a record of that, may have.

    The other images of a group that the encoder was tuned on count as tuned on.
    """
    record = whole_record(loaded)
    digests, tuned_on = record.digests, record.tuned_on or frozenset()
    if was_trained_here(loaded) and not record.is_complete and not are_unseen:
        say(NO_RECORD)
        digests = frozenset(each.digest for each in images)
        tuned_on = tuned_on if has_frozen_encoder(loaded) else digests
    groups = ({images[row].digest for row in unit} for unit in units(images))
    return Record(digests, tuned_on.union(*(own for own in groups if own & tuned_on)))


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
    classifier: Classifier, store: FeatureStore | None, examples: list[Example], most_new: int
) -> tuple[list[Example], Tensor]:
    """Of all examples whose features training has kept, and of the first `most_new` others."""
    config, digests = classifier.model.config, [each.digest for each in examples]
    missing = set(store.missing(digests) if store else digests)
    too_late = set([digest for digest in digests if digest in missing][most_new:])
    examples = [each for each in examples if each.digest not in too_late]
    is_new = torch.tensor([each.digest in missing for each in examples])
    features = torch.zeros(len(examples), config.pooled_size)
    if store and not is_new.all():
        stored = store.get([each.digest for each in examples if each.digest not in missing])
        features[~is_new] = stored.read_out(config.read_out)[:]
    sources = [each.source for each in examples if each.digest in missing]
    features[is_new] = torch.from_numpy(classifier.embed(progress("Reading features", sources)))
    return examples, features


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
    truth = torch.from_numpy(truth_of(examples, ids, classes))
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
        # A fit to few labels errs towards doubt, which would make a changed answer look cheap.
        reference.calibration = max(1, fit_temperature(logits[scored], targets.take(scored)).factor)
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

    def dealt(wanted: int, most_groups: int) -> list[int]:
        """Whole groups are taken, and then `wanted` of their rows."""
        sizes = np.cumsum([min(len(group), MOST_COUNTED_IN_A_GROUP) for group in groups])
        count = min(most_groups, int(np.searchsorted(sizes, wanted)) + 1)
        taken, groups[:] = groups[:count], groups[count:]
        return in_turns(taken)[:wanted]

    wanted = min(for_confirmation, 2 * total // 3)
    confirm = dealt(wanted, min(checkable, 2 * len(groups) // 3))
    search = dealt(for_search, len(groups))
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
        groups = len(np.unique(self.units))
        return min((len(self) + len(self.images.examples)) / 2, MOST_COUNTED_IN_A_GROUP * groups)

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
