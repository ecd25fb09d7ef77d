"""All that differs between one label an image and several.

`logits`, `probabilities` and `truth` are [images, classes]; `truth` holds booleans.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

# Above 1, so that a class is contrasted with several likely rivals and not the nearest alone.
RIVAL_TEMPERATURE = 3


class Task(ABC):
    problem_type: ClassVar[str]  # as transformers calls it
    # Whether an image has exactly one class, so that classes compete and can be confused.
    is_exclusive: ClassVar[bool]

    @abstractmethod
    def probabilities(self, logits: Tensor) -> Tensor: ...

    @abstractmethod
    def decide(self, probabilities: np.ndarray) -> np.ndarray:
        """The classes answered, as booleans."""

    @abstractmethod
    def confidence(self, probabilities: np.ndarray) -> np.ndarray:
        """For each image, the probability of its answer, or of the least sure part of it."""

    @abstractmethod
    def runner_up(self, probabilities: np.ndarray) -> np.ndarray:
        """The same for the next likeliest answer."""

    @abstractmethod
    def probability_of(self, probabilities: np.ndarray, truth: np.ndarray) -> np.ndarray:
        """The same for the right answer."""

    @abstractmethod
    def margins(self, logits: Tensor) -> Tensor:
        """How far each image is from another answer, from 0 to 1."""

    @abstractmethod
    def claims(self, probabilities: np.ndarray, truth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The probabilities that calibration is judged on, and whether each came true."""

    @abstractmethod
    def contrast(self, logits: Tensor, target: int) -> Tensor:
        """For one image, the weights on its logits that make the score to be explained."""

    @abstractmethod
    def encode(self, ids: Sequence[Sequence[int]], classes: int) -> Tensor:
        """Each image's class ids, as `Targets.labels`."""

    @abstractmethod
    def truth(self, labels: Tensor, classes: int) -> Tensor: ...

    @abstractmethod
    def outcomes(self, classes: int) -> int:
        """The number of outcomes that each probability is one of."""

    @abstractmethod
    def log_normalizer(self, logits: Tensor) -> Tensor:
        """An image's loss is this, less the logits of its own classes."""

    @abstractmethod
    def losses_and_errors(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """For logits [images, fits, classes]: the losses [images, fits], and their gradient.

        The logits are overwritten.
        """

    def is_right(self, probabilities: np.ndarray, truth: np.ndarray) -> np.ndarray:
        """An image is right when all its labels are."""
        return (self.decide(probabilities) == truth).all(-1)

    def smoothed(self, truth: Tensor, amount: float) -> Tensor:
        return truth.float() * (1 - amount) + amount / self.outcomes(truth.shape[-1])

    def decisions(self, classes: int) -> int:
        """How many an answer is made of. The loss is their mean."""
        return 1 if self.is_exclusive else classes

    def loss(self, logits: Tensor, wanted: Tensor, weights: Tensor) -> Tensor:
        """The mean cross-entropy against the `wanted` probabilities. Each image has a weight."""
        logits = logits.float()
        losses = self.log_normalizer(logits) - (wanted * logits).sum(-1)
        return (losses * weights).mean() / self.decisions(logits.shape[-1])


class SingleLabel(Task):
    problem_type = "single_label_classification"
    is_exclusive = True

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1)

    def decide(self, probabilities: np.ndarray) -> np.ndarray:
        return probabilities.argmax(-1)[..., None] == np.arange(probabilities.shape[-1])

    def confidence(self, probabilities: np.ndarray) -> np.ndarray:
        return probabilities.max(-1)

    def runner_up(self, probabilities: np.ndarray) -> np.ndarray:
        return np.partition(probabilities, -2, axis=-1)[..., -2]

    def probability_of(self, probabilities: np.ndarray, truth: np.ndarray) -> np.ndarray:
        return (probabilities * truth).sum(-1)

    def margins(self, logits: Tensor) -> Tensor:
        best, second = logits.softmax(1).topk(2).values.unbind(1)
        return best - second

    def claims(self, probabilities: np.ndarray, truth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.confidence(probabilities), self.is_right(probabilities, truth)

    def contrast(self, logits: Tensor, target: int) -> Tensor:
        is_target = torch.arange(len(logits), device=logits.device) == target
        rivals = (logits.masked_fill(is_target, -torch.inf) / RIVAL_TEMPERATURE).softmax(0)
        return is_target.float() - rivals

    def encode(self, ids: Sequence[Sequence[int]], classes: int) -> Tensor:
        return torch.tensor([own[0] for own in ids], dtype=torch.long)

    def truth(self, labels: Tensor, classes: int) -> Tensor:
        return labels[:, None] == torch.arange(classes, device=labels.device)

    def outcomes(self, classes: int) -> int:
        return classes

    def log_normalizer(self, logits: Tensor) -> Tensor:
        return logits.logsumexp(-1)

    def losses_and_errors(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        images, fits, _ = logits.shape
        own_class = labels[:, None, None].expand(images, fits, 1)
        log_probabilities = logits.log_softmax(2)
        own_log = log_probabilities.gather(2, own_class)
        # The floor keeps denormal numbers, which are a hundred times slower, out of later products.
        errors = log_probabilities.clamp_(min=-40).exp_()
        # The own class's error is p - 1, which expm1 keeps exact where p is nearly 1.
        errors.scatter_(2, own_class, own_log.expm1())
        return -own_log[..., 0], errors


class MultiLabel(Task):
    problem_type = "multi_label_classification"
    is_exclusive = False

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def decide(self, probabilities: np.ndarray) -> np.ndarray:
        return probabilities >= 0.5

    def confidence(self, probabilities: np.ndarray) -> np.ndarray:
        return np.maximum(probabilities, 1 - probabilities).min(-1)

    def runner_up(self, probabilities: np.ndarray) -> np.ndarray:
        return 1 - self.confidence(probabilities)

    def probability_of(self, probabilities: np.ndarray, truth: np.ndarray) -> np.ndarray:
        return np.where(truth, probabilities, 1 - probabilities).min(-1)

    def margins(self, logits: Tensor) -> Tensor:
        return (2 * logits.sigmoid() - 1).abs().amin(1)

    def claims(self, probabilities: np.ndarray, truth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return probabilities.ravel(), truth.ravel()

    def contrast(self, logits: Tensor, target: int) -> Tensor:
        return (torch.arange(len(logits), device=logits.device) == target).float()

    def encode(self, ids: Sequence[Sequence[int]], classes: int) -> Tensor:
        return torch.from_numpy(truth_table(ids, classes))

    def truth(self, labels: Tensor, classes: int) -> Tensor:
        return labels

    def outcomes(self, classes: int) -> int:
        return 2

    def log_normalizer(self, logits: Tensor) -> Tensor:
        return F.softplus(logits).sum(-1)

    def losses_and_errors(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        wanted = labels[:, None].float()
        losses = (F.softplus(logits) - wanted * logits).sum(2)
        return losses, logits.sigmoid_().sub_(wanted)


SINGLE_LABEL, MULTI_LABEL = SingleLabel(), MultiLabel()


def task_of(config: Any) -> Task:
    """A lone logit is a yes or no of its own, as `pipeline` reads it."""
    is_multi_label = config.problem_type == MULTI_LABEL.problem_type or config.num_labels == 1
    return MULTI_LABEL if is_multi_label else SINGLE_LABEL


def truth_table(ids: Sequence[Sequence[int]], classes: int) -> np.ndarray:
    truth = np.zeros((len(ids), classes), bool)
    for row, own in zip(truth, ids, strict=True):
        row[list(own)] = True
    return truth


class Targets(NamedTuple):
    """What a head is to learn."""

    task: Task
    labels: Tensor  # class ids [images] or, with several labels, booleans [images, classes]
    weights: Tensor  # [images]
    classes: int

    def take(self, rows: Tensor | slice) -> "Targets":
        return self._replace(labels=self.labels[rows], weights=self.weights[rows])

    def truth(self) -> Tensor:
        return self.task.truth(self.labels, self.classes)

    def are_right(self, logits: Tensor) -> np.ndarray:
        return self.task.is_right(self.task.probabilities(logits).numpy(), self.truth().numpy())

    def accuracy(self, logits: Tensor) -> float:
        return float(self.are_right(logits).mean())
