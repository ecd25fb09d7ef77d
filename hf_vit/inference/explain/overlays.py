"""Colours and lines on pictures."""

import base64
import io

import numpy as np
from PIL import Image, ImageColor

from hf_vit.errors import HfVitError

OPACITY = 0.6
# Below 1, so that one strong patch does not leave the rest of the map black.
GAMMA = 0.7
# Stops along inferno (Smith and van der Walt, CC0). Lightness rises all the way, so the order
# survives every kind of colour blindness, and printing in grey.
HEAT_STOPS = ("#000004", "#420a68", "#932667", "#dd513a", "#fca50a", "#fcffa4")
# Okabe and Ito's palette for colour-blind readers.
CLASS_COLOURS = ("#e69f00", "#56b4e9", "#009e73", "#f0e442", "#0072b2", "#d55e00", "#cc79a7")
GOLDEN_ANGLE = 137.5  # degrees, which keeps each new hue far from those before it


def class_colour(place: int) -> str:
    if place < len(CLASS_COLOURS):
        return CLASS_COLOURS[place]
    hue, lightness = place * GOLDEN_ANGLE % 360, (40, 60, 80)[place % 3]
    return "#" + bytes(ImageColor.getrgb(f"hsl({hue:.0f}, 85%, {lightness}%)")).hex()


def rgb(colour: str) -> tuple[int, ...]:
    return tuple(bytes.fromhex(colour[1:]))


_HEAT_PALETTE = np.stack(
    [
        np.interp(np.linspace(0, 1, 256) ** GAMMA, np.linspace(0, 1, len(HEAT_STOPS)), channel)
        for channel in zip(*map(rgb, HEAT_STOPS), strict=True)
    ],
    axis=1,
).astype(np.uint8)


def heat_colours(levels: np.ndarray) -> list[str]:
    """For levels from 0 to 1."""
    return ["#" + bytes(each).hex() for each in _HEAT_PALETTE[(levels * 255).astype(int)]]


def heat_layer(levels: np.ndarray, seen: tuple[slice, slice]) -> Image.Image:
    """Levels from 0 to 1 in colour, with grey hatching outside `seen`."""
    colours = Image.fromarray((levels[seen] * 255).astype(np.uint8))
    colours.putpalette(_HEAT_PALETTE.tobytes())
    height, width = levels.shape
    if colours.size == (width, height):
        return colours.convert("RGB")
    stripe = max(2, max(height, width) // 100)
    diagonals = (np.arange(height + width) // stripe % 2 * 50 + 70).astype(np.uint8)
    hatching = np.lib.stride_tricks.sliding_window_view(diagonals, width)[:height]
    layer = Image.fromarray(hatching).convert("RGB")
    layer.paste(colours.convert("RGB"), (seen[1].start, seen[0].start))
    return layer


def lay_over(picture: Image.Image, layer: Image.Image, opacity: float) -> Image.Image:
    if not 0 <= opacity <= 1:
        raise HfVitError(f"The opacity must be from 0 to 1, not {opacity}.")
    return Image.blend(picture, layer, opacity)


def data_uri(image: Image.Image) -> str:
    """A JPEG to embed in a page."""
    encoded = io.BytesIO()
    image.save(encoded, "JPEG", quality=88)
    return "data:image/jpeg;base64," + base64.b64encode(encoded.getvalue()).decode()
