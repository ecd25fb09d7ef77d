"""Where a model's data lies and how it was read, so that `hf-vit teach` can open it again."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from hf_vit.data.examples import DataOptions
from hf_vit.train.options import Options
from hf_vit.weights.folder import SOURCE_FILE, run_folder
from hf_vit.weights.load import read_json

# The data of a model that has only what was added in `hf-vit teach`.
NO_DATA = ""
# Besides those that read the data, these shape a head and its figures.
_CARRIED = ("seed", "folds", "specificity", "balance_classes")


def _absolute(name: str | os.PathLike) -> str:
    """A Hub id stays as it is."""
    path = Path(name).expanduser()
    return os.path.abspath(path) if name != NO_DATA and path.exists() else os.fspath(name)


class DataSource(NamedTuple):
    data: str
    settings: dict[str, Any]
    corrections: str = ""  # the fingerprint of those that were made to it

    @classmethod
    def of(cls, data: Any, options: Options) -> "DataSource | None":
        """None for data that exists only in a program's memory."""
        is_named = isinstance(data, str | os.PathLike)
        if not is_named or not isinstance(options.labels, str | os.PathLike | None):
            return None
        names = [*(field.name for field in dataclasses.fields(DataOptions)), *_CARRIED]
        settings = {name: value for name in names if (value := getattr(options, name)) is not None}
        return cls(data, settings).located()

    def located(self) -> "DataSource":
        """So that it holds from any working folder."""
        table = {"labels": _absolute(self.settings["labels"])} if "labels" in self.settings else {}
        return self._replace(data=_absolute(self.data), settings=self.settings | table)

    @classmethod
    def beside(cls, model: Path) -> "DataSource | None":
        file = run_folder(model) / SOURCE_FILE
        saved = read_json(file) if file.exists() else {}
        return cls(**saved) if saved.keys() == set(cls._fields) else None

    def write(self, folder: Path) -> None:
        (folder / SOURCE_FILE).write_text(json.dumps(self._asdict(), indent=2) + "\n")
