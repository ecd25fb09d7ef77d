"""Images whose labels deserve a second look."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from hf_vit.data.examples import Example
from hf_vit.heads.task import Task
from hf_vit.reports.scoring import Scored

# An image is listed once its label is less likely than this.
SUSPECT = 0.5
# An outlier's log distance lies this many robust standard deviations above the median.
OUTLYING = 4


class Suspect(NamedTuple):
    example: Example
    suggested: str
    reason: str
    score: float  # from 0 to 1


def answer_names(labels: list[str], chosen: np.ndarray) -> str:
    return ";".join(labels[index] for index in np.flatnonzero(chosen))


def wrong_labels(
    scored: Scored, votes: np.ndarray | None, labels: list[str], task: Task
) -> list[Suspect]:
    """By a model that had not seen the image, and by the `votes` of its nearest neighbours.

    The model has had to do without the image's near-copies, which are the best witnesses.
    """
    belief = scored.probabilities if votes is None else (scored.probabilities + votes) / 2
    doubts = 1 - task.probability_of(belief, scored.truth)
    suspects = []
    for row in np.flatnonzero(doubts > SUSPECT):
        is_other = not task.is_right(belief[row], scored.truth[row])
        suggested = answer_names(labels, task.decide(belief[row])) if is_other else ""
        reason = "looks like another class" if is_other else "fits its class poorly"
        suspects.append(Suspect(scored.examples[row], suggested, reason, float(doubts[row])))
    return ranked(suspects)


def mistakes(scored: Scored, labels: list[str], task: Task) -> list[Suspect]:
    """They rank below the suspects."""
    probabilities, truth = scored.probabilities, scored.truth
    doubts = 1 - task.probability_of(probabilities, truth)
    return [
        Suspect(
            scored.examples[row],
            answer_names(labels, task.decide(probabilities[row])),
            "is taken for another class",
            float(SUSPECT * doubts[row]),
        )
        for row in np.flatnonzero(~task.is_right(probabilities, truth))
    ]


def conflicting_copies(pairs: Iterable[tuple[Example, Example]]) -> list[Suspect]:
    """Which of the two is wrong is left to their other scores."""
    return [
        Suspect(
            one,
            ";".join(other.labels or ()),
            f"is a near-copy of {other.source.name}, which has another label",
            SUSPECT,
        )
        for pair in pairs
        if set(pair[0].labels or ()) != set(pair[1].labels or ())
        for one, other in (pair, pair[::-1])
    ]


def outliers(examples: list[Example], distances: np.ndarray) -> list[Suspect]:
    """From held-out distances to the training images; NaN where there is none."""
    if not np.isfinite(distances).any():
        return []
    logs = np.log(distances.clip(1e-12))
    excess = logs - np.nanmedian(logs)
    spread = 1.4826 * np.nanmedian(np.abs(excess)) + 1e-6  # as a standard deviation
    return [
        Suspect(
            examples[row],
            "",
            "is unlike the other images",
            float(1 - OUTLYING * spread / excess[row] / 2),
        )
        for row in np.flatnonzero(excess > OUTLYING * spread)
    ]


def ranked(*kinds: list[Suspect]) -> list[Suspect]:
    """One entry an image, with its highest score and the reason of the first kind that has it."""
    by_image: dict[int, Suspect] = {}
    for suspect in (each for kind in kinds for each in kind):
        first = by_image.setdefault(id(suspect.example), suspect)
        by_image[id(suspect.example)] = first._replace(score=max(first.score, suspect.score))
    return sorted(by_image.values(), key=lambda suspect: -suspect.score)
