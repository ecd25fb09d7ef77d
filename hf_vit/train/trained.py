"""What a stage hands on."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from hf_vit.data.examples import Example
from hf_vit.models.base import ImageClassifier


@dataclass
class HeldOut:
    """A model's calibrated logits for images that it had not seen."""

    examples: list[Example]
    logits: Tensor
    name: str  # "cross-validation" or "validation"
    folds: list[int] | None = None  # each image's, in cross-validation


@dataclass
class Trained:
    model: ImageClassifier
    learnt_from: list[Example]
    held_out: HeldOut
    facts: dict[str, Any]  # for the card
    tuned_on: list[Example] = field(default_factory=list)  # what the encoder itself learnt from
    curves: list[dict[str, Any]] = field(default_factory=list)
    accepted: list[Example] = field(default_factory=list)  # what only the last fit learnt from
