"""Tile labels from the GeoJSON that QuPath exports."""

import json
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from hf_vit.data.slides.reading import Slide
from hf_vit.data.slides.tiling import Tiling
from hf_vit.errors import HfVitError

MAX_FILE_MB = 500
# Of a tile. One that straddles a border would teach both classes as one.
LEAST_COVER = 0.75
# What QuPath has called its annotations. Cells, detections and our own tiles are none.
_ANNOTATIONS = (None, "annotation", "PathAnnotationObject")


class Outline(NamedTuple):
    label: str | None  # None for a class that QuPath ignores, such as `Ignore*`
    rings: list[np.ndarray]  # [points, 2]: the border, and then the holes


def annotation_file(slide_path: str) -> str | None:
    stems = (os.path.splitext(slide_path)[0], slide_path)
    names = (stem + extension for stem in stems for extension in (".geojson", ".GeoJSON"))
    return next(filter(os.path.isfile, names), None)


def read_outlines(path: str) -> list[Outline]:
    if os.path.getsize(path) > MAX_FILE_MB * 2**20:
        raise HfVitError(f"{path} has over {MAX_FILE_MB} MB. Export only the annotations.")
    try:
        with open(path, "rb") as stream:
            content = json.load(stream)
        features = content.get("features", [content]) if isinstance(content, dict) else content
        return [outline for feature in features for outline in _outlines(feature)]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise HfVitError(f"{path} is not GeoJSON as QuPath writes it. Export it again.") from None


def _outlines(feature: dict[str, Any]) -> Iterator[Outline]:
    properties, geometry = feature.get("properties") or {}, feature["geometry"] or {}
    kind, given = properties.get("objectType", properties.get("object_type")), None
    if kind in _ANNOTATIONS and feature.get("id") not in ("PathCellObject", "PathDetectionObject"):
        given = properties.get("classification")
    if isinstance(given, dict):
        given = given.get("name") or given.get("names")
    name = ": ".join(given) if isinstance(given, list) else given
    if name and geometry.get("type") in ("Polygon", "MultiPolygon"):
        is_one = geometry["type"] == "Polygon"
        for polygon in [geometry["coordinates"]] if is_one else geometry["coordinates"]:
            rings = [np.array([point[:2] for point in ring], float) for ring in polygon]
            if rings and min(map(len, rings)) >= 3 and all(np.isfinite(r).all() for r in rings):
                yield Outline(None if name.endswith("*") else name, rings)


def tile_labels(slide: Slide, tiling: Tiling, outlines: list[Outline]) -> list[str | None]:
    """Where annotations overlap, the smaller one holds, as it is drawn inside the other."""
    names = sorted({each.label for each in outlines if each.label})
    painted = np.zeros(tiling.tissue.shape, np.int16)  # a class's place in `names`, from 1
    size = np.array(painted.shape[::-1])
    for label, rings in sorted(outlines, key=lambda each: -np.ptp(each.rings[0], axis=0).prod()):
        rings = [(ring + slide.origin) / tiling.downsample - 0.5 for ring in rings]
        left, top = rings[0].min(0).clip(0, size).astype(int)
        right, bottom = (rings[0].max(0) + 2).clip(0, size).astype(int)
        inside = Image.new("1", (right - left, bottom - top))
        for place, ring in enumerate(rings):
            ImageDraw.Draw(inside).polygon((ring - (left, top)).ravel().tolist(), fill=place == 0)
        if inside.width and inside.height:
            number = names.index(label) + 1 if label else 0
            painted[top:bottom, left:right][np.asarray(inside)] = number
    labels: list[str | None] = [None] * len(tiling.boxes)
    for number, name in enumerate(names, 1):
        for row in np.flatnonzero(tiling.shares_of(painted == number) >= LEAST_COVER):
            labels[row] = name
    return labels
