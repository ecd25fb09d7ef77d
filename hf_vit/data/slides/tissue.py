"""Where a slide has tissue, and where any other large picture is not blank.

Nothing here rests on a threshold between the picture's own two halves, as Otsu's method does. That
fails when stain is pale beside a pen mark, or when the picture is all tissue or all glass.
"""

from functools import reduce
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import ndimage

from hf_vit.data.slides.reading import LargePicture, Slide

# In levels of 255. Glass is at least this bright, this near to grey, and this even within a cell.
DIMMEST_GLASS, GLASS_TINT, GLASS_UNEVENNESS, CELL = 170, 25, 6, 8
LEAST_SHARE_OF_GLASS = 0.01
# Uneven light takes up to this much from glass. Near an edge, JPEG's ringing takes a share of it.
LEAST_STAIN, RINGING_REACH, RINGING_DIVISOR = 7, 9, 12
# A paler mark within tissue is only a tinted gap.
PALEST_INK = 80
# Scanners fill what they did not scan with black, or with pure white.
BRIGHTEST_BLACK, PURE_WHITE = 12, 253
# How much neighbouring pixels differ, as a share of the light absorbed. Tiles of lung, lymph node
# and colon have from 0.04 to 0.4, however pale. Ink and shadows have next to none.
LEAST_DETAIL = 0.03
SPOTS, SPOT_SIDE, CLEAR_OF_THE_RIM = 7, 32, 3
# As shares of a tile's side: the gaps that count as tissue, such as glands and air spaces, and the
# side of the smallest patch that matters.
WIDEST_GAP, SMALLEST_PATCH = 0.6, 0.4


class Tissue(NamedTuple):
    """Booleans over an overview."""

    stained: np.ndarray
    area: np.ndarray  # with the small gaps in that


def glass_colour(pixels: np.ndarray) -> np.ndarray | None:
    """None for a picture with no even, bright ground."""
    rows, columns = (side // CELL for side in pixels.shape[:2])
    cells = pixels[: rows * CELL, : columns * CELL].reshape(rows, CELL, columns, CELL, 3)
    lows, highs = cells.min(1).min(2), cells.max(1).max(2)
    is_glass = (lows.min(2) >= DIMMEST_GLASS) & (np.ptp(lows, axis=2) <= GLASS_TINT)
    is_glass &= (highs - lows).max(2) <= GLASS_UNEVENNESS
    # Beside pure white, a dimmer ground is the glass itself only if it is nearly grey.
    is_dimmer = (highs.min(2) < PURE_WHITE) & (np.ptp(lows, axis=2) <= GLASS_TINT / 2)
    for chosen in (is_glass & is_dimmer, is_glass):
        if chosen.sum() > LEAST_SHARE_OF_GLASS * rows * columns:
            return np.median(highs[chosen] / 2 + lows[chosen] / 2, axis=0).astype(np.int16)
    return None


def find_tissue(
    picture: LargePicture, overview: Image.Image, downsample: int, side: int, tile_downsample: float
) -> Tissue:
    """For tiles of `side` that are read at `tile_downsample`."""
    pixels = np.asarray(overview)
    glass = glass_colour(pixels)
    colours = [pixels[..., channel] for channel in range(3)]
    is_there = reduce(np.maximum, colours) > BRIGHTEST_BLACK
    is_mark, is_ink = np.zeros_like(is_there), np.zeros_like(is_there)
    if glass is not None:
        red, green, blue = absorbed = [g - own for g, own in zip(glass, colours, strict=True)]
        most, least = reduce(np.maximum, absorbed), reduce(np.minimum, absorbed)
        darkness = (red + 2 * green + blue) // 4  # JPEG keeps this far better than it keeps colour.
        ringing = ndimage.maximum_filter(darkness, RINGING_REACH) // RINGING_DIVISOR
        is_there &= darkness > np.maximum(LEAST_STAIN, ringing)
        is_pink_or_purple = is_there & (green == most) & (most - least > most // 8)
        if isinstance(picture, Slide) or 2 * is_pink_or_purple.sum() > is_there.sum():
            # Colour only parts a mark from the tissue that it touches. Detail tells which is which.
            is_grey = most - least <= most // 8
            is_blue_or_green = red > green
            is_red = (blue > green - green // 8) & (red < green // 2)
            marks = _Marks(picture, glass, downsample, side, tile_downsample)
            for suspect in (is_grey, is_blue_or_green, is_red, is_there):
                is_mark |= marks.among(is_there & suspect & ~is_mark)
            is_ink = is_mark & (darkness > PALEST_INK)
    stained = is_there & ~is_mark
    return Tissue(stained, _closed(stained, round(WIDEST_GAP * side / downsample)) & ~is_ink)


def _closed(mask: np.ndarray, gap: int) -> np.ndarray:
    size = gap // 2 * 2 + 1
    grown = ndimage.maximum_filter(np.pad(mask, size), size)
    return ndimage.minimum_filter(grown, size)[size:-size, size:-size]


class _Marks:
    """Pen marks, shadows and borders, which are smooth where tissue has cells."""

    def __init__(
        self, picture: LargePicture, glass: np.ndarray, downsample: int, side: int, finest: float
    ) -> None:
        self.picture, self.glass, self.downsample, self.finest = picture, glass, downsample, finest
        self.fewest_pixels = (SMALLEST_PATCH * side / downsample) ** 2

    def among(self, mask: np.ndarray) -> np.ndarray:
        """The connected patches of `mask` that are marks, with their blurred rims."""
        patches, _ = ndimage.label(mask)
        sizes, boxes = np.bincount(patches[mask]), ndimage.find_objects(patches)
        marks = np.zeros_like(mask)
        for number in np.flatnonzero(sizes >= self.fewest_pixels):
            box = boxes[number - 1]
            patch = patches[box] == number
            if self._detail(patch, box[0].start, box[1].start) < LEAST_DETAIL:
                marks[box] |= patch
        return ndimage.maximum_filter(marks, 3) if marks.any() else marks

    def _detail(self, patch: np.ndarray, top: int, left: int) -> float:
        depth = ndimage.distance_transform_cdt(np.pad(patch, 1))[1:-1, 1:-1]
        places = np.flatnonzero(depth >= min(depth.max(), CLEAR_OF_THE_RIM))
        spots = places[np.linspace(0, len(places) - 1, SPOTS + 2)[1:-1].astype(int)]
        details, reach = [], round(SPOT_SIDE * self.finest / 2)
        for row, column in zip(*np.unravel_index(spots, patch.shape), strict=True):
            x, y = (int((at + 0.5) * self.downsample) for at in (left + column, top + row))
            box = (max(0, x - reach), max(0, y - reach), x + reach, y + reach)
            spot = self.picture.region(box, self.finest).resize(
                (SPOT_SIDE // 2, SPOT_SIDE // 2), Image.Resampling.BOX
            )
            absorbed = (self.glass - np.asarray(spot)).clip(0).mean(2)
            # The smoother direction, and a quantile, so that the edge of a stroke does not count.
            steps = (np.quantile(np.abs(np.diff(absorbed, axis=axis)), 0.7) for axis in (0, 1))
            details.append(min(steps) / max(absorbed.mean(), 1))
        return float(np.quantile(details, 0.75))
