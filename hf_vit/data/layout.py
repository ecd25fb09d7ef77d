"""Reading splits and labels from where files lie and what they are called."""

from collections import Counter, defaultdict

from hf_vit.data.examples import Example
from hf_vit.data.names import class_key, label_in_name, split_named

# An example, and the parts of its path that are still to be explained.
Entry = tuple[Example, tuple[str, ...]]


def read_layout(examples: list[Example]) -> None:
    """Fill in each example's split and labels, or its problem."""
    entries, wrapper = _unwrap([(each, tuple(each.source.name.split("/"))) for each in examples])
    loose, folders = _children(entries)
    if not _are_splits(folders, loose):
        _label(entries, wrapper, known=None)
        return
    splits = {name: split_named(name) for name in folders}
    if "train" not in splits.values() and _name_labels(loose):
        folders[""], splits[""] = loose, "train"
    else:
        _refuse(loose, "lies outside the split folders")
    known: set[str] = set()
    for name in sorted(folders, key=lambda name: splits[name] != "train"):
        if (split := splits[name]) is None:
            _refuse(folders[name], "lies outside the split folders")
            continue
        for example, _ in folders[name]:
            example.split = split
        _label(*_unwrap(folders[name], split), known=known if known and split != "train" else None)
        if split == "train":
            known |= {class_key(label) for each, _ in folders[name] for label in each.labels or ()}


def _children(entries: list[Entry]) -> tuple[list[Entry], dict[str, list[Entry]]]:
    loose, folders = [], defaultdict(list)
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
        if len(folders) != 1:
            return entries, wrapper
        [(name, inner)] = folders.items()
        if (split_named(name) and not inside) or len(loose) >= len(inner):
            return entries, wrapper
        _refuse(loose, "lies beside the folders, in no class")
        entries, wrapper = inner, None if split_named(name) else name


def _are_splits(folders: dict[str, list[Entry]], loose: list[Entry]) -> bool:
    """`train` beside `bus` and `car` is a class, unless it has classes of its own."""
    named = [name for name in folders if split_named(name)]
    if not named or len(named) == len(folders) or len(set(map(split_named, named))) > 1:
        return bool(named)
    files, classes = _children(_unwrap(folders[named[0]], "train")[0])
    others = sum(len(entries) for name, entries in folders.items() if name not in named)
    has_classes = len(classes) > 1 or len(set(_name_labels(files).values())) > 1
    return has_classes and (len(folders) == 2 or len(folders[named[0]]) > others + len(loose))


def _name_labels(entries: list[Entry]) -> dict[str, str]:
    """File name to label, if most names carry one and labels repeat, as random ids don't."""
    labels = {parts[-1]: label for _, parts in entries if (label := label_in_name(parts[-1]))}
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
            label = label_in_name(parts[-1])
        if label and (known is None or class_key(label) in known):
            example.labels = (label,)
