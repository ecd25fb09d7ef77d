"""`--minutes`: sharing a time budget among the stages."""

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
    """How far tuning is, from 0 to 1: by its steps or by its time, whichever runs out first."""

    seconds: float | None = None
    share_done: float = 0.0
    _resumed_at: float = 0.0
    _began: float = 0.0

    def begin(self, share_done: float) -> None:
        self.share_done = self._resumed_at = share_done
        self._began = time.monotonic()

    def share_by_time(self) -> float:
        """A resumed run spreads what is left of its schedule over the time that it has."""
        assert self.seconds is not None
        spent = (time.monotonic() - self._began) / self.seconds
        return self._resumed_at + (1 - self._resumed_at) * spent
