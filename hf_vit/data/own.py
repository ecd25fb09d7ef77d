"""How hf-vit knows its own output, which is never data."""

from collections.abc import Collection
from contextlib import suppress

from hf_vit.data.examples import Source

OWN_OUTPUT = "was written by hf-vit"
SOFTWARE = "hf-vit"  # stands in the PNGs that we draw
# Lies in each folder that we made to hold images: a run folder, or the copies of `--sort-into`.
MARKER = ".hf-vit"
RUN_SUFFIX = ".run"
# The header of `predict`'s table.
PREDICTION_COLUMNS = ("file", "label", "confidence")
# A column of the summary of slides, whose first ones may be empty.
SUMMARY_COLUMN = "tile_side"


def is_own_picture(source: Source) -> bool:
    with suppress(OSError, ValueError), source.stream() as stream:
        return f"tEXtSoftware\0{SOFTWARE}".encode() in stream.read(80)
    return False


def is_own_table(columns: Collection[str]) -> bool:
    return tuple(columns)[:3] == PREDICTION_COLUMNS or {"tiles", SUMMARY_COLUMN} <= {*columns}


def is_own_folder(name: str, contents: Collection[str]) -> bool:
    """Run folders of format version 1 have no marker."""
    return MARKER in contents or (
        name.endswith(RUN_SUFFIX)
        and any(each.startswith(("trained.json", "work-", "evaluation-")) for each in contents)
    )
