"""From a cell of a label table to the image that it names."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Hashable

from hf_vit.data.examples import Example
from hf_vit.data.files import File
from hf_vit.data.images import EXTENSIONS
from hf_vit.data.names import fold, split_mentioned
from hf_vit.data.tables import Row
from hf_vit.errors import HfVitError

ANY_LABELS = object()


def _parts(name: str) -> list[str]:
    """A path, less what a table may spell otherwise: case, extension and leading zeros."""
    stem, extension = posixpath.splitext(fold(name).replace("\\", "/"))
    *folders, last = (stem if extension in EXTENSIONS else stem + extension).split("/")
    last = last.lstrip("0") if last.isdigit() and last.strip("0") else last
    return [*(folder for folder in folders if folder.strip(".")), last or "/"]


class Finder:
    def __init__(self, examples: list[Example]) -> None:
        self.examples = examples
        self.used: set[int] = set()
        self._by_ending: dict[str, list[Example]] = defaultdict(list)
        self._by_path: dict[str, list[Example]] = defaultdict(list)
        # Every class folder may have its own 1.jpg, and a row for it.
        self._namesakes: dict[Hashable, dict[Hashable, list[Example]]] = {}

    def _candidates(self, cell: str) -> list[Example]:
        """The images whose paths share the longest ending with the cell."""
        if not self._by_ending:
            for example in self.examples:
                parts = _parts(example.source.name)
                self._by_path["/".join(parts)].append(example)
                for start in range(len(parts)):
                    self._by_ending["/".join(parts[start:])].append(example)
        parts = _parts(cell)
        for start in range(len(parts)):
            # Only an absolute path, from another machine, may differ in its first folders.
            whole = start and not re.match(r"[/\\~]|[a-zA-Z]:", cell)
            if found := (self._by_path if whole else self._by_ending).get("/".join(parts[start:])):
                return found
        return []

    def knows(self, cell: str) -> bool:
        return bool(cell and self._candidates(cell))

    def find(self, row: Row, table: File) -> Example | None:
        folder = posixpath.dirname(table.name)
        found = self._candidates(posixpath.join(folder, row.file)) if folder else []
        found = found or self._candidates(row.file)
        if len(found) > 1:
            split = row.split or split_mentioned(posixpath.basename(table.name)) or "train"
            if (key := (folder, row.file, split)) not in self._namesakes:
                self._namesakes[key] = _likeliest(found, *key)
            found = self._namesakes[key].get(row.labels) or self._namesakes[key][ANY_LABELS]
        if len(found) > 1:
            raise HfVitError(
                f"{table.name}: {row.file!r} could be {found[0].source.name} or "
                f"{found[1].source.name}. Give the paths in the table."
            )
        return found[0] if found else None


def _likeliest(
    found: list[Example], folder: str, cell: str, split: str
) -> dict[Hashable, list[Example]]:
    """The images that fit a cell of a table in `folder` best, by their labels."""
    cell = cell.replace("\\", "/")
    for prefers in (
        lambda e: e.source.name == posixpath.join(folder, cell),
        lambda e: e.source.name.startswith(folder),
        lambda e: e.split == split,
        lambda e: f"/{e.source.name}".endswith(f"/{cell}"),
        lambda e: posixpath.splitext(f"/{e.source.name}")[0].endswith(f"/{cell}"),
    ):
        found = list(filter(prefers, found)) or found
    by_labels: dict[Hashable, list[Example]] = {ANY_LABELS: found}
    for example in found:
        by_labels.setdefault(example.labels, []).append(example)
    return by_labels
