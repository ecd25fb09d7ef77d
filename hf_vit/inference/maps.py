"""A tile map as a figure, and as GeoJSON for QuPath."""

import json
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
from PIL import Image, ImageChops, ImageDraw, ImageOps

from hf_vit.inference.explain.overlays import CLASS_COLOURS, class_colour, heat_colours, rgb
from hf_vit.inference.tiles import TileMap

LONGEST_SIDE, SHORTEST_SIDE = 2000, 480
DARKEST = "#909090"  # the shade of black
UNKNOWN_COLOUR = "#8c8c8c"
# Tiles that are drawn smaller than this get no outline.
OUTLINED_FROM = 12


def _kind_colours(tiles: TileMap) -> dict[int, str]:
    """A model of few classes has the same colours in every picture."""
    areas, is_few = tiles.areas()[:-1], len(tiles.classes) <= len(CLASS_COLOURS)
    order = range(len(areas)) if is_few else np.argsort(-areas, kind="stable").tolist()
    return {n: class_colour(place) for place, n in enumerate(order)} | {len(areas): UNKNOWN_COLOUR}


def tile_colours(tiles: TileMap) -> list[str]:
    if tiles.evidence is not None:
        return heat_colours(tiles.evidence.clip(0) / max(tiles.evidence.max(), 1e-9))
    colours = _kind_colours(tiles)
    return [colours[kind] for kind in tiles.kinds().tolist()]


def legend(tiles: TileMap) -> list[tuple[str, str]]:
    """Each colour, and what it means."""
    if tiles.answer:
        label, score, verdict, _ = tiles.answer
        most, none = heat_colours(np.array([1, 0]))
        doubt = f", {verdict}" if verdict else ""
        return [(most, f"most evidence for {label} ({score:.0%}{doubt})"), (none, "none")]
    colours, kind_of = _kind_colours(tiles), {n: k for k, n in enumerate(tiles.kind_names())}
    return [
        (colours[kind_of[name]], f"{name} {share:.0%}") for name, share in tiles.shares().items()
    ]


def overlay(tiles: TileMap, max_side: int = LONGEST_SIDE) -> Image.Image:
    """The picture only shades the tiles' colours, since a stain would change their hue."""
    longest, overview = max(tiles.picture.size), tiles.tiling.overview
    scale = min(max_side, max(longest, SHORTEST_SIDE)) / longest
    size = [max(1, round(side * scale)) for side in tiles.picture.size]
    if (finer := int(1 / scale)) < tiles.tiling.downsample:
        overview = tiles.picture.overview(max(1, finer))
    grey = overview.convert("L").resize(size, Image.Resampling.BICUBIC, reducing_gap=2)
    layer = Image.new("RGB", size, "white")
    draw, edge = (
        ImageDraw.Draw(layer),
        "white" if tiles.side.pixels * scale > OUTLINED_FROM else None,
    )
    # Backwards, so that whole tiles lie on top of the overlapping ones at the edges.
    for box, colour in zip(tiles.boxes[::-1] * scale, tile_colours(tiles)[::-1], strict=True):
        draw.rectangle(box.tolist(), colour, edge)
    return ImageChops.multiply(layer, ImageOps.colorize(grey, DARKEST, "white"))


def figure(tiles: TileMap) -> Image.Image:
    """The overlay, with its legend and a scale bar below."""
    drawn, keys = overlay(tiles), legend(tiles)
    width, line = max(SHORTEST_SIDE, drawn.width), max(22, drawn.width // 40)
    rows = len(keys) + bool(tiles.side.mpp)
    whole = Image.new("RGB", (width, drawn.height + line * (rows + 1)), "white")
    whole.paste(drawn)
    draw, tops = ImageDraw.Draw(whole), drawn.height + line * (np.arange(rows) + 0.6)
    for (colour, text), top in zip(keys, tops, strict=False):
        draw.rectangle((line / 2, top, line * 1.25, top + line * 0.75), colour)
        draw.text((line * 1.6, top), text, "black", font_size=line * 0.65)
    if tiles.side.mpp:
        microns_a_pixel = tiles.side.mpp * tiles.picture.size[0] / drawn.width
        microns = 10 ** int(np.log10(microns_a_pixel * width / 2))
        end, top = line / 2 + microns / microns_a_pixel, tops[-1]
        draw.rectangle((line / 2, top + line * 0.3, end, top + line * 0.5), "black")
        text = f"{microns / 1000:g} mm"
        draw.text((end + line * 0.35, top), text, "black", font_size=line * 0.65)
    return whole


def _features(tiles: TileMap) -> Iterator[dict[str, Any]]:
    names, colours, kinds = tiles.kind_names(), tile_colours(tiles), tiles.kinds()
    for row, box in enumerate(tiles.boxes - np.tile(tiles.picture.origin, 2)):
        left, top, right, bottom = box.tolist()
        ring = [[left, top], [right, top], [right, bottom], [left, bottom], [left, top]]
        properties: dict[str, Any] = {"objectType": "tile"}
        if tiles.evidence is None:
            properties["classification"] = {"name": names[kinds[row]], "color": rgb(colours[row])}
            properties["measurements"] = {"confidence": round(tiles.answers[row].score, 4)}
        else:
            properties["color"] = rgb(colours[row])
            properties["measurements"] = {"evidence": round(float(tiles.evidence[row]), 6)}
        geometry = {"type": "Polygon", "coordinates": [ring]}
        yield {"type": "Feature", "geometry": geometry, "properties": properties}


def write_geojson(stream: IO[str], tiles: TileMap) -> None:
    stream.write('{"type": "FeatureCollection", "features": [')
    for place, feature in enumerate(_features(tiles)):
        stream.write((",\n" if place else "\n") + json.dumps(feature))
    stream.write("\n]}\n")
