"""What the names that people give to classes, folders and files mean."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

SPLITS = ("train", "validation", "test")
ACCEPTED_LAYOUTS = (
    "Accepted layouts: one folder for each class (cat/1.jpg), also inside train/ and test/; "
    "labels in the file names (cat.1.jpg); or a labels.csv with file and label columns."
)

_SPLIT = re.compile(
    r"(?:(?:seg|images?|imgs?|data)[ _-])?"
    r"(?:(?P<train>train(?:ing)?)|(?P<validation>val(?:id(?:ation|ate)?)?|dev|eval)"
    r"|(?P<test>test(?:ing)?|holdout|evaluation))"
    r"(?:[ _-]?(?:set|data|dataset|images?|imgs?|jpg|split|list\d*|dir|\d+))?"
)
# Runs of letters, also in camelCase: `PatientID` has two.
_WORD = re.compile(r"[A-Z]+(?![^\W\d_A-Z])|[A-Z]?[^\W\d_A-Z]+")
_WHOLE_NUMBER = re.compile(r"([+-]?\d{1,100})(?:\.0+)?")

# Images that share one of these are of one individual or one occasion.
INDIVIDUALS = frozenset("group patient subject slide lesion donor specimen participant".split())
OCCASIONS = frozenset(
    "case study series exam visit scan sample biopsy wsi block video clip sequence seq track "
    "session scene burst person user".split()
)
GROUP_WORDS = INDIVIDUALS | OCCASIONS


def fold(text: str) -> str:
    """The same for spellings that differ in case, or in how a system stores accents."""
    return unicodedata.normalize("NFC", text).strip().casefold()


def words(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]


def whole_number(text: str) -> int | None:
    """1 from `1`, `01` and `1.0`."""
    match = _WHOLE_NUMBER.fullmatch(text)
    return int(match[1]) if match else None


def class_key(label: str) -> str:
    """The same for every spelling of a class: `Cat` and `cat.`, `no` and `No`, `01` and `1.0`."""
    label = unicodedata.normalize("NFC", label).strip()
    if (number := whole_number(label)) is not None:
        return str(number)
    # Case is all that tells the letters `A` and `a` apart, or the genotypes `AA` and `Aa`.
    if len(label) <= 2 and len(set(label.casefold())) <= 1:
        return label
    return unicodedata.normalize("NFKC", label).casefold().removesuffix(".").rstrip("\0")


def in_natural_order(names: Iterable[str]) -> list[str]:
    """Numbers count by their value: 2 comes before 10, and `grade2` before `grade10`."""
    names = sorted(names)
    if all(re.fullmatch(r"[+-]?\d+(\.\d+)?", name) for name in names):
        return sorted(names, key=float)
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(20), name))


def is_hub_id(name: object) -> bool:
    """Whether something that is not on disk reads as `owner/name`, not as a mistyped path."""
    return (
        isinstance(name, str)
        and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) is not None
        and not name.lower().endswith((".zip", ".csv", ".tsv", ".txt", ".jsonl", ".xlsx"))
    )


def split_named(name: str) -> str | None:
    match = _SPLIT.fullmatch(fold(name))
    return match.lastgroup if match else None


def split_mentioned(name: str) -> str | None:
    """The split in a longer name, such as `test_labels.csv`. `train_test.csv` has none."""
    splits = set(map(split_named, words(name))) - {None}
    return splits.pop() if len(splits) == 1 else None


def without_split(name: str) -> str:
    """`pets` from `pets_train`."""
    rest = _WORD.sub(lambda word: "" if split_named(word[0]) else word[0], name)
    return re.sub(r"([ _.-])[ _.-]+", r"\1", rest).strip(" _.-")


def counted(count: int, noun: str) -> str:
    """For a message: "1 image", "2,000 images", "3 classes"."""
    ending = "" if count == 1 else "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}{ending}"


def some(names: Iterable[str], most: int = 3) -> str:
    """The first few, for a message."""
    names = list(names)
    return ", ".join(names[:most]) + (", …" if len(names) > most else "")


def distinct_names(names: Sequence[str], mark: str = "({})", first: int = 0) -> list[str]:
    """Namesakes get their place in the list. ImageNet has two classes called "crane"."""
    counts = Counter(names)
    return [
        name if counts[name] == 1 else f"{name} {mark.format(place)}"
        for place, name in enumerate(names, first)
    ]
