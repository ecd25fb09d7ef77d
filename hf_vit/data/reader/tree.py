"""The images' folders as a tree, and which of them are splits."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple

from hf_vit.data.names import class_key, split_mentioned, split_named, without_split
from hf_vit.data.reader.file_names import repeated_labels


@dataclass(eq=False)
class Folder:
    children: dict[str, "Folder"] = field(default_factory=dict)
    files: dict[int, str] = field(default_factory=dict)  # names, by the image's number

    @cached_property
    def size(self) -> int:
        return len(self.files) + sum(child.size for child in self.children.values())

    def walk(self, prefix: str = "") -> Iterator[tuple[int, str]]:
        """Each image at any depth, with its path from here."""
        for image, name in self.files.items():
            yield image, prefix + name
        for name, child in self.children.items():
            yield from child.walk(f"{prefix}{name}/")


def build_tree(paths: Sequence[str]) -> Folder:
    """Absolute paths start at the last folder that they share. Those above it tell nothing."""
    by_folder: dict[str, dict[int, str]] = {}
    for image, path in enumerate(paths):
        cut = path.rfind("/") + 1
        by_folder.setdefault(path[:cut], {})[image] = path[cut:]
    absolute = [path.split("/")[:-1] for path in by_folder if _is_absolute(path)]
    shared = takewhile(lambda names: len(set(names)) == 1, zip(*absolute, strict=False))
    above = max(0, len(list(shared)) - 1)
    root = Folder()
    for path, files in by_folder.items():
        folder = root
        for name in path.split("/")[above if _is_absolute(path) else 0 : -1]:
            folder = folder.children.setdefault(name, Folder())
        folder.files.update(files)
    return root


def _is_absolute(path: str) -> bool:
    return path.startswith("/") or path[1:3] == ":/"


class Place(NamedTuple):
    """One folder of images."""

    files: dict[int, str]
    parts: tuple[str, ...]  # its path, without the split folders
    split: str | None = None
    split_folder: str | None = None
    is_outside: bool = False  # It lies beside a training folder, and in no split.


def places(folder: Folder, here: Place, has_siblings: bool = False) -> Iterator[Place]:
    """Every folder that holds images. `has_siblings` says that one above may be a class."""
    splits = _split_folders(folder, has_siblings)
    others = here
    if here.split and len(set(splits.values())) < 2:  # training_set/training_set
        splits = {
            name: here.split if "train" in (split, here.split) else split
            for name, split in splits.items()
            if len(folder.children) == 1
        }
    elif "train" in splits.values():
        others = here._replace(is_outside=True)
    if folder.files:
        yield others._replace(files=folder.files)
    has_siblings = has_siblings or len(folder.children) - len(splits) > 1
    for name, child in folder.children.items():
        if name in splits:
            rest = () if split_named(name) else (without_split(name),)
            inside = Place({}, here.parts + rest, splits[name], name, here.is_outside)
        else:
            inside = others._replace(parts=(*here.parts, name))
        yield from places(child, inside, has_siblings)


def _split_folders(folder: Folder, may_be_a_class: bool) -> dict[str, str]:
    """The split that each child is. Those that are classes are left out."""
    children = folder.children
    named = {name: split for name in children if (split := split_named(name))}
    mentioned = {name: split for name in children if (split := split_mentioned(name))}
    if len(set(mentioned.values())) > 1:
        # pets_train and pets_test, but not `bullet train` and `test_tube`.
        differ_in_split_only = len(set(map(without_split, mentioned))) < len(mentioned)
        shared_classes = set.intersection(*(_classes_in(children[name]) for name in mentioned))
        if differ_in_split_only or shared_classes:
            return mentioned | named
    if len(named) == len(children) or len(set(named.values())) != 1:
        return named
    # cat/val beside cat/2020, or test_images beside cat and dog
    is_also_a_word = any(name.lower() in ("train", "test", "valid", "dev") for name in named)
    if "train" not in named.values() and (may_be_a_class or not is_also_a_word):
        return named
    # `train` beside `bus` and `car` is a class, unless its own classes tell otherwise.
    name, others = next(iter(named)), children.keys() - named.keys()
    inner = _classes_in(children[name])
    repeats_them = inner and inner <= set(map(class_key, others))
    others_have_none = all(len(_classes_in(children[other])) < 2 for other in others)
    is_most = 2 * children[name].size > folder.size
    is_parent = len(inner) > 1 and (len(others) == 1 or others_have_none or is_most)
    return named if repeats_them or is_parent else {}


def _classes_in(folder: Folder) -> set[str]:
    while len(folder.children) == 1 and split_named(next(iter(folder.children))):
        [folder] = folder.children.values()
    return set(map(class_key, folder.children or set(repeated_labels(folder.files).values())))
