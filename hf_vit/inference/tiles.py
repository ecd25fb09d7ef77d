"""A large picture, classified tile by tile into a class map."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from hf_vit.data.images import ImageInput, decode, thumbnail
from hf_vit.errors import HfVitError
from hf_vit.inference.classifier import Classifier
from hf_vit.inference.explain.overlays import CLASS_COLOURS, OTHER_COLOUR, lay_over

MAX_TILES = 250_000
OPACITY = 0.45


@dataclass
class TileMap:
    image: Image.Image
    boxes: list[tuple[int, int, int, int]]
    probabilities: np.ndarray  # [tiles, classes]
    labels: list[str]

    def _colours(self) -> dict[int, str]:
        """The commonest classes get a colour of their own."""
        counts = np.bincount(self.probabilities.argmax(1))
        commonest = [int(n) for n in np.argsort(-counts, kind="stable") if counts[n]]
        if len(self.labels) <= len(CLASS_COLOURS):  # the same colours in every picture
            return {index: CLASS_COLOURS[index] for index in commonest}
        return dict(zip(commonest, CLASS_COLOURS, strict=False))

    def legend(self) -> list[tuple[str, str, float]]:
        """Each name, with its colour and its share of the tiles."""
        winners, colours = self.probabilities.argmax(1), self._colours()
        rows = [(self.labels[n], colour, (winners == n).mean()) for n, colour in colours.items()]
        rest = np.isin(winners, list(colours), invert=True).mean()
        return [*rows, ("other classes", OTHER_COLOUR, rest)] if rest else rows

    def overlay(self, max_side: int = 2000) -> Image.Image:
        picture = thumbnail(self.image, max_side)
        scale = max(picture.size) / max(self.image.size)
        layer, colours = Image.new("RGB", picture.size), self._colours()
        draw = ImageDraw.Draw(layer)
        # Backwards, so that whole tiles lie on top of the overlapping ones at the edges.
        for box, winner in zip(self.boxes[::-1], self.probabilities.argmax(1)[::-1], strict=True):
            edge = "white" if (box[2] - box[0]) * scale > 12 else None
            draw.rectangle([side * scale for side in box], colours.get(winner, OTHER_COLOUR), edge)
        return lay_over(picture, layer, OPACITY)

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
