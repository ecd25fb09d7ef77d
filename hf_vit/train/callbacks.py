"""What happens around each of the Trainer's steps."""

import math
from typing import Any

from transformers import TrainerCallback

from hf_vit.console import progress
from hf_vit.errors import Diverged
from hf_vit.train.clock import Pace
from hf_vit.train.job import Job


class PaceCallback(TrainerCallback):
    """Keeps the pace up to date, and stops at the end of the schedule."""

    def __init__(self, pace: Pace, job: Job) -> None:
        self.pace, self.job = pace, job

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        share = state.global_step / state.max_steps
        if self.pace.patience:
            gains = self.pace.share_by_gains(state.log_history, state.epoch, state.epoch / share)
            share = max(share, gains)
        if self.pace.seconds is not None:  # All processes go by the first one's clock.
            share = max(share, self.job.on_first(self.pace.share_by_time))
        self.pace.share_done = min(1, share)
        control.should_training_stop |= share >= 1


class ProgressCallback(TrainerCallback):
    """Shows progress, and stops at a loss that is not finite."""

    def __init__(self, title: str, pace: Pace) -> None:
        self.title, self.pace = title, pace

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        total, unit = (state.max_steps, "step") if self.pace.seconds is None else (100, "%")
        self.bar = progress(self.title, (), total, unit, round(self.pace.share_done * total))

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.bar.update(round(self.pace.share_done * (self.bar.total or 0)) - self.bar.done)

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        logs = kwargs["logs"]
        if not math.isfinite(logs.get("loss", 0) + logs.get("train_loss", 0)):
            self.bar.shown.close()
            raise Diverged(
                f"The loss is not finite at step {state.global_step}. Lower --learning-rate."
            )
        if "loss" in logs:
            self.bar.shown.set_postfix(loss=f"{logs['loss']:.3f}", refresh=False)
        if "eval_accuracy" in logs:
            self.bar.shown.set_description(
                f"{self.title} (validation {logs['eval_accuracy']:.1%})", False
            )

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.bar.shown.close()
