"""Reading splits and labels from where files lie and what they are called."""

from collections import Counter, defaultdict
from itertools import takewhile

from hf_vit.data.examples import Example
from hf_vit.data.names import (
    class_key,
    label_in_name,
    split_mentioned,
    split_named,
    without_numbers,
)

# An example, and the parts of its path that are still to be explained.
Entry = tuple[Example, tuple[str, ...]]

PHOTO_FOLDERS = {"images", "image", "imgs", "jpg", "jpegimages"}
MASK_FOLDERS = {"annotations", "masks", "trimaps", "segmentations", "labels"}


def read_layout(examples: list[Example]) -> None:
    """Fill in each example's split and labels, or its problem."""
    entries, wrapper = _unwrap(_entries(examples))
    loose, folders = _children(entries)
    splits = _split_folders(folders, loose)
    if not splits:
        _label(entries, wrapper, known=None)
        return
    rest = loose + [
        (example, (name, *parts))
        for name in folders.keys() - splits.keys()
        for example, parts in folders.pop(name)
    ]
    if "train" in splits.values():
        _refuse(rest, "lies outside the split folders")
    elif rest:
        folders[""], splits[""] = rest, "train"
    known: set[str] = set()
    for name in sorted(folders, key=lambda name: splits[name] != "train"):
        split = splits[name]
        for example, _ in folders[name]:
            example.split = split
        _label(*_unwrap(folders[name], split), known=known if known and split != "train" else None)
        if split == "train":
            known |= {class_key(label) for each, _ in folders[name] for label in each.labels or ()}


def _entries(examples: list[Example]) -> list[Entry]:
    """Absolute paths start at the last folder that they share. Those above it tell nothing."""
    paths = [tuple(each.source.name.split("/")) for each in examples]
    absolute = {path[:-1] for path in paths if path[0][1:] == ":" or not path[0]}
    shared = takewhile(lambda names: len(set(names)) == 1, zip(*absolute, strict=False))
    above = max(0, len(list(shared)) - 1)
    return [
        (example, path[above:] if path[:-1] in absolute else path)
        for example, path in zip(examples, paths, strict=True)
    ]


def _children(entries: list[Entry]) -> tuple[list[Entry], dict[str, list[Entry]]]:
    loose, folders = list[Entry](), defaultdict(list)
    for example, parts in entries:
        if len(parts) == 1:
            loose.append((example, parts))
        else:
            folders[parts[0]].append((example, parts[1:]))
    return loose, folders


def _refuse(entries: list[Entry], problem: str) -> None:
    for example, _ in entries:
        example.problem = problem


def _unwrap(entries: list[Entry], inside: str | None = None) -> tuple[list[Entry], str | None]:
    """Step into folders that hold everything, and return the last one's name too."""
    wrapper = None
    while True:
        loose, folders = _children(entries)
        masks = [name for name in folders if name.lower() in MASK_FOLDERS]
        if masks and any(name.lower() in PHOTO_FOLDERS for name in folders):
            for name in masks:
                _refuse(folders.pop(name), "is a mask or annotation, beside the images")
            entries = [entry for entry in entries if entry[0].problem is None]
        if len(folders) != 1:
            return entries, wrapper
        [(name, inner)] = folders.items()
        if (split_named(name) and not inside) or len(loose) >= len(inner):
            return entries, wrapper
        _refuse(loose, "lies beside the folders, in no class")
        entries, wrapper = inner, None if split_named(name) else name


def _split_folders(folders: dict[str, list[Entry]], loose: list[Entry]) -> dict[str, str]:
    """The split that each folder is, or nothing if the folders are classes."""
    mentioned = {name: split for name in folders if (split := split_mentioned(name))}
    named = {name: split for name in folders if (split := split_named(name))}
    if not (mentioned or named):
        return {}
    classes = {name: _classes_within(entries) for name, entries in folders.items()}
    in_all = set.intersection(*classes.values())
    if len(mentioned) == len(folders) and len(set(mentioned.values())) > 1 and in_all:
        return mentioned  # pets_train/cat and pets_test/cat
    if len(named) == len(folders) or len(set(named.values())) != 1:
        return named
    # `train` beside `bus` and `car` is a class, unless its classes tell otherwise.
    name, others = next(iter(named)), folders.keys() - named.keys()
    repeats_them = classes[name] and classes[name] <= set(map(class_key, others))
    others_have_none = all(len(classes[other]) < 2 for other in others)
    is_most = 2 * len(folders[name]) > len(loose) + sum(map(len, folders.values()))
    is_parent = len(classes[name]) > 1 and (len(others) == 1 or others_have_none or is_most)
    return named if repeats_them or is_parent else {}


def _classes_within(entries: list[Entry]) -> set[str]:
    while True:
        loose, folders = _children(entries)
        if len(folders) != 1 or not split_named(next(iter(folders))):
            return set(map(class_key, folders or set(_name_labels(loose).values())))
        [entries] = folders.values()


def _name_labels(entries: list[Entry]) -> dict[str, str]:
    """File name to label, if most names carry one and labels repeat, as random ids don't."""
    labels = {parts[-1]: label for _, parts in entries if (label := label_in_name(parts[-1]))}
    # In tumor_12_3.png, 12 counts slides if there are many such numbers, and is a grade if few.
    full = set(labels.values())
    if 1 < len(set(map(without_numbers, full))) <= len(full) / 3:
        labels = {name: without_numbers(label) for name, label in labels.items()}
    counts = Counter(map(class_key, labels.values()))
    repeated = sum(count for count in counts.values() if count > 1)
    return labels if 2 * repeated > len(entries) else {}


def _label(entries: list[Entry], wrapper: str | None, known: set[str] | None) -> None:
    """Label one split. `known` has the training classes, when this is another split."""
    loose, folders = _children(entries)
    by_name = _name_labels(loose)
    in_folders = len(entries) - len(loose)
    if len(folders) > 1 and (len(loose) <= in_folders or len(set(by_name.values())) < 2):
        _refuse(loose, "lies beside the folders, in no class")
        for name, inner in folders.items():
            for example, parts in inner:
                example.labels = (name,)
                if len(parts) > 1 and known is None:  # cat/train/1.jpg
                    example.split = split_named(parts[0]) or example.split
        return
    if known is None:
        is_class = wrapper is not None and len(set(by_name.values())) < 2 and not folders
    else:
        is_class = wrapper is not None and class_key(wrapper) in known
    for example, parts in entries if is_class else loose:
        label = wrapper if is_class else by_name.get(parts[-1])
        if known is not None and not is_class:
            label = label_in_name(parts[-1]) or ""
            label = label if class_key(label) in known else without_numbers(label)
        if label and (known is None or class_key(label) in known):
            example.labels = (label,)
