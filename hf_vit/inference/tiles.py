"""A large picture, classified tile by tile into a class map."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from PIL import Image, ImageChops, ImageDraw, ImageOps

from hf_vit.data.images import ImageInput, decode, thumbnail
from hf_vit.data.names import distinct_names
from hf_vit.errors import HfVitError
from hf_vit.inference.classifier import Classifier
from hf_vit.inference.explain.overlays import CLASS_COLOURS, class_colour

MAX_TILES = 250_000
DARKEST = "#808080"  # the shade of black


@dataclass
class TileMap:
    image: Image.Image
    boxes: list[tuple[int, int, int, int]]
    probabilities: np.ndarray  # [tiles, classes]
    labels: list[str]

    def _areas(self) -> np.ndarray:
        """Each tile's pixels that no earlier tile has. Those at the far edges overlap."""
        lefts, tops, rights, bottoms = np.array(self.boxes).T
        width, height = rights[0], bottoms[0]
        own_lefts, own_tops = np.ceil(lefts / width) * width, np.ceil(tops / height) * height
        return (rights - own_lefts) * (bottoms - own_tops)

    def shares(self) -> dict[int, float]:
        """Of the picture's area, by class id, the largest first."""
        areas = np.bincount(self.probabilities.argmax(1), self._areas())
        largest_first = np.argsort(-areas, kind="stable")
        return {int(n): float(areas[n] / areas.sum()) for n in largest_first if areas[n]}

    def _colours(self) -> dict[int, str]:
        """A model of few classes has the same colours in every picture."""
        is_few = len(self.labels) <= len(CLASS_COLOURS)
        return {n: class_colour(n if is_few else place) for place, n in enumerate(self.shares())}

    def legend(self) -> list[tuple[str, str, float]]:
        """Each name, with its colour and its share."""
        names, colours = distinct_names(self.labels), self._colours()
        return [(names[n], colours[n], share) for n, share in self.shares().items()]

    def overlay(self, max_side: int = 2000) -> Image.Image:
        """The picture only shades the classes' colours, since a stain would change their hue."""
        picture = thumbnail(self.image, max_side)
        scale = max(picture.size) / max(self.image.size)
        layer, colours = Image.new("RGB", picture.size), self._colours()
        draw = ImageDraw.Draw(layer)
        # Backwards, so that whole tiles lie on top of the overlapping ones at the edges.
        for box, winner in zip(self.boxes[::-1], self.probabilities.argmax(1)[::-1], strict=True):
            edge = "white" if (box[2] - box[0]) * scale > 12 else None
            draw.rectangle([side * scale for side in box], colours[winner], edge)
        shade = ImageOps.colorize(ImageOps.autocontrast(picture.convert("L")), DARKEST, "white")
        return ImageChops.multiply(layer, shade)

    def figure(self) -> Image.Image:
        """The overlay with its legend below."""
        overlay, rows = self.overlay(), self.legend()
        line = max(22, overlay.width // 45)
        figure = Image.new(
            "RGB", (max(320, overlay.width), overlay.height + line * (len(rows) + 1)), "white"
        )
        figure.paste(overlay)
        draw = ImageDraw.Draw(figure)
        for n, (name, colour, share) in enumerate(rows):
            top = overlay.height + line * (n + 0.6)
            draw.rectangle((line / 2, top, line * 1.25, top + line * 0.75), colour)
            draw.text((line * 1.6, top), f"{name}  {share:.0%}", "black", font_size=line * 0.65)
        return figure


def classify_tiles(
    classifier: Classifier,
    source: ImageInput,
    side: int | None = None,
    limit: int = MAX_TILES,
    track: Callable[..., Iterable[Any]] = lambda items, total: items,
) -> TileMap:
    """Tiles of `side` pixels, by default the model's own size. Those at the edges overlap."""
    side = classifier.preprocessing.size[0] if side is None else side
    if side < 8:
        raise HfVitError("A tile must be at least 8 pixels wide.")
    image = decode(source, classifier.preprocessing.scaling).image
    lefts, tops = ([*range(0, length - side, side), max(0, length - side)] for length in image.size)
    if len(lefts) * len(tops) > limit:
        raise HfVitError(
            f"That makes {len(lefts) * len(tops):,} tiles, and the limit is {limit:,}. "
            "Choose larger tiles."
        )
    boxes = [
        (left, top, min(left + side, image.width), min(top + side, image.height))
        for top, left in product(tops, lefts)
    ]
    tiles = track(map(image.crop, boxes), total=len(boxes))
    return TileMap(image, boxes, classifier.probabilities(tiles), classifier.labels)
