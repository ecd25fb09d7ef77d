"""Which unlabelled images are most worth a label.

This is uncertainty herding (Bae et al., 2024): each choice is the image that best stands for the
doubtful images which no labelled one stands for yet.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_vit.features.matrix import Matrix, in_chunks, standardized_sample

# Only this many are compared with each other, the most doubtful first.
MOST_CANDIDATES = 2000
# Powers on the cosines and on the doubts. They were chosen within three training splits.
SHARPNESS, EMPHASIS = 3, 3


def most_useful(unlabelled: Matrix, doubts: Tensor, labelled: Matrix, count: int) -> list[int]:
    """Rows of `unlabelled`. `doubts` run from 0 to 1."""
    _, mean, scale = standardized_sample(unlabelled)
    doubts, rows = doubts.topk(min(MOST_CANDIDATES, len(doubts)))
    points = F.normalize((unlabelled[rows] - mean) / scale)

    def likeness(others: Tensor) -> Tensor:
        return (points @ others.T).clamp(min=0) ** SHARPNESS

    covered = torch.zeros(len(rows))
    for chunk in in_chunks(labelled) if len(labelled) else ():
        covered = covered.maximum(likeness(F.normalize((chunk - mean) / scale)).amax(1))
    between, chosen = likeness(points), list[int]()
    for _ in range(min(count, len(rows))):
        gains = (between - covered).clamp(min=0) @ doubts**EMPHASIS
        gains[chosen] = -1
        chosen.append(int(gains.argmax()))
        covered = covered.maximum(between[chosen[-1]])
    return rows[chosen].tolist()
