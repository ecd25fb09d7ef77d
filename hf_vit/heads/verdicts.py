"""Whether an answer can be relied on: `sure`, `unsure`, or `unknown` for an unfamiliar image."""

import math
from dataclasses import asdict, dataclass, fields
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from hf_vit.heads.statistics import Distances, Statistics
from hf_vit.heads.task import Targets, Task
from hf_vit.weights.load import STATISTICS_FILE, Loaded, read_companion
from hf_vit.weights.save import write_companion

SURE, UNSURE, UNKNOWN = VERDICTS = ("sure", "unsure", "unknown")
MEANINGS = {
    SURE: "The image is like those that the model was trained on, and one answer stands out.",
    UNSURE: "More than one answer is plausible.",
    UNKNOWN: "The image is unlike any that the model was trained on, so its scores mean little.",
}
# The conformal set of an image like the training images has its true class this often.
COVERAGE = 0.95
# An accurate model's sets have one class even at 51%. To be sure takes odds of three to one.
LEAST_CONFIDENCE = 0.75
# This share of images like the training images is not called unknown.
FAMILIAR = 0.985
# Where too few were held out to show that share, the limit lies this far beyond the farthest.
BEYOND_THE_FARTHEST = 1.25


def conformal_quantile(scores: np.ndarray, share: float) -> float | None:
    """The score that a new one stays within at least this often, if there are enough to tell."""
    rank = math.ceil((len(scores) + 1) * share)
    return float(np.sort(scores)[rank - 1]) if rank <= len(scores) else None


def distance_limit(distances: np.ndarray) -> float:
    """From held-out images' distances to the training images."""
    limit = conformal_quantile(distances, FAMILIAR) or BEYOND_THE_FARTHEST * float(distances.max())
    return max(limit, 1e-6)  # Identical images lie at no distance, and it is divided by.


def probability_floor(probabilities: np.ndarray, truth: np.ndarray, task: Task) -> float:
    """From held-out predictions: an answer this likely belongs to an image's conformal set."""
    doubts = 1 - task.probability_of(probabilities, truth)
    doubt = conformal_quantile(doubts, COVERAGE)
    return 1 - (float(doubts.max()) if doubt is None else doubt)


def are_sure(probabilities: np.ndarray, floor: float, task: Task) -> np.ndarray:
    """Whether each image's conformal set holds no answer but its own, and that one is clear."""
    is_confident = task.confidence(probabilities) >= LEAST_CONFIDENCE
    return is_confident & (task.runner_up(probabilities) < floor)


def verdicts_of(
    strangeness: np.ndarray, probabilities: np.ndarray, floor: float, task: Task
) -> list[str]:
    is_sure = are_sure(probabilities, floor, task)
    return np.where(strangeness > 1, UNKNOWN, np.where(is_sure, SURE, UNSURE)).tolist()


def _statistics(tensors: dict[str, Tensor]) -> Statistics:
    return Statistics(**{field.name: tensors[field.name] for field in fields(Statistics)})


@dataclass
class Familiarity:
    """How far from the training images an image may lie."""

    statistics: Statistics
    distance_limit: float

    @cached_property
    def distances(self) -> Distances:
        return Distances(self.statistics)

    def __call__(self, features: Tensor) -> Tensor:
        """Each image's strangeness: its distance, as a share of the limit."""
        return self.distances(features) / self.distance_limit

    @staticmethod
    def fit(features: Tensor, targets: Targets, parts: Tensor) -> "Familiarity | None":
        """Each part's distances to the others set the limit. None if the images are too few."""
        distances = []
        for part in parts.unique():
            own, rest = parts == part, parts != part
            if rest.any() and (others := Statistics.measure(features[rest], targets.take(rest))):
                distances.append(Distances(others)(features[own]).numpy())
        whole = Statistics.measure(features, targets) if distances else None
        return Familiarity(whole, distance_limit(np.concatenate(distances))) if whole else None

    def with_floor(self, probability_floor: float) -> "Verdicts":
        return Verdicts(self.statistics, self.distance_limit, probability_floor)

    def to_tensors(self) -> dict[str, Tensor]:
        return asdict(self.statistics) | {"limit": torch.tensor(self.distance_limit)}

    @staticmethod
    def from_tensors(tensors: dict[str, Tensor]) -> "Familiarity":
        return Familiarity(_statistics(tensors), tensors["limit"].item())


@dataclass
class Verdicts(Familiarity):
    probability_floor: float

    def give(self, distances: np.ndarray, probabilities: np.ndarray, task: Task) -> list[str]:
        strangeness = distances / self.distance_limit
        return verdicts_of(strangeness, probabilities, self.probability_floor, task)

    def save(self, folder: Path, loaded: Loaded) -> None:
        limits = torch.tensor([self.distance_limit, self.probability_floor], dtype=torch.float64)
        tensors = asdict(self.statistics) | {"limits": limits}
        write_companion(folder / STATISTICS_FILE, tensors, loaded.require_head())

    @classmethod
    def of(cls, loaded: Loaded) -> "Verdicts | None":
        """None for a model that was saved without them."""
        tensors = read_companion(loaded, STATISTICS_FILE)
        return None if tensors is None else cls(_statistics(tensors), *tensors["limits"].tolist())
