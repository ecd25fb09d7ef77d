"""Time: sharing `--minutes` among the stages, and the pace of tuning."""

import math
import time
from dataclasses import dataclass, field

# For what lies outside the run's own reckoning: imports before it, and saving and the report after.
OVERHEAD_SECONDS = 8
# A head's fit and its assessment, for each image.
HEAD_SECONDS = 0.002


@dataclass
class Clock:
    minutes: float | None
    began: float = field(default_factory=lambda: time.monotonic())
    images: int = 0  # in all splits
    seconds_an_image: float = 0.0  # to read and encode one, as measured before the first pass

    def seconds_left(self) -> float:
        assert self.minutes is not None
        return 60 * self.minutes - OVERHEAD_SECONDS - (time.monotonic() - self.began)

    def seconds_for_a_head(self) -> float:
        return self.images * (self.seconds_an_image + HEAD_SECONDS)

    def seconds_to_tune(self) -> float:
        """A tuned encoder has to read all the images again."""
        return self.seconds_left() - self.seconds_for_a_head()


@dataclass
class Pace:
    """How far tuning is, from 0 to 1: by its steps, its time or its gains, whichever run out."""

    seconds: float | None = None
    patience: int | None = None  # validations in a row that may bring no gain
    share_done: float = 0.0
    _resumed_at: float = 0.0
    _began: float = 0.0

    def begin(self, share_done: float) -> None:
        self.share_done = self._resumed_at = share_done
        self._began = time.monotonic()

    def share_by_gains(self, logs: list[dict[str, float]], epoch: float, epochs: float) -> float:
        """Once patience has run out, the rest of the schedule is squeezed into one epoch.

        It is not cut off, since much of the gain comes as the learning rate falls. For the same
        reason, patience is never lost in the first half.
        """
        least_loss, best_accuracy, in_vain = math.inf, 0.0, 0
        for log in (each for each in logs if "eval_accuracy" in each):
            is_gain = log["eval_loss"] < least_loss or log["eval_accuracy"] > best_accuracy
            in_vain = 0 if is_gain else in_vain + 1
            least_loss = min(least_loss, log["eval_loss"])
            best_accuracy = max(best_accuracy, log["eval_accuracy"])
            share = log["epoch"] / epochs
            if self.patience and in_vain >= self.patience and share >= 0.5:
                return share + (1 - share) * (epoch - log["epoch"])
        return 0

    def share_by_time(self) -> float:
        """A resumed run spreads what is left of its schedule over the time that it has."""
        assert self.seconds is not None
        spent = (time.monotonic() - self._began) / self.seconds
        return self._resumed_at + (1 - self._resumed_at) * spent
