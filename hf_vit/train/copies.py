"""Keeping near-copies on one side of every split and fold, as groups are kept."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from hf_vit.console import say
from hf_vit.data.examples import Example
from hf_vit.data.names import counted
from hf_vit.data.splits import connected, linked, unit_numbers, units
from hf_vit.features.matrix import Matrix
from hf_vit.features.near_copies import NearCopies
from hf_vit.features.neighbours import Neighbours, directions, nearest
from hf_vit.train.features import features_of
from hf_vit.train.job import Job
from hf_vit.weights.load import Loaded

# Links are dropped rather than tie more than this share of the images into one unit.
LARGEST_UNIT = 0.25
# A neighbour's vote falls by a factor of e with this much less likeness.
VOTE_TEMPERATURE = 0.1


@dataclass
class Likeness:
    """How some images resemble each other."""

    examples: list[Example]
    copies: NearCopies
    neighbours: Neighbours
    pairs: np.ndarray  # [near-copies, 2] rows, the closest first

    @classmethod
    def among(
        cls, examples: list[Example], features: Matrix, first: int | None = None
    ) -> "Likeness":
        """With `first`, only that many of the images can be anyone's neighbours."""
        views = directions(features)
        copies = NearCopies(views, [example.labels for example in examples])
        neighbours = nearest(views, None if first is None else torch.arange(len(examples)) < first)
        return cls(examples, copies, neighbours, copies.pairs(neighbours))

    def example_pairs(self) -> list[tuple[Example, Example]]:
        distinct = dict.fromkeys((min(pair), max(pair)) for pair in self.pairs.tolist())
        return [(self.examples[first], self.examples[second]) for first, second in distinct]

    def votes(self, examples: list[Example], ids: dict[str, int]) -> np.ndarray:
        """[examples, classes]: each class's share among an image's neighbours."""
        row_of = {id(example): row for row, example in enumerate(self.examples)}
        rows = [row_of[id(example)] for example in examples]
        weights = (
            (self.neighbours.likeness[rows] / VOTE_TEMPERATURE).softmax(1).nan_to_num().tolist()
        )
        votes = np.zeros((len(examples), len(ids)), np.float32)
        for own, others, shares in zip(
            votes, self.neighbours.rows[rows].tolist(), weights, strict=True
        ):
            for other, share in zip(others, shares, strict=True):
                for label in self.examples[other].labels or ():
                    if label in ids:
                        own[ids[label]] += share
        return votes

    def sets(self, rows: range) -> list[int | None]:
        """For these rows, a number for each set of near-copies and look-alikes.

        Where most images have groups, those say what belongs together, and only near-copies add
        to them. Look-alikes would chain one group to the next.
        """
        examples = self.examples[rows.start : rows.stop]
        sizes = Counter(example.group for example in examples)
        has_groups = 2 * sum(n for group, n in sizes.items() if group and n > 1) >= len(examples)
        look_alikes = [] if has_groups else self.copies.look_alikes()
        largest = max(LARGEST_UNIT * len(examples), *map(len, units(examples)))
        near_copies = self.pairs.tolist()
        # As many links as can be kept without making one unit of most of the data.
        for links in (look_alikes + near_copies, look_alikes, near_copies):
            inner = [(a - rows.start, b - rows.start) for a, b in links if a in rows and b in rows]
            numbers: list[int | None] = [None] * len(examples)
            several = (members for members in connected(len(examples), inner) if len(members) > 1)
            # Counting from the first row keeps these numbers apart from those of earlier rows.
            for number, members in enumerate(several, rows.start + 1):
                for member in members:
                    numbers[member] = number
            if inner and largest_unit(examples, numbers) <= largest:
                return numbers
        return [None] * len(examples)

    def not_kept_together(self) -> int:
        """The number of images whose near-copy may lie in another split or fold."""
        unit_of = np.array(unit_numbers(self.examples))
        return len(np.unique(self.pairs[unit_of[self.pairs[:, 0]] != unit_of[self.pairs[:, 1]]]))

    def facts(self) -> dict[str, Any]:
        numbers = [example.look_alike_set for example in self.examples if example.look_alike_set]
        return {
            "images": len(np.unique(self.pairs)),
            "kept_together": len(numbers),
            "sets": len(set(numbers)),
        }


def largest_unit(examples: list[Example], numbers: list[int | None]) -> int:
    return max(map(len, linked([example.group for example in examples], numbers)))


def mark(examples: list[Example], numbers: list[int | None]) -> None:
    for example, number in zip(examples, numbers, strict=True):
        example.look_alike_set = number


def keep_copies_together(job: Job, start: Loaded, examples: list[Example]) -> Likeness | None:
    """Marks the examples on every process. The first gets their likeness too."""
    features = features_of(job, start.encoder, start.preprocessing, examples)
    likeness = None if features is None else Likeness.among(examples, features)
    mark(examples, job.on_first(lambda: likeness.sets(range(len(examples))) if likeness else []))
    if likeness:
        say(describe_copies(likeness.facts()))
    return likeness


def describe_copies(facts: dict[str, Any]) -> str:
    found = f"Near-copies: {counted(facts['images'], 'image')}."
    if not facts["sets"]:
        return found
    return (
        f"{found} Counting look-alikes, {facts['kept_together']:,} images in "
        f"{counted(facts['sets'], 'set')} stay on one side of every split and fold."
    )
