"""What the folders offer: splits, and at each level labels or groups."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence

from hf_vit.data.examples import Labels
from hf_vit.data.names import GROUP_WORDS, class_key, some, words
from hf_vit.data.reader.class_names import (
    PHOTO_WORDS,
    STORAGE_WORDS,
    all_mention,
    are_words,
    class_evidence,
    first_of_count,
)
from hf_vit.data.reader.offers import Evidence, LabelOffer, Offer, flag
from hf_vit.data.reader.tree import Place, build_tree, places
from hf_vit.errors import HfVitError

# Inside a class, these are versions or views of its images.
VERSION_WORDS = STORAGE_WORDS | frozenset(
    "raw original originals augmented aug resized cropped crops extra new old thumbnails "
    "left right front back top side rgb".split()
)
_UNSORTED = re.compile(r"_?(un.?label+ed|unsorted|to.?(label|sort|predict))", re.I)
# A level that holds fewer of the images than this only tidies some classes.
WHOLE_LEVEL = 0.9


class Folders:
    """Levels are counted from 1, past split folders and those that hold everything."""

    def __init__(self, paths: Sequence[str]) -> None:
        found = list(places(build_tree(paths), Place({}, ())))
        self.outside = {image for place in found if place.is_outside for image in place.files}
        by_split = defaultdict(list)
        for place in found:
            if not place.is_outside:
                by_split[place.split or "train"].append(place)
        # A test split with one class has a folder that holds everything, and yet is a class.
        first_level = {
            class_key(name)
            for split in by_split.values()
            for place in _unwrapped(split, ())[0]
            for name in place.parts[:1]
        }
        self.places, self._wrappers = list[Place](), dict[int, str]()
        for split in by_split.values():
            inside, wrapper = _unwrapped(split, first_level)
            self.places += inside
            if wrapper and not set(words(wrapper) or [""]) <= PHOTO_WORDS:
                self._wrappers |= {n: wrapper for place in inside for n in place.files}
        self._training = [each for each in self.places if each.split in (None, "train")]
        self._training = self._training or self.places
        self.depth = max((len(place.parts) for place in self.places), default=0)

    def splits(self) -> Offer[str]:
        values = {n: place.split for place in self.places if place.split for n in place.files}
        names = dict.fromkeys(f"{each.split_folder}/" for each in self.places if each.split)
        return Offer(f"the folders {some(names)}", values, Evidence.LIKELY)

    def _names(self, level: int) -> dict[int, str]:
        """Each image's folder at a level. Negative levels count from the innermost."""
        index = level - 1 if level > 0 else level
        deep_enough = (place for place in self.places if len(place.parts) >= abs(level))
        return {image: place.parts[index] for place in deep_enough for image in place.files}

    def _label_offer(self, level: int, evidence: Evidence) -> LabelOffer:
        names = self._names(level)
        unsorted = {name for name in set(names.values()) if _UNSORTED.fullmatch(name)}
        names = {image: name for image, name in names.items() if name not in unsorted}
        shared = {name: (name,) for name in set(names.values())}
        return LabelOffer(
            "the folders" if self.depth == 1 else f"the folders at level {level}",
            {image: shared[name] for image, name in names.items()},
            evidence,
            flag("label-level", level),
            kind=("folders", level),
        )

    def labels(self, chosen: int | None) -> list[LabelOffer]:
        levels = range(1, self.depth + 1)
        offers = [self._label_offer(level, self._class_evidence(level)) for level in levels]
        if chosen is None:
            return offers
        if not 1 <= abs(chosen) <= self.depth:
            shown = [f"{n} ({some(sorted(set(self._names(n).values())))})" for n in levels]
            there_are = (
                f"The levels are {', '.join(shown)}" if shown else "There are no such folders"
            )
            raise HfVitError(
                f"--label-level {chosen}: the folders have no such level. {there_are}."
            )
        return [self._label_offer(chosen, Evidence.CHOSEN), *offers]

    def single_class(self) -> LabelOffer:
        """The last folder that holds everything, as when one class is evaluated."""
        values: dict[int, Labels] = {n: (name,) for n, name in self._wrappers.items()}
        return LabelOffer("the folder's name", values, Evidence.POSSIBLE, kind=("folders", 0))

    def _class_evidence(self, level: int) -> Evidence:
        sizes, parents = Counter[str](), defaultdict(set)
        for place in self._training:
            if len(place.parts) >= level:
                sizes[place.parts[level - 1]] += len(place.files)
                parents[place.parts[level - 1]].add(place.parts[: level - 1])
        if not sizes or (level > 1 and len(sizes) < 2):
            return Evidence.NONE
        images = sum(len(place.files) for place in self._training)
        if level == 1:
            [(largest, size)] = sizes.most_common(1)
            is_storage = all_mention([largest], STORAGE_WORDS) and self.depth > 1
            if is_storage and size >= WHOLE_LEVEL * images:  # images/ beside docs/
                return Evidence.UNLIKELY
            # A few folders beside many loose images may be anything.
            return class_evidence(sizes) if 2 * sizes.total() >= images else Evidence.POSSIBLE
        are_versions = all(set(words(name) or [""]) <= VERSION_WORDS for name in sizes)
        if sizes.total() < WHOLE_LEVEL * images or are_versions:
            return Evidence.UNLIKELY
        outer = {above[-1] for each in parents.values() for above in each}
        if are_words(sizes):  # They never outweigh outer folders that could be classes too.
            rival = class_evidence(outer) if are_words(outer) and len(outer) > 1 else Evidence.NONE
            own = class_evidence(sizes)
            return min(own, rival) if rival >= Evidence.PLAUSIBLE else own
        # Numbers further in are mostly patients or dates. Classes recur in each outer folder.
        recur = 2 * sum(len(above) > 1 for above in parents.values()) > len(sizes)
        if not recur:
            return Evidence.UNLIKELY
        if first_of_count(sizes) == 1 and class_evidence(outer) == Evidence.LIKELY:
            return Evidence.PLAUSIBLE if are_words(outer) else class_evidence(sizes)
        return class_evidence(sizes)

    def groups(self, class_level: int | None) -> Iterator[Offer[str]]:
        """Best first: levels of patients or the like, then of ids, then any inside a class."""
        offers = []
        for level in range(1, self.depth + 1):
            values = self._names(level)
            names = set(values.values())
            if level == class_level or all_mention(names, VERSION_WORDS):
                continue
            if are_words(names):
                is_in_a_class = class_level is not None and 0 < class_level < level
                evidence = Evidence.POSSIBLE if is_in_a_class else Evidence.NONE
            else:
                evidence = (
                    Evidence.LIKELY if all_mention(names, GROUP_WORDS) else Evidence.PLAUSIBLE
                )
            if evidence:
                offers.append(Offer(f"the folders at level {level}", values, evidence))
        yield from sorted(offers, key=lambda offer: -offer.evidence)


def _unwrapped(split: list[Place], classes: Collection[str]) -> tuple[list[Place], str | None]:
    """Without the outer folders that hold nearly everything, and the last of those."""
    wrapper = None
    while True:
        inner = [place for place in split if place.parts]
        names = {place.parts[0] for place in inner}
        in_folders = sum(len(place.files) for place in inner)
        is_most = 2 * in_folders > sum(len(place.files) for place in split)
        if len(names) != 1 or not is_most or class_key(min(names)) in classes:
            return split, wrapper
        split, wrapper = [place._replace(parts=place.parts[1:]) for place in split], min(names)
