"""The HTML and pictures that the page shows. Names from models and files are always escaped."""

from html import escape

import numpy as np
from PIL import Image, ImageDraw

from hf_vit.data.images import thumbnail
from hf_vit.data.names import counted
from hf_vit.demo.service import BatchResult, Compared, Point
from hf_vit.heads.verdicts import MEANINGS
from hf_vit.inference import maps
from hf_vit.inference.classifier import Answer, Classifier
from hf_vit.inference.explain.explanation import Explanation
from hf_vit.inference.explain.overlays import HEAT_STOPS, OPACITY, data_uri, lay_over
from hf_vit.inference.tiles import TileMap

SIDE = 720
DROP_HERE = '<div class="zone"><p class="note">Drop or paste an image here.</p></div>'
WINDOW_COLOUR, PATCH_COLOUR = "#56b4e9", "#00ff9c"


def note(text: str, is_error: bool = False) -> str:
    role = ' role="alert"' if is_error else ""
    return f'<p class="note"{role}>{escape(text)}</p>'


def preview(image: Image.Image) -> str:
    return (
        f'<div class="zone"><img src="{data_uri(thumbnail(image, SIDE))}" alt="Your image"></div>'
    )


def source(model: str, subject: str) -> str:
    """Which model a result is from, and what it is of."""
    return f'<p class="note source"><b>{escape(model)}</b> on {escape(subject)}</p>'


def answer(model: str, file: str, given: Answer) -> str:
    text = f"<b>{escape(given.label or 'no class')}</b> {given.score:.1%}"
    if given.verdict:
        text += f", {given.verdict}.<br><small>{MEANINGS[given.verdict]}</small>"
    return f'{source(model, file)}<p class="verdict {given.verdict or "none"}">{text}</p>'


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
        '<div class="actions"><button class="save">Save the overlay</button></div>'
    )


def comparison(file: str, rows: list[Compared]) -> str:
    cards = []
    for model, given, explanation, seconds in rows:
        verdict = f", {given.verdict}" if given.verdict else ""
        cards.append(
            f"<figure>{_stack(explanation, explanation.picture(SIDE // 2))}<figcaption>"
            f"<b>{escape(given.label)}</b> {given.score:.1%}{verdict}<small>{escape(model)}</small>"
            f"<small>{seconds * 1000:.0f} ms</small></figcaption></figure>"
        )
    most_cropped = max((row.explanation for row in rows), key=lambda each: sum(each.seen[:2]))
    title = source("Every model", file)
    return f'{title}<div class="cards">{"".join(cards)}</div>{legend("evidence", most_cropped)}'


def batch_summary(model: str, result: BatchResult) -> str:
    shown = len(result.gallery)
    text = f"Classified {counted(result.answered, 'image')} with {model}."
    text += f" The gallery shows the first {shown}." if shown < result.answered else ""
    if not result.skipped:
        return note(text)
    faults = "".join(f"<li>{escape(file)}: {escape(why)}</li>" for file, why in result.skipped)
    heading = note(f"Skipped {len(result.skipped):,}:", is_error=True)
    return f'{note(text)}{heading}<ul class="skipped">{faults}</ul>'


def map_caption(tiles: TileMap) -> str:
    keys = "".join(
        f'<span><i class="swatch" style="background: {colour}"></i> {escape(meaning)}</span>'
        for colour, meaning in maps.legend(tiles)
    )
    reason = tiles.side.reason.partition(". --mpp")[0]
    text = f"{len(tiles.boxes):,} tiles of {tiles.side.pixels:,} px: {reason}. Click one to see it."
    return f'<div class="legend">{keys}</div>{note(text)}'


def inside_size(explanation: Explanation) -> tuple[int, int]:
    """Small pictures are enlarged, to leave room for the grid."""
    width, height = (
        max(1, round(side * SIDE / max(explanation.size))) for side in explanation.size
    )
    return width, height


def inside_caption(
    classifier: Classifier, explanation: Explanation, block: int, point: Point | None
) -> str:
    text = "What the model's summary looks at. Click a patch to see where it looks."
    if point:
        text = "Where the patch in the green frame looks."
    encoder = classifier.model.encoder
    if encoder.groups(block, encoder.grids(*classifier.preprocessing.size)[block]).any():
        text += " Blue lines are the windows that attention stays within."
    return legend("attention", explanation) + note(text)


def inside(
    classifier: Classifier, explanation: Explanation, block: int, point: Point | None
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
