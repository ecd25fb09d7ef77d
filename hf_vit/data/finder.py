"""From a cell of a label table to the image that it names."""

import posixpath
import re
from collections import defaultdict

from hf_vit.data.examples import Example
from hf_vit.data.files import File
from hf_vit.data.images import EXTENSIONS
from hf_vit.data.names import fold, split_mentioned
from hf_vit.data.tables import Row
from hf_vit.errors import HfVitError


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

    def _candidates(self, cell: str) -> list[Example]:
        """The images whose paths share the longest ending with the cell."""
        if not self._by_ending:
            for example in self.examples:
                parts = _parts(example.source.name)
                for start in range(len(parts)):
                    self._by_ending["/".join(parts[start:])].append(example)
        parts = _parts(cell)
        for start in range(len(parts)):
            found = self._by_ending.get("/".join(parts[start:]), [])
            # Only an absolute path, from another machine, may differ in its first folders.
            if start and not re.match(r"[/\\~]|[a-zA-Z]:", cell):
                found = [e for e in found if len(_parts(e.source.name)) == len(parts) - start]
            if found:
                return found
        return []

    def knows(self, cell: str) -> bool:
        return bool(cell and self._candidates(cell))

    def find(self, row: Row, table: File) -> Example | None:
        folder = posixpath.dirname(table.name)
        split = row.split or split_mentioned(posixpath.basename(table.name))
        found = self._candidates(posixpath.join(folder, row.file)) if folder else []
        found = found or self._candidates(row.file)
        cell = row.file.replace("\\", "/")
        for prefers in (
            lambda e: e.source.name == posixpath.join(folder, cell),
            lambda e: e.source.name.startswith(folder),
            lambda e: e.split == (split or "train"),
            lambda e: f"/{e.source.name}".endswith(f"/{cell}"),
            lambda e: posixpath.splitext(f"/{e.source.name}")[0].endswith(f"/{cell}"),
            lambda e: e.labels == row.labels,
        ):
            if len(found) > 1:
                found = list(filter(prefers, found)) or found
        if len(found) > 1:
            raise HfVitError(
                f"{table.name}: {row.file!r} could be {found[0].source.name} or "
                f"{found[1].source.name}. Give the paths in the table."
            )
        return found[0] if found else None
