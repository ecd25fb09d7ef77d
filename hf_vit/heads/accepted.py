"""Learning from images whose labels are an earlier head's own suggestions.

Such labels repeat what that head learnt from the other images, so a head that has seen them would
score too well on those. They join only once every figure has been measured.
"""

from typing import Any

import torch

from hf_vit.features.matrix import Matrix
from hf_vit.heads.continuing import STIFFNESS, STRENGTH
from hf_vit.heads.linear_probe import FULL_STEPS, Head, LogisticProbe
from hf_vit.heads.task import Targets


def with_accepted(
    head: Head, features: Matrix, targets: Targets, device: Any, knows_more: bool
) -> Head:
    """A head for all these images, whose logits spread as widely as the calibrated `head`'s.

    If that `knows_more` than these images could teach, it is corrected in place of replaced.
    """
    probe = LogisticProbe(features, targets, device)
    if knows_more:
        probe.start_from(head, features)
        probe.stiffness = STIFFNESS
    [weights] = probe.fit(torch.ones(1, len(features)), STRENGTH, None, FULL_STEPS)
    fitted = probe.head(weights)

    def spread(each: Head) -> float:
        logits = each(features)
        centre = logits.mean(1, keepdim=True) if targets.task.is_exclusive else 0
        return (logits - centre).norm().item()

    return fitted.scaled(spread(head) / spread(fitted))
