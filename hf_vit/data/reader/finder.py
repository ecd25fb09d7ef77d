"""From a cell of a table to the images that it names: a file, a folder, or a part of file names."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from urllib.parse import unquote, urlsplit

from hf_vit.data.images import EXTENSIONS
from hf_vit.data.names import GROUP_WORDS, fold, whole_number

# Labelling tools put a hash before an uploaded file's name, or after it.
_EXPORT_MARK = re.compile(r"^[\da-f]{8}(?:(?:-[\da-f]{4}){3}-[\da-f]{12})?[-_]|_[a-z]+\.rf\.\w+$")
_ABSOLUTE = re.compile(r"[/\\~]|\.\.[/\\]|[a-zA-Z]:|\w+://")
_TOKEN = re.compile(r"[^\W\d_]+|\d+")
_MOST_TOKENS = 8


def _parts(name: str) -> list[str]:
    """A path, less what a table may spell otherwise: case, extension and leading zeros."""
    stem, extension = posixpath.splitext(fold(name).replace("\\", "/"))
    *folders, last = (stem if extension in EXTENSIONS else stem + extension).split("/")
    number = whole_number(last)
    last = last if number is None else str(number)
    return [*(folder for folder in folders if folder.strip(".")), last or "/"]


def _path_in(cell: str) -> str:
    """The path in a link, or in a labelling tool's `/data/local-files/?d=cats/1.jpg`."""
    if "?d=" in cell:
        return "/" + unquote(cell.partition("?d=")[2])
    return unquote(urlsplit(cell).path) if re.match(r"\w+://[^\[\]]*$", cell) else cell


def _as_uploaded(stem: str) -> str:
    """An upload loses its spaces and brackets."""
    return re.sub(r"[\W_]+", "", stem)


def part_key(text: str) -> tuple[str, ...]:
    """The same for `Patient_07` and `patient 7`."""
    stem, extension = posixpath.splitext(fold(text))
    tokens = _TOKEN.findall(stem if extension in EXTENSIONS else stem + extension)
    return tuple(token.lstrip("0") if token.isdigit() else token for token in tokens)


class Finder:
    def __init__(self, paths: Sequence[str], splits: Mapping[int, str]) -> None:
        self.paths, self.splits = paths, splits
        # Every class folder may have its own 1.jpg, and a row for it.
        self._namesakes: dict[tuple[str, str, str], dict[str | None, list[int]]] = {}

    @cached_property
    def _index(self) -> tuple[dict[str, list[int]], dict[str, list[int]]]:
        """The images by their whole paths, and by each ending of those."""
        by_path, by_ending = defaultdict(list), defaultdict(list)
        for image, path in enumerate(self.paths):
            parts = _parts(path)
            by_path["/".join(parts)].append(image)
            for start in range(len(parts)):
                by_ending["/".join(parts[start:])].append(image)
        return by_path, by_ending

    @cached_property
    def _by_original_name(self) -> tuple[dict[str, list[int]], dict[str, list[int]]]:
        """The images with an export's mark in their names, and those with none."""
        marked: dict[str, list[int]] = defaultdict(list)
        plain: dict[str, list[int]] = defaultdict(list)
        for image, path in enumerate(self.paths):
            name, marks = _EXPORT_MARK.subn("", _parts(path)[-1])
            (marked if marks else plain)[_as_uploaded(name)].append(image)
        return marked, plain

    def _candidates(self, cell: str) -> list[int]:
        """The images whose paths share the longest ending with the cell."""
        by_path, by_ending = self._index
        parts, is_absolute = _parts(_path_in(cell)), _ABSOLUTE.match(cell)
        for start in range(len(parts)):
            # Only an absolute path, from another machine, may differ in its first folders.
            index = by_path if start and not is_absolute else by_ending
            if found := index.get("/".join(parts[start:])):
                return found
        name, marks = _EXPORT_MARK.subn("", parts[-1])
        marked, plain = self._by_original_name
        return (plain if marks else marked).get(_as_uploaded(name), [])

    def knows(self, cell: str) -> bool:
        return bool(cell and self._candidates(cell))

    def files(self, cell: str, folder: str, split: str, row: Iterator[str]) -> list[int]:
        """The images that fit best. Namesakes are told apart by the table's own `folder`, by the
        `split` that it lists, and by any cell of the `row` that names their folder.
        """
        found = self._candidates(posixpath.join(folder, cell)) if folder else []
        found = found or self._candidates(cell)
        if len(found) < 2:
            return found
        if (key := (folder, cell, split)) not in self._namesakes:
            self._namesakes[key] = self._by_folder(found, *key)
        by_folder = self._namesakes[key]
        narrowed = (by_folder.get(_parts(other)[-1]) for other in row if other)
        return min(filter(None, narrowed), key=len, default=by_folder[None])

    def _by_folder(
        self, found: list[int], folder: str, cell: str, split: str
    ) -> dict[str | None, list[int]]:
        cell, paths = cell.replace("\\", "/"), self.paths
        for prefers in (
            lambda n: paths[n] == posixpath.join(folder, cell),
            lambda n: paths[n].startswith(folder),
            lambda n: self.splits.get(n, "train") == split,
            lambda n: f"/{paths[n]}".endswith(f"/{cell}"),
            lambda n: posixpath.splitext(f"/{paths[n]}")[0].endswith(f"/{cell}"),
        ):
            found = list(filter(prefers, found)) or found
        by_folder: dict[str | None, list[int]] = {None: found}
        for image in found:
            for name in set(paths[image].split("/")[:-1]):
                by_folder.setdefault(_parts(name)[-1], []).append(image)
        return by_folder

    def sharing(
        self, keys: Collection[tuple[str, ...]], images: Sequence[int], bare_numbers: bool
    ) -> dict[int, tuple[str, ...]]:
        """For each image, the `part_key` of its folder, or of a part of its name, if in `keys`.

        With `bare_numbers`, 7 stands for `patient_07`.
        """
        by_folder: dict[str, tuple[str, ...] | None] = {}
        found = {}
        for image in images:
            folder, _, name = self.paths[image].rpartition("/")
            if folder not in by_folder:
                parts = _folder_parts(folder, bare_numbers)
                by_folder[folder] = next((part for part in parts if part in keys), None)
            parts = _name_parts(posixpath.splitext(name)[0], bare_numbers)
            if key := by_folder[folder] or next((part for part in parts if part in keys), None):
                found[image] = key
        return found


def _folder_parts(folder: str, bare_numbers: bool) -> Iterator[tuple[str, ...]]:
    """The longest first, so that `train/p1` is not taken for `p1`."""
    names = list(map(part_key, folder.split("/")))
    for length in range(len(names), 0, -1):
        for start in range(len(names) - length + 1):
            yield sum(names[start : start + length], ())
    if bare_numbers:
        yield from (name[1:] for name in names if len(name) == 2 and name[0].isalpha())


def _name_parts(stem: str, bare_numbers: bool) -> Iterator[tuple[str, ...]]:
    """A number in the middle of a name could count anything, unless a word says what."""
    tokens = part_key(stem)
    yield from (tokens[:length] for length in range(len(tokens), _MOST_TOKENS, -1))
    for length in range(min(len(tokens), _MOST_TOKENS), 0, -1):
        for start in range(len(tokens) - length + 1):
            part = tokens[start : start + length]
            is_told = bare_numbers and start > 0 and tokens[start - 1] in GROUP_WORDS
            if start == 0 or is_told or any(token.isalpha() for token in part):
                yield part
