"""The images and classes that a run learns."""

import math
import random
from typing import Any

import numpy as np
import torch

from hf_vit.data.catalog import Catalog
from hf_vit.data.examples import Example
from hf_vit.heads.linear_probe import Head
from hf_vit.heads.task import MULTI_LABEL, SINGLE_LABEL, Targets, Task
from hf_vit.models.base import Encoder, ImageClassifier
from hf_vit.train.earlier import Earlier
from hf_vit.weights.load import assemble, reconfigured

# Under this many images a class, validation cannot show a gain, and class names still help.
FEW_IMAGES_A_CLASS = 10


def has_few_images(images: int, classes: int) -> bool:
    return images < FEW_IMAGES_A_CLASS * classes


def sample_by_class(
    examples: list[Example], count: int, least_a_class: int, seed: int
) -> list[Example]:
    """As many of each class, from as many classes as there is room for."""
    by_class: dict[tuple[str, ...] | None, list[Example]] = {}
    for example in random.Random(seed).sample(examples, len(examples)):
        by_class.setdefault(example.labels, []).append(example)
    each = max(least_a_class, math.ceil(count / len(by_class)))
    return [example for members in by_class.values() for example in members[:each]][:count]


class TrainingSet:
    def __init__(self, catalog: Catalog, earlier: Earlier, balance_classes: bool) -> None:
        self.train = catalog.split("train")
        new = [name for name in catalog.classes("train") if name not in earlier.classes]
        self.labels = [*earlier.classes, *new]
        self.ids = {label: index for index, label in enumerate(self.labels)}
        self.task: Task = earlier.task or (MULTI_LABEL if catalog.multi_label else SINGLE_LABEL)
        self.validation = [
            example
            for example in catalog.split("validation")
            if self.knows(example) and example.digest not in earlier.seen
        ]
        # Validation images that we set aside are the user's training images, and a head, which is
        # checked by cross-validation, learns from them too.
        self.pool = self.train + self.validation if catalog.made_validation else self.train
        self.has_few_images = has_few_images(len(self.train), len(self.labels))
        ids = [index for example in self.train for index in self.class_ids(example)]
        self.counts = np.bincount(ids, minlength=len(self.labels))
        self._weights = self.counts.mean() / self.counts.clip(1) if balance_classes else None

    def knows(self, example: Example) -> bool:
        return all(label in self.ids for label in example.labels or ())

    def class_ids(self, example: Example) -> list[int]:
        return [self.ids[label] for label in example.labels or ()]

    def targets(self, examples: list[Example]) -> Targets:
        ids, weights = list(map(self.class_ids, examples)), torch.ones(len(examples))
        if self._weights is not None:
            weights[:] = torch.tensor([self._weights[own].mean() if own else 1 for own in ids])
        classes = len(self.labels)
        return Targets(self.task, self.task.encode(ids, classes), weights, classes)

    def classifier(self, encoder: Encoder, head: Head, **config: Any) -> ImageClassifier:
        """It shares the encoder's tensors."""
        config |= {"id2label": dict(enumerate(self.labels)), "problem_type": self.task.problem_type}
        tensors = encoder.state_dict() | {"head.weight": head.weight, "head.bias": head.bias}
        return assemble(reconfigured(encoder.config, **config), tensors)
