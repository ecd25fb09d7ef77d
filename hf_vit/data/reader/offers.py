"""What one source says of the images, and how much speaks for believing it."""

import shlex
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from typing import Generic, Self, TypeVar

from hf_vit.data.examples import Labels
from hf_vit.data.names import class_key

V = TypeVar("V")


class Evidence(IntEnum):
    NONE = 0  # can only continue what another source began in the training split
    UNLIKELY = 1  # is suggested, but never used unasked
    POSSIBLE = 2
    PLAUSIBLE = 3
    LIKELY = 4
    CERTAIN = 5
    CHOSEN = 6  # by an option


@dataclass(frozen=True, eq=False)
class Offer(Generic[V]):
    origin: str  # in words, such as "the column 'dx' of metadata.csv"
    values: dict[int, V]  # by the image's number
    evidence: Evidence
    flags: str = ""  # the options that choose it
    kind: Hashable = None  # The same column in two tables has the same kind.
    tables: tuple[str, ...] = ()  # the names of those that it comes from
    warnings: tuple[str, ...] = ()  # for when it is used

    def within(self, images: Collection[int]) -> Self:
        return replace(self, values={n: v for n, v in self.values.items() if n in images})


@dataclass(frozen=True, eq=False)
class LabelOffer(Offer[Labels]):
    fault: str | None = None  # why it cannot be trained on, if it should win
    problems: dict[int, str] = field(default_factory=dict)  # images that it contradicts itself on
    blank: frozenset[int] = frozenset()  # images whose cells are empty
    order: tuple[str, ...] = ()  # of the classes, where the source states one

    @cached_property
    def keys(self) -> dict[Labels, frozenset[str]]:
        """For each set of labels, its classes whatever their spelling."""
        distinct = dict.fromkeys(self.values.values())
        return {labels: frozenset(map(class_key, labels)) for labels in distinct}

    @cached_property
    def classes(self) -> frozenset[str]:
        return frozenset().union(*self.keys.values())


def flag(name: str, value: object) -> str:
    """Ready to paste into a shell."""
    text = str(value)
    is_like_a_flag = text.startswith("-") and not text[1:].isdigit()
    return f"--{name}{'=' if is_like_a_flag else ' '}{shlex.quote(text)}"
