"""An image with its labels, and the options for finding them."""

from dataclasses import dataclass, field
from typing import IO, Any, Protocol, runtime_checkable

VALIDATION_SHARE = 0.15


@runtime_checkable
class Source(Protocol):
    """An encoded image, wherever it is kept."""

    @property
    def name(self) -> str: ...

    def stream(self) -> IO[bytes]: ...


@dataclass(slots=True)
class Example:
    source: Source
    labels: tuple[str, ...] | None = (
        None  # None when unlabelled; may be empty in a multi-label task
    )
    split: str = "train"
    group: str | None = None
    digest: bytes = b""  # of the file's bytes, once it has been checked
    problem: str | None = None  # why it cannot be used


def option(default: Any, help: str, **limits: float) -> Any:
    """A field that is also a flag. `limits` are pydantic's: ge, gt, le and lt."""
    return field(default=default, metadata={"help": help, "limits": limits})


@dataclass(frozen=True)
class DataOptions:
    labels: str | None = option(None, "a label table that lies outside DATA")
    image_column: str | None = option(None, "for a table or data set where it is not obvious")
    label_column: str | None = option(None, "likewise")
    group: str | None = option(
        None, "a column, or a pattern in file paths, whose images stay on one side of every split"
    )
    stream: int | None = option(None, "stream just this many images a split from the Hub", ge=1)
