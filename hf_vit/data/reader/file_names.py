"""What the file names offer: labels (`cat.0.jpg`), splits (`Test_0.jpg`) and groups (`clip3_7`)."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from hf_vit.data.examples import Labels
from hf_vit.data.names import GROUP_WORDS, class_key, split_named, words
from hf_vit.data.reader.class_names import class_evidence, template
from hf_vit.data.reader.offers import Evidence, LabelOffer, Offer, flag

KIND = "file names"
_NUMBERED = re.compile(r"([^\W\d_].*?)[ ._-]+\(?\d+\)?|([^\W\d_]\D*?)\d+")
_COPY = re.compile(r"(?<=\d) ?(\(\d+\)|- Copy|copy)$")
_CAMERA = re.compile(
    r"(?:img|img_e|mvimg|dsc[nf]?|dji|pxl|p|imgp|pict|cimg|sam|gopr|vid|images?|photo|pic|picture"
    r"|frame|scan|tile|patch|file|sample|download|untitled|capture)[\W\d_]*(?:wa)?"
    r"|(?:screen ?shot|whatsapp image)\b.*"
)
_SERIAL = r"[ ._-](?:img|dsc[nf]?|pxl|dji|image|photo|\d{6,})(?![a-z])"
_BEFORE_A_HASH = re.compile(r"([^\W\d_]\D*?)[ ._-]+[\da-f]{8}[\da-f-]*")
_AFTER_A_NUMBER = re.compile(r"\d+[ ._-]+([^\W\d_]\D*)")
_DATED = re.compile(r"\D*20\d\d[_-]?[01]\d[_-]?[0-3]\d")
_TOKEN = re.compile(r"[^\W_]+")
_NAMED_GROUP = re.compile(rf"(?<![a-z])({'|'.join(sorted(GROUP_WORDS))})[ _-]?([a-z]?\d+)", re.I)
# After an image's own id, these count its parts or versions and tie it to no other image.
_COUNTERS = frozenset(
    "x y z t r c v row col ch frame tile patch crop aug img image view copy".split()
)
_MOST_SHARED_TOKENS = 8


def stem(file_name: str) -> str:
    return file_name.rpartition(".")[0] or file_name


def tokens(file_name: str) -> list[str]:
    return _TOKEN.findall(stem(file_name))


def _label_in(file_name: str) -> str | None:
    """`american_bulldog` from `american_bulldog_12.jpg`, and nothing from `IMG_001.jpg`."""
    name = _COPY.sub("", stem(file_name))
    match = _BEFORE_A_HASH.fullmatch(name) or _NUMBERED.fullmatch(name)
    label = match and match[match.lastindex or 0]
    return None if not label or _CAMERA.fullmatch(label.lower()) else label


def _without_numbers(label: str) -> str:
    """`tumor` from `tumor_12`, and from `tumor_patient12_tile`."""
    if (group := _NAMED_GROUP.search(label)) and group.start():
        return label[: group.start()].rstrip(" ._-")
    return re.sub(rf"([ ._-]+\d+|{_SERIAL})+$", "", label, flags=re.I)


def _labels(files: Mapping[int, str]) -> dict[int, str]:
    labels = {image: label for image, name in files.items() if (label := _label_in(name))}
    # In tumor_12_3.png, 12 counts slides if there are many such numbers, and is a grade if few.
    shortened = {label: _without_numbers(label) for label in set(labels.values())}
    # What follows the class in cat_IMG_1.jpg or cat_20240305_1.jpg is no grade.
    are_serials = all(_NAMED_GROUP.search(x) or re.search(_SERIAL, x, re.I) for x in shortened)
    if 1 < len(set(shortened.values())) <= len(shortened) / (1 if are_serials else 3):
        return {image: shortened[label] for image, label in labels.items()}
    return labels


def _repeat(labels: dict[int, str], images: int) -> bool:
    """Labels repeat, as random ids don't."""
    counts = Counter[str]()
    for label, count in Counter(labels.values()).items():
        counts[class_key(label)] += count
    return 2 * sum(count for count in counts.values() if count > 1) > images


def repeated_labels(files: Mapping[int, str]) -> dict[int, str]:
    labels = _labels(files)
    return labels if _repeat(labels, len(files)) else {}


def _splits(files: Mapping[int, str]) -> dict[int, str]:
    """If every name opens with one, as Train_0.jpg and Test_0.jpg do."""
    splits = {}
    for image, name in files.items():
        opening = re.match(r"([a-zA-Z]+)[ ._-]*\d", name)
        if not (split := opening and split_named(opening[1])):
            return {}
        splits[image] = split
    return splits


def labels_and_splits(
    files: Mapping[int, str], splits: Mapping[int, str], is_chosen: bool
) -> tuple[LabelOffer, Offer[str]]:
    """`splits` are those of the folders. Names that all say a split are no labels."""
    training = {n: name for n, name in files.items() if splits.get(n, "train") == "train"} or files
    labels = _labels(training)
    names = set(labels.values())
    evidence = Evidence.NONE
    if len(names) > 1 and _repeat(labels, len(training)):
        # Folders are made to sort images. Names are often just what a camera or a script wrote.
        evidence = Evidence(max(Evidence.UNLIKELY, class_evidence(names) - 1))
    else:  # 0001_cat.jpg, but also 0001_left.jpg
        endings = {
            n: m[1] for n, name in files.items() if (m := _AFTER_A_NUMBER.fullmatch(stem(name)))
        }
        if len(set(endings.values())) > 1 and _repeat(endings, len(files)):
            labels, names, evidence = endings, set(endings.values()), Evidence.UNLIKELY
    for image in files.keys() - training.keys():
        if label := _label_in(files[image]):
            labels[image] = label if label in names else _without_numbers(label)
    in_splits = {} if is_chosen else _splits(files)
    labels = {} if in_splits else labels
    in_splits = {} if splits or "train" not in in_splits.values() else in_splits
    shared = {label: (label,) for label in set(labels.values())}
    offer = LabelOffer(
        "the file names",
        {image: shared[label] for image, label in labels.items()},
        Evidence.CHOSEN if is_chosen else evidence,
        flag("label-level", "name"),
        KIND,
    )
    return offer, Offer("the file names", in_splits, Evidence.POSSIBLE)


def groups(files: Mapping[int, str], labels: Mapping[int, Labels]) -> Iterator[Offer[str]]:
    """Best first: a part such as `patient07`, then ever longer beginnings of the names."""
    named = defaultdict[str, dict[int, str]](dict)
    for image, name in files.items():
        for word, number in _NAMED_GROUP.findall(name):
            named[word.lower()][image] = f"{word.lower()}{number}"
    for word in sorted(named, key=lambda word: len(set(named[word].values()))):
        if 2 * len(named[word]) > len(files):
            yield from _shared_part(named[word], files, Evidence.LIKELY)
    # A day's photos are no group. Its bursts are found as near-copies.
    undated = {image: name for image, name in files.items() if not _DATED.match(name)}
    parts = {n: _after_label(tokens(name), labels.get(n, ())) for n, name in undated.items()}
    if all(len(each) < 2 for each in parts.values()):
        return
    first = {each[0] for each in parts.values() if each}
    if 2 * len(first) > len(parts) and all(re.fullmatch(r"[\da-fA-F]+", each) for each in first):
        # Each name opens with an id of its own, as in 1A11_slideB-07_row3.tif.
        rest = {image: each[1:] for image, each in parts.items()}
        for values in _beginnings(rest):
            if _is_one_series(set(values.values())):
                yield from _shared_part(values, files, Evidence.PLAUSIBLE)
    for values in _beginnings(parts):
        yield from _shared_part(values, files, Evidence.PLAUSIBLE)


def _after_label(parts: list[str], labels: Labels) -> list[str]:
    """`tumour_p07_1` and `normal_p07_2` are of one patient. `cat_1_0` and `dog_1_0` are not."""
    if len(parts) > 2 and parts[0].isalpha() and not parts[1].isdigit() and parts[0] in labels:
        return parts[1:]
    return parts


def _beginnings(parts: Mapping[int, list[str]]) -> Iterator[dict[int, str]]:
    longest = max(map(len, parts.values()))
    for count in range(1, min(longest, _MOST_SHARED_TOKENS + 1)):
        values = {image: "_".join(each[:count]) for image, each in parts.items()}
        numbered = {value for value in set(values.values()) if re.search(r"\d", value)}
        if numbered:
            yield {image: value for image, value in values.items() if value in numbered}


def _is_one_series(values: set[str]) -> bool:
    own_words = set(words(min(values)))
    return len(set(map(template, values))) == 1 and bool(own_words - _COUNTERS)


def _shared_part(
    values: dict[int, str], files: Mapping[int, str], evidence: Evidence
) -> Iterator[Offer[str]]:
    """Namesakes in several folders, such as cat/img_1.jpg and dog/img_1.jpg, are no group."""
    members = defaultdict(set)
    for image, value in values.items():
        members[value].add(stem(files[image]))
    shared = [value for value, stems in members.items() if len(stems) > 1]
    if shared:
        example = f"{shared[0]} in {min(members[shared[0]])}"
        alone = members.keys() - set(shared)
        values = {n: f"{value} ({n})" if value in alone else value for n, value in values.items()}
        yield Offer(f"a shared part of the file names ({example})", values, evidence)
