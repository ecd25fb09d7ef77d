"""Cutting a large picture into tiles at a model's scale."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from hf_vit.data.images import UnreadableImage
from hf_vit.data.slides.reading import LargePicture, Tile
from hf_vit.errors import HfVitError

MAX_TILES, MAX_GRID = 1_000_000, 20_000_000  # with tissue, and in all
SMALLEST_TILE, LARGEST_TILE = 8, 12_000
# Scanners' "20×" runs from 0.46 to 0.5 microns. Within this share, pixels are taken as they are.
SAME_SCALE = 0.03
OVERVIEW_PIXELS_A_TILE, MAX_OVERVIEW_PIXELS = 16, 20_000_000
# Of a tile. The second keeps out specks of dust, with the gaps between them.
LEAST_TISSUE, LEAST_STAINED, RIM = 0.25, 0.1, 1 / 8


class Scale(NamedTuple):
    """Of a model's training images. Either may be unknown."""

    tile_size: int | None = None
    mpp: float | None = None  # microns per pixel

    @classmethod
    def from_saved(cls, saved: dict[str, Any]) -> "Scale":
        return cls(saved.get("tile_size"), saved.get("mpp"))

    def to_saved(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value}


class Side(NamedTuple):
    pixels: int  # at level 0
    mpp: float | None  # the picture's own, where it is known
    reason: str


def tile_side(
    size: int, training_mpp: float | None, own: float | None, given: float | None
) -> Side:
    """For tiles that were `size` pixels in training. `given` stands in for an unknown scale."""
    if given is not None and not 0 < given < math.inf:
        raise HfVitError("--mpp must be above 0.")
    if own is None:
        own = given
    elif training_mpp is None:
        training_mpp = given
    if training_mpp is None or own is None:
        if training_mpp:
            unknown = f"it states no scale, so the model's {training_mpp:g} microns per pixel are"
        elif own:
            unknown = f"the model states no scale, so the picture's {own:g} microns per pixel are"
        else:
            unknown = "no scale is known, so that of the training images is"
        return Side(size, own, f"{unknown} assumed. --mpp sets the missing scale")
    ratio = training_mpp / own
    pixels = size if abs(ratio - 1) < SAME_SCALE else round(size * ratio)
    reason = f"at its {own:g} microns per pixel, they match {size} px at {training_mpp:g}"
    return Side(pixels, own, reason)


@dataclass
class Tiling:
    overview: Image.Image
    tissue: np.ndarray  # booleans over the overview
    downsample: int  # of the overview
    boxes: np.ndarray  # [tiles, 4]: left, top, right and bottom, in level-0 pixels, row by row
    areas: np.ndarray  # each tile's pixels of tissue that no earlier tile has
    tile_downsample: float

    def tile(self, picture: LargePicture, row: int) -> Tile:
        left, top, right, bottom = self.boxes[row].tolist()
        return Tile(picture, (left, top, right, bottom), self.tile_downsample)

    def tiles(self, picture: LargePicture) -> Iterator[Tile]:
        return (self.tile(picture, row) for row in range(len(self.boxes)))

    def shares_of(self, mask: np.ndarray) -> np.ndarray:
        """Of each tile, the share that a mask over the overview covers."""
        return _shares(_summed(mask), self.boxes, self.downsample)


def _summed(mask: np.ndarray) -> np.ndarray:
    """A summed-area table."""
    return np.pad(mask, ((1, 0), (1, 0))).cumsum(0, dtype=np.int32).cumsum(1, dtype=np.int32)


def _shares(summed: np.ndarray, boxes: np.ndarray, downsample: int) -> np.ndarray:
    height, width = (side - 1 for side in summed.shape)
    left, top, right, bottom = np.rint(boxes / downsample).astype(np.int32).T
    left, top = left.clip(max=width - 1), top.clip(max=height - 1)
    right, bottom = right.clip(left + 1, width), bottom.clip(top + 1, height)
    covered = summed[bottom, right] - summed[top, right] - summed[bottom, left] + summed[top, left]
    return covered / ((right - left) * (bottom - top))


def _grid(size: tuple[int, int], side: int) -> tuple[np.ndarray, np.ndarray]:
    """Every tile, and the part of each that is its own. Those at the far edges overlap."""
    tops, lefts = (each.ravel() for each in np.mgrid[: size[1] : side, : size[0] : side])
    own = np.stack([lefts, tops, lefts + side, tops + side], 1).clip(max=size * 2).astype(np.int32)
    return np.hstack([(own[:, 2:] - side).clip(0), own[:, 2:]]), own


def cut(
    picture: LargePicture, side: int, size: int, keep_blank: bool = False, limit: int = MAX_TILES
) -> Tiling:
    """Tiles of `side` pixels, which are to be seen at `size`."""
    from hf_vit.data.slides.tissue import find_tissue  # SciPy is slow to import

    def refuse_above(most: int, tiles: int) -> None:
        if tiles > most:
            why = f"makes {tiles:,} tiles, and the limit is {most:,}. Choose larger tiles"
            raise UnreadableImage(picture.name, why)

    if not SMALLEST_TILE <= side <= LARGEST_TILE:
        raise HfVitError(f"A tile must be from {SMALLEST_TILE} to {LARGEST_TILE:,} pixels wide.")
    refuse_above(MAX_GRID, math.prod(math.ceil(length / side) for length in picture.size))
    # A power of two, as a pyramid's levels are.
    to_fit = math.log2(math.prod(picture.size) / MAX_OVERVIEW_PIXELS) / 2
    downsample = 2 ** max(0, round(math.log2(side / OVERVIEW_PIXELS_A_TILE)), math.ceil(to_fit))
    overview, tile_downsample = picture.overview(downsample), max(1, side / size)
    if keep_blank:
        stained = tissue = np.ones(overview.size[::-1], bool)
    else:
        stained, tissue = find_tissue(picture, overview, downsample, side, tile_downsample)
    (boxes, own), summed = _grid(picture.size, side), _summed(tissue)
    areas = _shares(summed, own, downsample) * (own[:, 2:] - own[:, :2]).prod(1)
    kept = (_shares(summed, boxes, downsample) >= LEAST_TISSUE) & (areas > 0)
    # In an overview, stain bleeds into the rim of a blank neighbour.
    inner = boxes + np.array([1, 1, -1, -1]) * min(side, *picture.size) * RIM
    kept &= _shares(_summed(stained), inner, downsample) >= LEAST_STAINED
    if not kept.any():
        raise UnreadableImage(picture.name, "has no tissue: every tile is blank")
    refuse_above(limit, int(kept.sum()))
    return Tiling(overview, tissue, downsample, boxes[kept], areas[kept], tile_downsample)
