"""The HTML and pictures that the page shows. Names from models and files are always escaped."""

from html import escape

import numpy as np
from PIL import Image, ImageDraw

from hf_vit.demo.service import BatchResult
from hf_vit.heads.verdicts import MEANINGS
from hf_vit.inference.classifier import Classifier
from hf_vit.inference.explain.explanation import Explanation
from hf_vit.inference.explain.overlays import HEAT_STOPS, OPACITY, data_uri, lay_over
from hf_vit.inference.tiles import TileMap

SIDE = 720
WINDOW_COLOUR, PATCH_COLOUR = "#56b4e9", "#00ff9c"


def note(text: str, is_error: bool = False) -> str:
    role = ' role="alert"' if is_error else ""
    return f'<p class="note"{role}>{escape(text)}</p>'


def verdict(name: str | None) -> str:
    if name is None:
        return ""
    return f'<p class="verdict {name}"><b>{name.capitalize()}.</b> {MEANINGS[name]}</p>'


def _stack(explanation: Explanation, picture: Image.Image) -> str:
    """The colours lie over the photo in the browser, so the opacity slider needs no server."""
    return (
        f'<div class="stack"><img src="{data_uri(picture)}" alt="">'
        f'<img class="heat" src="{data_uri(explanation.layer(picture.size))}" alt="Overlay"></div>'
    )


def legend(what: str, explanation: Explanation) -> str:
    ramp = f'<i style="background: linear-gradient(90deg, {", ".join(HEAT_STOPS)})"></i>'
    cropped = explanation.seen != (0, 0, 1, 1)
    hatched = '<span><i class="hatch"></i> not seen by the model</span>' if cropped else ""
    return f'<div class="legend"><span>none {ramp} most {what}</span>{hatched}</div>'


def side_by_side(explanation: Explanation, method: str) -> str:
    picture = explanation.picture(SIDE)
    what = "evidence" if method == "evidence" else "attention"
    title = "Attention through all blocks, for any class"
    if method == "evidence":
        title = f"Evidence for <b>{escape(explanation.label)}</b>"
    return (
        f'<div class="pair"><figure><div class="stack"><img src="{data_uri(picture)}" alt="Photo">'
        f"</div><figcaption>Photo</figcaption></figure><figure>{_stack(explanation, picture)}"
        f"<figcaption>{title}</figcaption></figure></div>{legend(what, explanation)}"
    )


def comparison(rows: list[tuple[str, Explanation, float]]) -> str:
    cards = "".join(
        f"<figure>{_stack(each, each.picture(SIDE // 2))}<figcaption><b>{escape(each.label)}</b> "
        f"{each.score:.0%}<small>{escape(name)}</small><small>{seconds * 1000:.0f} ms</small>"
        "</figcaption></figure>"
        for name, each, seconds in rows
    )
    widest = max(rows, key=lambda row: row[1].seen[0] + row[1].seen[1])[1]
    return f'<div class="cards">{cards}</div>{legend("evidence", widest)}'


def batch_summary(result: BatchResult) -> str:
    shown = len(result.gallery)
    text = f"Classified {result.answered:,} images."
    text += f" The gallery shows the first {shown}." if shown < result.answered else ""
    faults = [note(f"Skipped {file}: {reason}", True) for file, reason in result.skipped[:10]]
    more = [note(f"… and {len(result.skipped) - 10} more.")] if len(result.skipped) > 10 else []
    return "".join([note(text), *faults, *more])


def class_map(tiles: TileMap) -> str:
    keys = "".join(
        f'<span><i class="swatch" style="background: {colour}"></i> '
        f"{escape(name)} {share:.0%}</span>"
        for name, colour, share in tiles.legend()
    )
    image = data_uri(tiles.overlay(max_side=2 * SIDE))
    return f'<img class="map" src="{image}" alt="Class map"><div class="legend">{keys}</div>'


def inside_size(explanation: Explanation) -> tuple[int, int]:
    """Small pictures are enlarged, to leave room for the grid."""
    width, height = (
        max(1, round(side * SIDE / max(explanation.size))) for side in explanation.size
    )
    return width, height


def inside(
    classifier: Classifier, explanation: Explanation, block: int, point: tuple[float, float] | None
) -> Image.Image:
    """One block's attention, with its patches, its windows and the chosen patch drawn on."""
    size, encoder = inside_size(explanation), classifier.model.encoder
    picture = explanation.picture(SIDE).resize(size)
    picture = lay_over(picture, explanation.layer(size, smooth=False), OPACITY)
    grid = encoder.grids(*classifier.preprocessing.size)[block]
    groups = encoder.groups(block % len(encoder.blocks), grid)[grid.prefix :].view(grid[:2]).numpy()
    left, top, right, bottom = explanation.extent
    xs = np.linspace(left, right, grid.columns + 1).clip(max=explanation.seen[2]) * size[0]
    ys = np.linspace(top, bottom, grid.rows + 1).clip(max=explanation.seen[3]) * size[1]
    draw = ImageDraw.Draw(picture, "RGBA")
    for x in xs:
        draw.line((x, ys[0], x, ys[-1]), "#ffffff30")
    for y in ys:
        draw.line((xs[0], y, xs[-1], y), "#ffffff30")
    for row, column in np.argwhere(groups[:, 1:] != groups[:, :-1]):
        draw.line((xs[column + 1], ys[row], xs[column + 1], ys[row + 1]), WINDOW_COLOUR, 2)
    for row, column in np.argwhere(groups[1:] != groups[:-1]):
        draw.line((xs[column], ys[row + 1], xs[column + 1], ys[row + 1]), WINDOW_COLOUR, 2)
    if point:
        column, row = (
            min(
                len(edges) - 2,
                max(0, int(edges.searchsorted(at * SIDE / max(explanation.size))) - 1),
            )
            for edges, at in zip((xs, ys), point, strict=True)
        )
        draw.rectangle((xs[column], ys[row], xs[column + 1], ys[row + 1]), None, PATCH_COLOUR, 3)
    return picture
