"""The classes to be learnt, and a model that has learnt them."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hf_vit.data.catalog import Catalog
from hf_vit.data.examples import Example
from hf_vit.models.base import Encoder, ImageClassifier
from hf_vit.reports.scoring import truth_table
from hf_vit.train.head import Head, Targets
from hf_vit.weights.load import assemble, reconfigured


class Task:
    def __init__(self, catalog: Catalog, balance_classes: bool) -> None:
        self.train = catalog.split("train")
        self.labels = catalog.classes("train")
        self.ids = {label: index for index, label in enumerate(self.labels)}
        self.multi_label = catalog.multi_label
        self.validation = [
            example
            for example in catalog.split("validation")
            if all(label in self.ids for label in example.labels or ())
        ]
        # Validation images that we set aside are the user's training images, and a head, which is
        # checked by cross-validation, learns from them too.
        self.pool = self.train + self.validation if catalog.made_validation else self.train
        ids = [self.ids[label] for example in self.train for label in example.labels or ()]
        self.counts = np.bincount(ids)
        self._weights = self.counts.mean() / self.counts if balance_classes else None

    def targets(self, examples: list[Example]) -> Targets:
        rows = [[self.ids[label] for label in example.labels or ()] for example in examples]
        if self.multi_label:
            labels = torch.from_numpy(truth_table(examples, self.ids, len(self.ids)))
        else:
            labels = torch.tensor([row[0] for row in rows], dtype=torch.long)
        weights = torch.ones(len(rows))
        if self._weights is not None:
            weights[:] = torch.tensor([self._weights[row].mean() if row else 1 for row in rows])
        return Targets(labels, weights, len(self.labels))

    def classifier(self, encoder: Encoder, head: Head, **config: Any) -> ImageClassifier:
        """It shares the encoder's tensors."""
        problem = f"{'multi' if self.multi_label else 'single'}_label_classification"
        config |= {"id2label": dict(enumerate(self.labels)), "problem_type": problem}
        tensors = encoder.state_dict() | {"head.weight": head.weight, "head.bias": head.bias}
        return assemble(reconfigured(encoder.config, **config), tensors)


@dataclass
class Outcome:
    """A calibrated model, and what it predicted for images that it had not seen."""

    model: ImageClassifier
    learnt_from: list[Example]
    held_out: list[Example]
    logits: Tensor
    evaluated_on: str
    facts: dict[str, Any]
    curves: list[dict[str, Any]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # The head before tuning, whose held-out predictions reach many more of the labels.
    cross_validated: "Outcome | None" = None
