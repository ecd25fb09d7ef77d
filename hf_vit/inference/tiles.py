"""A slide or another large picture, classified tile by tile."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from hf_vit.data.files import File
from hf_vit.data.names import distinct_names
from hf_vit.data.slides.reading import LargePicture, Tile, open_large
from hf_vit.data.slides.tiling import MAX_TILES, Side, Tiling, cut, tile_side
from hf_vit.heads.verdicts import UNKNOWN
from hf_vit.inference.bags import answer_bag
from hf_vit.inference.classifier import Answer, Classifier

UNKNOWN_TISSUE = "unknown to the model"


@dataclass
class TileMap:
    """Each list and array has an entry for each tile that is not blank."""

    picture: LargePicture
    tiling: Tiling
    side: Side
    classes: list[str]
    winners: np.ndarray  # class ids
    answers: list[Answer]  # without their probabilities
    # From a model that was trained on bags: its answer for the whole, and each tile's part in that.
    answer: Answer | None = None
    evidence: np.ndarray | None = None

    @property
    def boxes(self) -> np.ndarray:
        return self.tiling.boxes

    def tile(self, row: int) -> Tile:
        return self.tiling.tile(self.picture, row)

    def row_at(self, x: float, y: float) -> int | None:
        """The tile at a level-0 pixel."""
        left, top, right, bottom = self.boxes.T
        rows = np.flatnonzero((left <= x) & (x < right) & (top <= y) & (y < bottom))
        return int(rows[0]) if len(rows) else None

    def kinds(self) -> np.ndarray:
        """Class ids, with one more for the tiles that are unknown."""
        is_unknown = np.array([answer.verdict == UNKNOWN for answer in self.answers])
        return np.where(is_unknown, len(self.classes), self.winners)

    def kind_names(self) -> list[str]:
        return distinct_names([*self.classes, UNKNOWN_TISSUE])

    def areas(self) -> np.ndarray:
        """The pixels of tissue of each kind."""
        return np.bincount(self.kinds(), self.tiling.areas, len(self.classes) + 1)

    def shares(self) -> dict[str, float]:
        """Of the tissue's area, the largest first. A model of bags has none."""
        areas, names = self.areas(), self.kind_names()
        largest_first = np.argsort(-areas, kind="stable") if self.answer is None else ()
        return {names[n]: float(areas[n] / areas.sum()) for n in largest_first if areas[n]}


def cut_to_scale(
    classifier: Classifier,
    file: File,
    tile: int | None = None,
    mpp: float | None = None,
    keep_blank: bool = False,
    limit: int = MAX_TILES,
) -> tuple[LargePicture, Side, Tiling]:
    picture, scale = open_large(file, classifier.preprocessing.scaling), classifier.loaded.scale
    size = scale.tile_size or classifier.preprocessing.size[0]
    side = tile_side(size, scale.mpp, picture.mpp, mpp)
    if tile is not None:
        side = side._replace(pixels=tile, reason="as asked")
    return picture, side, cut(picture, side.pixels, size, keep_blank, limit)


def classify_tiles(
    classifier: Classifier,
    source: str | os.PathLike | File,
    tile: int | None = None,
    mpp: float | None = None,
    keep_blank: bool = False,
    limit: int = MAX_TILES,
    track: Callable[..., Iterable[Any]] = lambda items, total: items,
) -> TileMap:
    """Finds the tissue, and classifies each tile of it.

    Args:
        source: A slide, or a flat image.
        tile: A tile's side in level-0 pixels. By default it shows as much as a training image did.
        mpp: The slide's microns per pixel or, if it states those, the training images'.
        keep_blank: Classify glass, white and black too.
    """
    file = source if isinstance(source, File) else File(os.fspath(source), os.fspath(source))
    picture, side, tiling = cut_to_scale(classifier, file, tile, mpp, keep_blank, limit)
    tiles = track(tiling.tiles(picture), total=len(tiling.boxes))
    whole = answer_bag(classifier, tiles) if classifier.pooling else None
    winners, answers, nothing = [], [], np.zeros(0)
    for answer in whole.tiles if whole else classifier.each_answer(tiles):
        winners.append(answer.probabilities.argmax())
        answers.append(answer._replace(probabilities=nothing))
    tiled = TileMap(picture, tiling, side, classifier.labels, np.array(winners), answers)
    if whole:
        tiled.answer, tiled.evidence = whole.answer, whole.evidence
    return tiled
