"""A map over a picture, at any size."""

import html
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from PIL import Image

from hf_vit.data.images import ImageInput, decode
from hf_vit.data.scaling import Scaling
from hf_vit.inference.explain.overlays import OPACITY, data_uri, heat_layer, lay_over

NOTEBOOK_SIDE = 512
Box = tuple[float, float, float, float]  # left, top, right and bottom, as shares of the picture


@dataclass(frozen=True, eq=False)
class Explanation:
    label: str
    label_id: int
    probabilities: np.ndarray = field(repr=False)
    cells: np.ndarray = field(repr=False)  # the map on the model's own grid
    extent: Box  # what the cells cover, padding included
    seen: Box  # what the model saw
    size: tuple[int, int]  # width and height of the upright picture
    preview: Image.Image = field(repr=False)  # the picture, perhaps reduced
    source: ImageInput = field(repr=False)
    scaling: Scaling = field(repr=False)

    @property
    def score(self) -> float:
        return float(self.probabilities[self.label_id])

    @cached_property
    def heatmap(self) -> np.ndarray:
        """[height, width] from 0 to 1; higher is more evidence. What the model never saw is 0."""
        return self._drawn(self.size, self.cells)[0]

    def _drawn(
        self, size: tuple[int, int], cells: np.ndarray, smooth: bool = True
    ) -> tuple[np.ndarray, tuple[slice, slice]]:
        """`cells` stretched over their place in a picture of this size, and that place."""
        left, top = (min(int(self.seen[n] * size[n] + 0.5), size[n] - 1) for n in (0, 1))
        width = max(1, round(self.seen[2] * size[0]) - left)
        height = max(1, round(self.seen[3] * size[1]) - top)
        used = [
            count
            * min(1, (self.seen[n + 2] - self.seen[n]) / (self.extent[n + 2] - self.extent[n]))
            for n, count in enumerate(cells.shape[::-1])
        ]
        levels = Image.fromarray((cells - cells.min()) / (np.ptp(cells) or np.float32(1)))
        resample = Image.Resampling.BILINEAR if smooth else Image.Resampling.NEAREST
        place = np.s_[top : top + height, left : left + width]
        drawn = np.zeros(size[::-1], np.float32)
        drawn[place] = levels.resize((width, height), resample, (0, 0, used[0], used[1]))
        return drawn, place

    def picture(self, max_side: int | None = None) -> Image.Image:
        """The upright picture, reduced to fit `max_side` if that is given."""
        scale = min(1, max_side / max(self.size)) if max_side else 1
        size = (max(1, round(self.size[0] * scale)), max(1, round(self.size[1] * scale)))
        image = self.preview
        if image.width < size[0]:
            image = decode(self.source, self.scaling, min_side=min(size)).image
        return image.resize(size, Image.Resampling.BICUBIC)

    def layer(self, size: tuple[int, int], smooth: bool = True) -> Image.Image:
        """The colours alone, for a picture of this size. Evidence against counts as none."""
        cells = np.maximum(self.cells, 0) if self.cells.max() > 0 else self.cells
        return heat_layer(*self._drawn(size, cells, smooth))

    def _repr_html_(self) -> str:
        """How a notebook shows it."""
        caption = html.escape(f"{self.label} {self.score:.1%}")
        image = data_uri(self.overlay(max_side=NOTEBOOK_SIDE))
        return f'<figure><img src="{image}" alt=""><figcaption>{caption}</figcaption></figure>'

    def _repr_png_(self) -> bytes | None:
        return self.overlay(max_side=NOTEBOOK_SIDE)._repr_png_()

    def overlay(self, opacity: float = OPACITY, max_side: int | None = None) -> Image.Image:
        """The map over the picture. What a crop left out is hatched."""
        picture = self.picture(max_side)
        return lay_over(picture, self.layer(picture.size), opacity)
