"""One answer for many tiles, from a model that was trained on bags."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch

from hf_vit.data.images import ImageInput
from hf_vit.errors import HfVitError
from hf_vit.inference.classifier import Answer, Classifier


class BagAnswer(NamedTuple):
    answer: Answer
    evidence: np.ndarray  # what each tile adds to that answer's score, over its rivals
    tiles: list[Answer]  # what each tile would get as a bag of its own


def answer_bag(classifier: Classifier, tiles: Iterable[ImageInput]) -> BagAnswer:
    """An unreadable tile raises, since the answer may have lain in it."""
    pooling, verdicts, task = classifier.pooling, classifier.verdicts, classifier.task
    if pooling is None:
        raise HfVitError("This model answers for single images. Train it with --bags for this.")
    parts = []
    for batch in classifier.embedder.batches(tiles):
        with classifier.runtime.turn():
            output = classifier.forward(classifier.runtime.send(batch.whole()))
            assert output.features is not None
            logits, features = output.logits.cpu(), output.features.cpu()
        distances = verdicts.distances(features) if verdicts else torch.zeros(len(features))
        parts.append((logits, distances))
    if not parts:
        raise HfVitError("A bag needs at least one tile.")
    logits, distances = map(torch.cat, zip(*parts, strict=True))
    contributions = pooling.weights(logits) * logits  # [tiles, classes]
    pooled = contributions.sum(0)
    # The bag comes first. It is unknown if most of its tiles are.
    probabilities = classifier.activate(torch.cat([pooled[None], logits]))
    far = torch.cat([distances.median()[None], distances]).numpy()
    given = verdicts.give(far, probabilities, task) if verdicts else [None] * len(far)
    whole, *own = map(classifier.answer_from, probabilities, given)
    evidence = contributions @ task.contrast(pooled, int(pooled.argmax()))
    return BagAnswer(whole, evidence.numpy(), own)
