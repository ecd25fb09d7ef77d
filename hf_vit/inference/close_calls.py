"""One answer for an image, whatever its batch.

Kernels may sum in another order at another batch size, and half precision magnifies that. An
image's answer is the one that it gets alone. A batch's stands in for it where that cannot matter.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from hf_vit.heads.task import Task

# How far rounding moves the gap between two logits. For bf16 this is the largest error seen on a
# tuned DINOv2, and six times its standard deviation.
LOGIT_NOISE = {torch.bfloat16: 0.4, torch.float16: 0.05}
SCORE_TOLERANCE = 0.01
# Relative. A different order of sums changes bf16 features by ten times as much.
SAME_ROUNDING = 1e-3


class Output(NamedTuple):
    logits: Tensor
    features: Tensor | None  # that the head read; an optimized form reads others
    strangeness: Tensor | None = None  # which that form gives in their place; see `Familiarity`

    def put(self, rows: Tensor | list[int], other: "Output") -> None:
        for ours, theirs in zip(self, other, strict=True):
            if ours is not None and theirs is not None:
                ours[rows] = theirs

    @classmethod
    def joined(cls, parts: list["Output"]) -> "Output":
        fields = zip(*parts, strict=True)
        return cls._make(None if each[0] is None else torch.cat(each) for each in fields)

    def finest(self) -> Tensor:
        return self.logits if self.features is None else self.features


def close_calls(logits: Tensor, task: Task, dtype: torch.dtype) -> Tensor:
    """For each image, whether rounding could change its label, or a score by over a point."""
    if (noise := LOGIT_NOISE.get(dtype)) is None:
        return torch.zeros(len(logits), dtype=torch.bool)
    probabilities = task.probabilities(logits.float())
    steepest = (probabilities * (1 - probabilities)).amax(1)
    return (steepest * noise > SCORE_TOLERANCE) | (task.margins(logits.float()) < noise / 2)


@torch.inference_mode()
def settled(
    forward: Callable[[Tensor], Output], pixels: Tensor, are_close: Callable[[Tensor], Tensor]
) -> Output:
    """`forward(pixels)`, with each close call run again alone."""
    output = forward(pixels)
    close = are_close(output.logits).nonzero()[:, 0].tolist() if len(pixels) > 1 else []
    for row in close:
        alone = forward(pixels[row, None])
        change = (alone.finest()[0] - output.finest()[row]).norm() / alone.finest().norm()
        output.put([row], alone)
        if row == close[0] and change < SAME_ROUNDING:
            break  # These kernels give the same at either size.
    return output
