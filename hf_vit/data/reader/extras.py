"""Images that come with a data set but are not its examples: masks, and a second copy of it all."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice

from hf_vit.data.checking import digest_of
from hf_vit.data.examples import Source
from hf_vit.data.images import UnreadableImage, load_image
from hf_vit.data.names import split_mentioned, words
from hf_vit.data.reader.class_names import PHOTO_WORDS
from hf_vit.data.reader.file_names import stem
from hf_vit.data.reader.tree import Folder, build_tree

MASK = "is a mask or annotation, beside the images"
COPY = "is in a second copy of the data set"
_MASK_WORDS = "mask|seg|segmentation|gt|ground.?truth|trimap|annotation|anno|label"
_MASK_FOLDER = re.compile(rf"(?<![a-z])(?:{_MASK_WORDS})s?(?![a-z])|^segmentation", re.I)
_MASK_FILE = re.compile(rf"(.+?)[ ._-]+(?:{_MASK_WORDS})s?(?:[ _-]?\d+)?|mask[ _-](.+)", re.I)
FILES_COMPARED = 5
# A mask has a few flat colours, even after JPEG's rounding.
MASK_COLOURS, MASK_FLATNESS = 16, 0.9


def find_extras(sources: Sequence[Source]) -> dict[int, str]:
    """The reason for each image that is left out."""
    root = build_tree([source.name for source in sources])
    copies = dict.fromkeys(_second_copy(root, sources), COPY)
    masks = dict.fromkeys(_masks(root, sources), MASK)
    # With nothing else there, the masks are what is to be classified.
    return copies | masks if len(masks) < len(sources) else copies


def _masks(folder: Folder, sources: Sequence[Source]) -> Iterator[int]:
    """The name is never enough: `mask` and `no_mask` are common classes."""
    stems = {stem(name).lower() for name in folder.files.values()}
    named = {
        n: match for n, name in folder.files.items() if (match := _MASK_FILE.fullmatch(stem(name)))
    }
    paired = [image for image, match in named.items() if (match[1] or match[2]).lower() in stems]
    yield from named if named and not paired and _look_drawn(list(named), sources) else paired
    has_photo_folder = any(_is_only(name, PHOTO_WORDS) for name in folder.children)
    for name, child in folder.children.items():
        if _MASK_FOLDER.search(name):
            inside = [image for image, _ in child.walk()]
            is_plain = _MASK_FOLDER.fullmatch(name) is not None
            namesakes = sum(_photo_stem(each) in stems for each in child.files.values())
            is_paired = is_plain and (has_photo_folder or 2 * namesakes > len(inside))
            if is_paired or _look_drawn(inside, sources):
                yield from inside
                continue
        yield from _masks(child, sources)


def _is_only(name: str, vocabulary: frozenset[str]) -> bool:
    return bool(words(name)) and set(words(name)) <= vocabulary


def _photo_stem(mask_name: str) -> str:
    match = _MASK_FILE.fullmatch(stem(mask_name))
    return ((match[1] or match[2]) if match else stem(mask_name)).lower()


def _spread(items: Sequence[int]) -> Sequence[int]:
    return items[:: max(1, len(items) // FILES_COMPARED)][:FILES_COMPARED]


def _look_drawn(images: Sequence[int], sources: Sequence[Source]) -> bool:
    """Whether these are flat like masks, in a data set whose other images are not."""
    chosen = set(images)
    others = list(islice((n for n in range(len(sources)) if n not in chosen), 1000))
    return all(_is_flat(sources[n]) for n in _spread(images)) and not all(
        _is_flat(sources[n]) for n in _spread(others)
    )


def _is_flat(source: Source) -> bool:
    try:
        image = load_image(source)
    except UnreadableImage:
        return False
    image = image.resize((min(128, image.width), min(128, image.height)), 0)
    counts = sorted(count for count, _ in image.getcolors(128 * 128) or ())
    return sum(counts[-MASK_COLOURS:]) >= MASK_FLATNESS * sum(counts)


def _second_copy(folder: Folder, sources: Sequence[Source]) -> list[int]:
    """A folder with the same files as all that lies beside it, as many downloads have."""
    while len(folder.children) == 1 and not folder.files:
        [folder] = folder.children.values()
    for name, child in reversed(folder.children.items()):
        if 2 * child.size != folder.size or split_mentioned(name):
            continue
        rest = Folder({n: c for n, c in folder.children.items() if c is not child}, folder.files)
        inner, outer = _listing(child), _listing(rest)
        is_nested = bool(folder.files) or any("/" in path for path in inner)
        if is_nested and inner.keys() == outer.keys():
            twins = {inner[path]: outer[path] for path in inner}
            compared = _spread(list(twins))
            if all(digest_of(sources[n]) == digest_of(sources[twins[n]]) for n in compared):
                return list(twins)
    return []


def _listing(folder: Folder) -> dict[str, int]:
    while len(folder.children) == 1 and not folder.files:
        [folder] = folder.children.values()
    return {path: image for image, path in folder.walk()}
