"""An image with its labels, and the options for finding them."""

from dataclasses import dataclass

from hf_vit.data.images import Source


@dataclass(slots=True)
class Example:
    source: Source
    labels: tuple[str, ...] | None = None  # None when unlabelled; may be empty in a multi-label task
    split: str = "train"
    group: str | None = None
    digest: bytes = b""  # of the file's bytes, once it has been checked
    problem: str | None = None  # why it cannot be used


@dataclass(frozen=True)
class DataOptions:
    """
    Args:
        labels: A label table that lies outside the data.
        image_column, label_column: For a table or data set where they are not obvious.
        group: A column, or a pattern in the files' paths, whose images stay on one side of a split.
        stream: Stream this many images of each split from a Hub data set, and leave the rest there.
    """

    labels: str | None = None
    image_column: str | None = None
    label_column: str | None = None
    group: str | None = None
    stream: int | None = None
