"""From many tiles' logits to one answer for their bag.

The head is linear and scores each tile. A bag's logit for a class is a weighted sum of its tiles'.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Pooling(NamedTuple):
    kind: str  # "mean", "max" or "attention"
    sharpness: float = 0.0  # attention's factor on the logits, before its softmax over the tiles

    @classmethod
    def of(cls, config: Any) -> "Pooling | None":
        """None for a model that answers for single images."""
        return cls(config.bag_pooling, config.bag_sharpness) if config.bag_pooling else None

    def to_config(self) -> dict[str, Any]:
        return {"bag_pooling": self.kind, "bag_sharpness": self.sharpness}

    def weights(self, logits: Tensor) -> Tensor:
        """[tiles, classes], as the logits are. Each class's sum to one."""
        if self.kind == "max":
            return torch.zeros_like(logits).scatter_(0, logits.argmax(0, keepdim=True), 1)
        return (logits * self.sharpness).softmax(0)

    def __call__(self, logits: Tensor) -> Tensor:
        return (self.weights(logits) * logits).sum(0)
