"""Every split and fold that the product makes."""

import random
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence

from hf_vit.data.examples import Example

ALWAYS_TRAIN = -1


def connected(count: int, links: Sequence[Sequence[int]]) -> list[list[int]]:
    """The sets of items that pairs link, directly or by a chain, in order."""
    if not len(links):
        return [[item] for item in range(count)]
    from scipy.sparse import coo_array, csgraph  # slow to import

    graph = coo_array(([True] * len(links), tuple(zip(*links, strict=True))), shape=(count, count))
    components = csgraph.connected_components(graph, directed=False)[1]
    members = defaultdict(list)
    for item, component in enumerate(components.tolist()):
        members[component].append(item)
    return list(members.values())


def linked(*keys: Sequence[Hashable]) -> list[list[int]]:
    """The sets of items that share a key of any kind.

    Each argument has one key for every item. An empty key links nothing.
    """
    links = []
    for kind in keys:
        first: dict[Hashable, int] = {}
        for item, key in enumerate(kind):
            if key and first.setdefault(key, item) != item:
                links.append((first[key], item))
    return connected(len(keys[0]), links)


def units(examples: Sequence[Example]) -> list[list[int]]:
    """The examples that must stay together: a group, look-alikes, or a chain of those."""
    return linked(
        [each.group for each in examples],
        [each.digest for each in examples],
        [each.look_alike_set for each in examples],
    )


def unit_numbers(examples: Sequence[Example]) -> list[int]:
    numbers = [0] * len(examples)
    for number, unit in enumerate(units(examples)):
        for index in unit:
            numbers[index] = number
    return numbers


def _deal(
    examples: Sequence[Example], folds: int, seed: int, seen: Collection[bytes]
) -> Iterator[tuple[list[int], str, int]]:
    """Each unit, its rarest class and its fold, with every class spread as evenly as can be.

    A class with only one unit could never be both learnt and checked, so that unit is left out.
    So is one with an image whose digest the model has `seen`.
    """
    shuffled = units(examples)
    random.Random(seed).shuffle(shuffled)
    contents = [
        Counter(label for index in unit for label in examples[index].labels or ("",))
        for unit in shuffled
    ]
    units_of = Counter(label for labels in contents for label in labels)
    rarest = [min(labels, key=lambda name: (units_of[name], name)) for labels in contents]
    filled: dict[str, list[int]] = defaultdict(lambda: [0] * folds)
    totals = [0] * folds
    # Rare classes and large units are the hardest to place, so they go first.
    for n in sorted(range(len(shuffled)), key=lambda n: (units_of[rarest[n]], -len(shuffled[n]))):
        if units_of[rarest[n]] == 1 or any(examples[i].digest in seen for i in shuffled[n]):
            continue
        fold = min(zip(filled[rarest[n]], totals, range(folds), strict=True))[2]
        for label, count in contents[n].items():
            filled[label][fold] += count
        totals[fold] += len(shuffled[n])
        yield shuffled[n], rarest[n], fold


def assign_folds(
    examples: Sequence[Example], folds: int, seed: int, seen: Collection[bytes] = ()
) -> list[int]:
    assigned = [ALWAYS_TRAIN] * len(examples)
    for unit, _, fold in _deal(examples, folds, seed, seen):
        for index in unit:
            assigned[index] = fold
    return assigned


def hold_out(
    examples: Sequence[Example], share: float, seed: int, seen: Collection[bytes] = ()
) -> list[bool]:
    """Which examples form a held-out part of about this share of each class."""
    dealt = list(_deal(examples, max(2, round(1 / share)), seed, seen))
    sizes: dict[str, Counter[int]] = defaultdict(Counter)
    for unit, label, fold in dealt:
        sizes[label][fold] += len(unit)

    def first_fit(by_fold: Counter[int]) -> int:
        """With few or uneven groups, a fold may be far from the share."""
        wanted = share * by_fold.total()
        return min(
            (max(1.5, size / wanted, wanted / size), fold) for fold, size in by_fold.items()
        )[1]

    chosen = {label: first_fit(by_fold) for label, by_fold in sizes.items() if len(by_fold) > 1}
    held = {index for unit, label, fold in dealt if chosen.get(label) == fold for index in unit}
    return [index in held for index in range(len(examples))]
