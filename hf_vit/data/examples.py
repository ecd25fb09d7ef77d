"""An image with its labels, and the options for finding them."""

import io
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple, Protocol

VALIDATION_SHARE = 0.15

Labels = tuple[str, ...]  # one image's; in a multi-label task it may have none


class Source(Protocol):
    """An encoded image, wherever it is kept."""

    @property
    def name(self) -> str: ...

    def stream(self) -> IO[bytes]: ...


class InMemory(NamedTuple):
    name: str
    data: bytes

    def stream(self) -> IO[bytes]:
        return io.BytesIO(self.data)


@dataclass(slots=True)
class Example:
    source: Source
    labels: Labels | None = None  # None when unlabelled
    split: str = "train"
    group: str | None = None
    look_alike_set: int | None = None  # numbers its set of near-copies, from 1
    digest: bytes = b""  # of the file's bytes, once it has been checked
    origin: bytes = b""  # a tile's slide's digest
    problem: str | None = None  # why it cannot be used


def option(default: Any, help: str, **limits: float) -> Any:
    """A field that is also a flag. `limits` are pydantic's: ge, gt, le and lt."""
    return field(default=default, metadata={"help": help, "limits": limits})


@dataclass(frozen=True)
class DataOptions:
    labels: Any = option(None, "the table that has the labels, in DATA or outside it")  # noqa: RUF009
    image_column: str | None = option(None, "the column that names or holds the images")
    label_column: str | None = option(None, "the column of labels, or several as A,B,C")
    label_level: str | None = option(
        None,
        "the folder level of the classes: 1, 2, … or -1 for the innermost; `name` for file names",
    )
    group: str | None = option(
        None,
        "columns, or a pattern in paths, whose images stay on one side of every split; or none",
    )
    split: str | None = option(None, "the column, or the lists, that give the splits; or none")
    split_values: str | None = option(None, "what a split column's cells mean, as 1=train,0=test")
    channels: str | None = option(None, "up to three of a multi-channel image, from 1, as 4,3,2")
    stream: int | None = option(None, "stream just this many images a split from the Hub", ge=1)
    bags: bool = option(False, "each patient's folder or group of tiles has one label, as a whole")
    tile: int | None = option(None, "the side of the tiles that slides are cut into", ge=8, le=4096)
    mpp: float | None = option(None, "the tiles' microns per pixel; for slides 0.5", gt=0, le=1000)
