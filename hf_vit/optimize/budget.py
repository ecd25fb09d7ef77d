"""What a cheaper form loses against the original, and how much it could lose on new images."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from hf_vit.heads.task import Task

CONFIDENCE = 0.95


def upper_bound(mean_loss: float, count: float) -> float:
    """Clopper and Pearson's, for `count` independent losses from 0 to 1."""
    lost = mean_loss * count
    return float(stats.beta.ppf(CONFIDENCE, lost + 1, count - lost)) if lost < count else 1.0


def images_needed(budget: float) -> float:
    """To show that a form keeps the budget, if it loses nothing on them."""
    return math.ceil(math.log(1 - CONFIDENCE) / math.log1p(-budget)) if 0 < budget < 1 else math.inf


def spendable(budget: float, count: float) -> float:
    """The largest mean loss on `count` images whose upper bound is within the budget."""
    losses = np.linspace(0, budget, 101)
    return max((loss for loss in losses if upper_bound(loss, count) <= budget), default=0.0)


@dataclass
class Reference:
    """The original's answers, as they would be if it had not been trained on these images."""

    task: Task
    logits: Tensor
    memory: Tensor  # what training on each image added to those logits; 0 for a new image
    # The factor that calibrates the logits on the user's labels, or None without labels.
    calibration: float | None = None

    def take(self, rows: Tensor) -> "Reference":
        return replace(self, logits=self.logits[rows], memory=self.memory[rows])

    @property
    def actual(self) -> Tensor:
        """The logits that the original really gives."""
        return self.logits + self.memory

    def corrected(self, logits: Tensor) -> Tensor:
        """A form's logits, less the part of the original's memory that shows in them.

        That is all of it for a form close to the original, and little for a distant one.
        """
        if not self.memory.any():
            return logits
        columns = [self._centred(each).flatten() for each in (self.memory, self.logits, logits)]
        fit = torch.linalg.lstsq(torch.stack(columns[:2], 1), columns[2][:, None])
        return logits - fit.solution[0, 0].clamp(0, 1) * self.memory

    def _centred(self, logits: Tensor) -> Tensor:
        """A softmax ignores what all of an image's logits share."""
        logits = logits - logits.mean(1, keepdim=True) if self.task.is_exclusive else logits
        return logits - logits.mean(0)

    def answers(self, logits: Tensor | None = None) -> np.ndarray:
        """As booleans [images, classes]. By default, the original's."""
        logits = self.logits if logits is None else logits
        return self.task.decide(self.task.probabilities(logits).numpy())

    def differs(self, logits: Tensor) -> Tensor:
        return torch.from_numpy((self.answers(logits) != self.answers()).any(1))

    def losses(self, logits: Tensor) -> Tensor:
        """For each image, how much likelier the original's answer is to be right than this one.

        A near tie that falls the other way costs little, and an image needs no label of its own.
        Without calibration, every changed answer counts as a whole loss.
        """
        if self.calibration is None:
            return self.differs(logits).float()
        chances = self.task.probabilities(self.logits * self.calibration).numpy()
        theirs, ours = (
            self.task.probability_of(chances, self.answers(each)) for each in (self.logits, logits)
        )
        return torch.from_numpy(theirs - ours)
