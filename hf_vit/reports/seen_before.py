"""Which of the images that `evaluate` scores have a near-copy among the training images."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hf_vit.features.kept import kept_features
from hf_vit.features.near_copies import NearCopies
from hf_vit.features.neighbours import directions, nearest
from hf_vit.features.runtime import Runtime
from hf_vit.features.store import Features
from hf_vit.heads.linear_probe import Head
from hf_vit.inference.classifier import Classifier
from hf_vit.weights.load import load_model

NO_FEATURES = (
    "The model's .run folder has no features of its training images for this device, so "
    "near-copies of those were not looked for."
)


@dataclass
class _Stacked:
    """The training images' features, which stay on disk, and then the others'."""

    first: Features
    second: Tensor

    def __len__(self) -> int:
        return len(self.first) + len(self.second)

    def __getitem__(self, wanted: slice) -> Tensor:
        rows, count = np.arange(*wanted.indices(len(self))), len(self.first)
        return torch.cat([self.first[rows[rows < count]], self.second[rows[rows >= count] - count]])


def training_features(classifier: Classifier, trained: frozenset[bytes]) -> Features | None:
    """What the head read of the training images, if the run folder has kept that."""
    assert classifier.folder is not None
    loaded = load_model(classifier.folder)  # The classifier's weights may have been cast.
    for runtime in (Runtime.choose(classifier.runtime.device), classifier.runtime):
        store = kept_features(loaded, runtime)
        if store and (kept := sorted(trained - set(store.missing(trained)))):
            return store.get(kept).read_out(loaded.model.config.read_out)
    return None


def have_near_copies(classifier: Classifier, training: Features, scored: Tensor) -> np.ndarray:
    """As booleans. The training images' labels are not kept, so the model's answers stand in."""
    both, head = _Stacked(training, scored), classifier.model.head
    classes = Head(head.weight.cpu(), head.bias.cpu())(both).argmax(1).tolist()
    views, is_training = directions(both), torch.arange(len(both)) < len(training)
    pairs = NearCopies(views, classes).pairs(nearest(views, is_training))
    return np.isin(np.arange(len(training), len(both)), pairs[:, 0])
