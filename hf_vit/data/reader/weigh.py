"""The one place that weighs the offers. A clear winner is used, and a close call is the user's."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

from hf_vit.data.examples import Labels
from hf_vit.data.names import SPLITS, counted, in_natural_order, some
from hf_vit.data.reader import file_names
from hf_vit.data.reader.class_names import are_words
from hf_vit.data.reader.offers import Evidence, LabelOffer, Offer
from hf_vit.data.splits import linked
from hf_vit.errors import HfVitError

V = TypeVar("V")

OFFERS_SHOWN = 4
# Groups that no name vouches for must be this many. Two or three are more often sites or years.
FEWEST_UNNAMED_GROUPS = 4
# And none may hold more than this share, as a camera's prefix or a whole source would.
LARGEST_UNNAMED_GROUP = 0.35
# Nor may they merge more than this many of the other groups into one, on average.
MOST_MERGED = 4
# Groups are of use if this share of the images has company, and if this share is in classes that
# no one group holds most of, so that there is something to learn from and something to check.
LEAST_SHARE_IN_COMPANY, LEAST_SHARE_DIVISIBLE = 0.1, 0.6
MOST_OF_A_CLASS = 0.8


@dataclass
class Decision(Generic[V]):
    values: dict[int, V] = field(default_factory=dict)
    used: list[Any] = field(default_factory=list)  # offers; the first is the winner
    agreeing: list[Any] = field(default_factory=list)  # offers that say the same
    warnings: list[str] = field(default_factory=list)

    def use(self, offer: Offer[V]) -> None:
        self.values |= offer.values
        self.warnings += [each for each in offer.warnings if each not in self.warnings]
        self.used.append(offer)

    @property
    def origin(self) -> str:
        return "; ".join(dict.fromkeys(offer.origin for offer in self.used))

    @property
    def tables(self) -> set[str]:
        return {name for offer in self.used + self.agreeing for name in offer.tables}


def question(what: str, offers: Sequence[Offer]) -> str:
    shown = (
        sorted(offers, key=lambda offer: not offer.tables) if len(offers) > OFFERS_SHOWN else offers
    )
    shown = shown[:OFFERS_SHOWN]
    more = f" or {len(offers) - len(shown)} more" if len(offers) > len(shown) else ""
    if sum("--label-column" in offer.flags for offer in offers) > 1:
        more += ", or from any other column"
    return (
        f"The {what} could come from {' or '.join(map(_with_examples, shown))}{more}.\n"
        f"Choose with {'  or  '.join(offer.flags for offer in shown)}"
    )


def _with_examples(offer: Offer) -> str:
    if not isinstance(offer, LabelOffer):
        return offer.origin
    names = in_natural_order({label[:30] for labels in offer.keys for label in labels})
    return f"{offer.origin} ({some(names)})"


def weigh_splits(base: Offer[str], lists: list[Offer[str]], columns: list[Offer[str]]) -> Decision:
    """A column overrules the lists and the folders. A list can hold out what a folder trains on."""
    decision = Decision[str]()
    if base.values:
        decision.use(base)
    for offers, overrules in ((lists, False), (columns, True)):
        before = dict(decision.values)
        for place, offer in enumerate(offers):
            equals = (each for each in offers[:place] if each.evidence == offer.evidence)
            if rivals := [each for each in equals if _differences(each.values, offer.values)]:
                raise HfVitError(question("splits", [*rivals, offer]))
            held_out = {image for image, split in before.items() if split != "train"}
            moved = [n for n in _differences(before, offer.values) if n in held_out]
            if overrules and moved:
                decision.warnings.append(
                    f"{offer.origin} puts {counted(len(moved), 'image')} in another split than "
                    f"{decision.origin}, and is followed."
                )
            if not overrules:
                kept = {image for image, split in decision.values.items() if split != "train"}
                offer = offer.within(offer.values.keys() - kept)
            changes = offer.values.items() - decision.values.items()
            if changes and set(offer.values.values()) | set(decision.values.values()) != {"train"}:
                decision.use(offer)
            else:
                decision.agreeing.append(offer)
                decision.warnings += offer.warnings
    return decision


def _differences(first: Mapping[int, str], second: Mapping[int, str]) -> list[int]:
    return [image for image, value in second.items() if first.get(image, value) != value]


def weigh_labels(offers: list[LabelOffer], splits: Mapping[str, set[int]]) -> Decision[Labels]:
    """The training split decides, and the others follow it. With no winner, nothing is used."""
    offers = [_capped(offer) for offer in offers if offer.values or offer.problems]
    decision, least = Decision[Labels](), Evidence.POSSIBLE
    if any(offer.evidence == Evidence.CHOSEN for offer in offers):
        least = Evidence.CHOSEN
    speak_of = (
        split
        for split in SPLITS
        for offer in offers
        if offer.evidence >= least and not splits[split].isdisjoint(offer.values or offer.problems)
    )
    if (main := next(speak_of, None)) is None:
        return decision
    _weigh_main_split([offer.within(splits[main]) for offer in offers], decision)
    classes = frozenset().union(*(offer.classes for offer in decision.used))
    for split in SPLITS:
        if split != main and splits[split]:
            _follow([offer.within(splits[split]) for offer in offers], classes, split, decision)
    return decision


def _capped(offer: LabelOffer) -> LabelOffer:
    """One class is seldom what is to be learnt."""
    if len(offer.keys) < 2 and Evidence.POSSIBLE < offer.evidence < Evidence.CHOSEN:
        return replace(offer, evidence=Evidence.POSSIBLE)
    return offer


def _weigh_main_split(offers: list[LabelOffer], decision: Decision[Labels]) -> None:
    offers = [offer for offer in offers if offer.values or offer.problems]
    evidence = {offer: _beside_wider_offers(offer, offers) for offer in offers}

    def rank(offer: LabelOffer) -> tuple[Evidence, int, bool, bool]:
        """Among equals that agree, the folders' names are used, or else words before numbers."""
        return evidence[offer], len(offer.values), not offer.tables, not _are_numbers(offer.classes)

    winner, *others = sorted(offers, key=rank, reverse=True)
    rivals = []
    decision.use(winner)
    for offer in others:
        is_equal = evidence[offer] == evidence[winner]
        if winner.values.keys().isdisjoint(offer.values):
            if is_equal and _share_classes(offer.classes, winner.classes):
                decision.use(offer)
            elif is_equal:
                rivals.append(offer)
        elif not (count := _disagreements(winner, offer)):
            has_other_words = offer.classes - winner.classes and not _are_numbers(offer.classes)
            is_rival = is_equal and winner.tables and has_other_words
            (rivals if is_rival else decision.agreeing).append(offer)
        elif is_equal:
            rivals.append(offer)
        elif evidence[winner] < Evidence.CHOSEN and _is_worth_a_warning(offer, winner):
            decision.warnings.append(
                f"{counted(count, 'image')} would get other labels from {_with_examples(offer)}. "
                f"To use those, add {offer.flags}"
            )
    if rivals and not all(offer.fault for offer in [winner, *rivals]):
        raise HfVitError(question("labels", [winner, *rivals]))
    if winner.fault:
        raise HfVitError(winner.fault)


def _beside_wider_offers(offer: LabelOffer, offers: list[LabelOffer]) -> Evidence:
    """Boxes or notes for a few images do not outweigh the same classes for all of them."""
    wider = [
        other.evidence
        for other in offers
        if other.evidence >= Evidence.PLAUSIBLE
        and len(other.values) > 2 * len(offer.values)
        and _share_classes(offer.classes, other.classes)
    ]
    if offer.evidence == Evidence.CHOSEN or not wider:
        return offer.evidence
    return min(offer.evidence, max(wider))


def _share_classes(first: frozenset[str], second: frozenset[str]) -> bool:
    return 2 * len(first & second) >= min(len(first), len(second)) > 0


def _disagreements(winner: LabelOffer, other: LabelOffer) -> int:
    """The same classes under other names, such as their numbers, are no disagreement."""
    pairs = Counter(
        (winner.keys[winner.values[image]], other.keys[labels])
        for image, labels in other.values.items()
        if image in winner.values
    )
    is_renaming = len(pairs) == len({ours for ours, _ in pairs}) == len({its for _, its in pairs})
    have_other_names = winner.classes.isdisjoint(other.classes) or _are_numbers(other.classes)
    if is_renaming and have_other_names and 1 < len(pairs) < pairs.total():
        return 0
    return sum(count for (ours, its), count in pairs.items() if not its <= ours)


def _are_numbers(classes: Iterable[str]) -> bool:
    return all(name.lstrip("-").isdigit() for name in classes)


def _is_worth_a_warning(loser: LabelOffer, winner: LabelOffer) -> bool:
    if loser.kind == file_names.KIND:  # as cat/tabby_1.jpg, but not as site_a/cat_1.jpg
        classes_of = defaultdict(set)
        for image, labels in loser.values.items():
            classes_of[labels].add(winner.values.get(image))
        cuts_across = all(len(classes) > 1 for classes in classes_of.values())
        return loser.evidence >= Evidence.PLAUSIBLE and cuts_across and not winner.tables
    if loser.tables:
        return not loser.fault and loser.evidence >= (
            Evidence.LIKELY if winner.tables else Evidence.PLAUSIBLE
        )
    return loser.evidence >= Evidence.PLAUSIBLE and bool(winner.tables) and are_words(loser.classes)


def _follow(
    offers: list[LabelOffer], classes: frozenset[str], split: str, decision: Decision[Labels]
) -> None:
    """Label another split from the winner's source, or from any that has the same classes."""
    winner = decision.used[0]

    def fits(offer: LabelOffer) -> bool:
        if offer.kind in (winner.kind, file_names.KIND):
            return not offer.classes.isdisjoint(classes)
        # Any column of small numbers has the same "classes".
        is_chance = _are_numbers(offer.classes) and offer.evidence < Evidence.LIKELY
        return _share_classes(offer.classes, classes) and not is_chance

    def rank(offer: LabelOffer) -> tuple[bool, float, Evidence]:
        return offer.kind == winner.kind, len(offer.classes & classes), offer.evidence

    if not (fitting := list(filter(fits, offers))):
        for offer in offers:
            # One unknown class is a placeholder, such as -1 or test/unknown/.
            if (
                offer.kind == winner.kind
                and len(offer.classes) > 1
                and offer.kind != file_names.KIND
            ):
                decision.warnings.append(
                    f"The {split} split is left unlabelled: {_with_examples(offer)} has none of "
                    "the training classes."
                )
        return
    best = max(fitting, key=rank)
    if best.fault:
        raise HfVitError(best.fault)
    if best.kind == file_names.KIND:
        best = best.within({n for n, labels in best.values.items() if best.keys[labels] <= classes})
    decision.use(best)
    decision.agreeing += [offer for offer in fitting if not _disagreements(best, offer)]


def groups_are_of_use(
    offer: Offer[str], labels: Mapping[int, Labels], training: Mapping[int, Labels]
) -> bool:
    """Whether a guess at groups ties images together, and still lets the classes be divided.

    Test images are often named in another way, which must neither hide the groups of the
    `training` images nor make a class's own prefix look like one.
    """
    if offer.evidence < Evidence.LIKELY and not _is_divisible(offer.values, training):
        return False
    return _ties_images(offer, training) or _ties_images(offer, labels)


def _ties_images(offer: Offer[str], labels: Mapping[int, Labels]) -> bool:
    is_named = offer.evidence >= Evidence.LIKELY
    members = [(group, labels[image]) for image, group in offer.values.items() if image in labels]
    # 0_cat.jpg and 0_dog.jpg share a number, and nothing else.
    sizes = Counter(group if is_named else (group, own) for group, own in members)
    shared = {group for group, own in members if sizes[group if is_named else (group, own)] > 1}
    in_company = sum(size for size in sizes.values() if size > 1)
    largest = max(Counter(group for group, _ in members).values(), default=0)
    return (
        len(shared) >= (2 if is_named else FEWEST_UNNAMED_GROUPS)
        and (is_named or largest <= LARGEST_UNNAMED_GROUP * len(labels))
        and in_company >= LEAST_SHARE_IN_COMPANY * len(labels)
        and _is_divisible(offer.values, labels)
    )


def _is_divisible(groups: Mapping[int, str], labels: Mapping[int, Labels]) -> bool:
    sizes = defaultdict[str, Counter[object]](Counter)
    for image, own in labels.items():
        for label in own:
            sizes[label][groups.get(image, image)] += 1
    is_spread = {name: max(c.values()) <= MOST_OF_A_CLASS * c.total() for name, c in sizes.items()}
    divisible = sum(all(is_spread[label] for label in own) for own in labels.values())
    return divisible >= LEAST_SHARE_DIVISIBLE * len(labels)


def weigh_groups(offers: Iterable[Offer[str]], labels: Mapping[int, Labels]) -> Decision[str]:
    """Every offer is kept whole, so images that any of them ties together form one group."""
    decision = Decision[str]()
    for offer in sorted(offers, key=lambda offer: -offer.evidence):
        joined = _joined(decision.values, offer.values)
        before = _partition(decision.values)[1]
        is_a_guess = offer.evidence < Evidence.CERTAIN
        if decision.values and _partition(joined) == _partition(decision.values):
            decision.agreeing.append(offer)
        elif offer.evidence < Evidence.LIKELY and MOST_MERGED * _partition(joined)[1] < before:
            continue
        elif is_a_guess and not _is_divisible(joined, labels):
            decision.warnings.append(
                f"{offer.origin} looks like groups too, but with {decision.origin} it would tie "
                "whole classes together. It is not used; choose with --group."
            )
        elif joined:
            decision.use(replace(offer, values=joined))
    return decision


def _partition(groups: Mapping[int, str]) -> tuple[int, int]:
    """Enough to tell whether joining changed anything."""
    return len(groups), len(set(groups.values()))


def _joined(first: dict[int, str], second: dict[int, str]) -> dict[int, str]:
    """A joined group has the name of one of its members."""
    if not first:
        return second
    images = sorted(first.keys() | second.keys())
    keys = [[groups.get(image) for image in images] for groups in (first, second)]
    joined, taken = dict[int, str](), Counter[str]()
    for members in linked(*keys):
        name = next((first[images[n]] for n in members if images[n] in first), None)
        name = name or second[images[members[0]]]
        taken[name] += 1
        name = name if taken[name] == 1 else f"{name} ({taken[name]})"
        joined |= dict.fromkeys((images[n] for n in members), name)
    return joined
