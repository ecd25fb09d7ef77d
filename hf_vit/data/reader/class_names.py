"""Whether a set of folder names, or of parts of file names, reads like classes."""

import re
from collections.abc import Collection

from hf_vit.data.names import GROUP_WORDS, words
from hf_vit.data.reader.offers import Evidence

PHOTO_WORDS = frozenset("images image imgs img photos pictures jpg jpeg png jpegimages".split())
# Folders that only divide the files into portions.
STORAGE_WORDS = PHOTO_WORDS | frozenset(
    "data dataset set sets part batch fold shard chunk folder archive upload export run day plate "
    "site center centre hospital camera cam x".split()
)
# Faces, ripeness and specimens are often numbered like this.
SOMETIMES_CLASSES = frozenset("person subject user sample specimen day group scene camera".split())


def template(name: str) -> str:
    """`patient_#` from `patient_07`."""
    return re.sub(r"\d+", "#", name.lower())


def are_words(names: Collection[str]) -> bool:
    """`cat` and `001.Albatross` are. `patient_07`, `2020` and `TCGA-A2-A0T2` are ids."""
    is_one_series = 2 * len(set(map(template, names))) <= len(names)
    if is_one_series or all(map(_is_lettered, names)):
        return False
    return 2 * sum(map(_is_word, names)) > len(names)


def _is_lettered(name: str) -> bool:
    """`patient_a` or `siteB`."""
    first, *rest = words(name) or [""]
    is_counted = first in (GROUP_WORDS | STORAGE_WORDS) - {"group"}
    return is_counted and bool(rest) and all(len(word) <= 2 for word in rest)


def _is_word(name: str) -> bool:
    numbers = len(re.findall(r"\d+", name))
    if not numbers:
        return True
    is_hash = re.fullmatch(r"[\da-f-]{8,}", name) is not None
    is_code = numbers > 1 and name.upper() == name
    return any(len(word) > 2 for word in words(name)) and not is_hash and not is_code


def first_of_count(names: Collection[str]) -> int | None:
    """0 or 1, if the names count up from it with few gaps, as class numbers do."""
    numbers = [re.findall(r"\d{1,9}", name) for name in names]
    if len(set(map(template, names))) > 1 or any(len(each) != 1 for each in numbers):
        return None
    values = {int(number) for [number] in numbers}
    return min(values) if min(values) <= 1 and max(values) <= 1.5 * len(values) else None


def all_mention(names: Collection[str], vocabulary: Collection[str]) -> bool:
    return all(any(word in vocabulary for word in words(name)) for name in names)


def class_evidence(names: Collection[str]) -> Evidence:
    if are_words(names):
        if all(set(words(name)) <= PHOTO_WORDS and words(name) for name in names):
            return Evidence.UNLIKELY
        # `cat_images` and `a` may be classes, but yield to a table of labels.
        are_letters = all(len(name) == 1 and name.isascii() for name in names)
        is_weak = are_letters or all_mention(names, PHOTO_WORDS)
        return Evidence.PLAUSIBLE if is_weak else Evidence.LIKELY
    if all_mention(names, STORAGE_WORDS | GROUP_WORDS):
        return Evidence.POSSIBLE if all_mention(names, SOMETIMES_CLASSES) else Evidence.UNLIKELY
    return Evidence.PLAUSIBLE if first_of_count(names) is None else Evidence.LIKELY
