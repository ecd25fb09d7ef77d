"""A data set of slides, as examples to learn from: annotated tiles, or a bag for each slide."""

import hashlib
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from hf_vit.console import progress
from hf_vit.data.checking import DIGEST_BYTES
from hf_vit.data.examples import DataOptions, Example
from hf_vit.data.files import File, Skipped
from hf_vit.data.images import UnreadableImage
from hf_vit.data.names import class_key, counted, some
from hf_vit.data.reader.read import Layout
from hf_vit.data.slides.annotations import Outline, annotation_file, read_outlines, tile_labels
from hf_vit.data.slides.bags import bag_of
from hf_vit.data.slides.formats import is_slide
from hf_vit.data.slides.reading import Slide, one_file_a_slide
from hf_vit.data.slides.tiling import Scale, cut, tile_side
from hf_vit.errors import HfVitError

# What most pathology models are trained on: 224 px at 20× magnification.
USUAL_SCALE = Scale(224, 0.5)
MAX_TILES_IN_ALL = 2_000_000


@contextmanager
def _noting_faults(example: Example) -> Iterator[None]:
    try:
        yield
    except UnreadableImage as error:
        example.problem = error.reason


def expand(layout: Layout, options: DataOptions, known: Scale) -> Scale:
    """Replaces the layout's slides by checked examples. `known` is the scale of a model."""
    files = [each.source for each in layout.examples if isinstance(each.source, File)]
    wanted = set(one_file_a_slide(list(filter(is_slide, files))))
    examples = [each for each in layout.examples if each.source in wanted]
    others = (file for file in files if file not in wanted and not is_slide(file))
    layout.skipped += [Skipped(file.name, "is a picture among slides") for file in others]
    outlines = _annotations(layout, examples, options)
    slides: dict[int, Slide] = {}
    for place, example in enumerate(examples):
        if outlines:
            example.problem = None if place in outlines else "has no annotations"
        elif example.labels is None:
            example.problem = example.problem or "has no label"
        if not example.problem:
            with _noting_faults(example):
                slides[place] = Slide(example.source)  # type: ignore[arg-type]
    scale = _scale(list(slides.values()), options, known, layout)
    layout.examples, total = [], 0
    for place, slide in progress("Finding tissue", slides.items(), len(slides), "slide"):
        with _noting_faults(examples[place]):
            tiles = _tiles(examples[place], slide, scale, outlines.get(place))
            layout.examples += tiles if outlines else [bag_of(slide.name, tiles)]
            if (total := total + len(tiles)) > MAX_TILES_IN_ALL:
                raise HfVitError(
                    f"The slides make over {MAX_TILES_IN_ALL:,} tiles, which is the limit. "
                    "Cut fewer with a larger --tile or --mpp."
                )
    layout.examples += [each for each in examples if each.problem]
    return scale


def _annotations(
    layout: Layout, examples: list[Example], options: DataOptions
) -> dict[int, list[Outline]]:
    """By each slide's place, if they are what is to be learnt."""
    files = [annotation_file(example.source.path) for example in examples]  # type: ignore[attr-defined]
    read = {place: read_outlines(file) for place, file in enumerate(files) if file}
    outlines = {place: own for place, own in read.items() if own}
    classes = {class_key(each.label) for own in outlines.values() for each in own if each.label}
    has_own_labels = len({each.labels for each in examples} - {None}) > 1
    if not outlines or options.bags:
        return {}
    if has_own_labels and len(classes) < 2:
        layout.warnings.append("The annotations have only one class, so they are not used.")
        return {}
    if has_own_labels:
        layout.warnings.append("The slides have labels too. To learn from those, add --bags")
    layout.question, layout.class_order = None, ()
    layout.skipped = [each for each in layout.skipped if not each.file.lower().endswith("geojson")]
    layout.read_as["labels"] = f"the annotations of {counted(len(outlines), 'slide')}, tile by tile"
    if not any(example.group for example in examples):
        layout.read_as["groups"] = "the slides"
    return outlines


def _scale(slides: list[Slide], options: DataOptions, known: Scale, layout: Layout) -> Scale:
    stated = [slide.mpp for slide in slides if slide.mpp]
    mpp = options.mpp or known.mpp
    if stated and not mpp and not known.tile_size:
        mpp = max(USUAL_SCALE.mpp or 0, statistics.median_high(stated))  # Tiles are not enlarged.
    if unscaled := [slide.name for slide in slides if not slide.mpp]:
        assumed = f"{mpp:g} microns per pixel" if mpp else "all at one scale"
        layout.warnings.append(
            f"{len(unscaled):,} slides state no scale, and are taken to be {assumed}: "
            f"{some(unscaled)}"
        )
    scale = Scale(options.tile or known.tile_size or USUAL_SCALE.tile_size, mpp)
    at = f" at {mpp:g} microns per pixel" if mpp else ""
    layout.read_as["tiles"] = f"tissue, in squares of {scale.tile_size} px{at}"
    return scale


def _tiles(
    example: Example, slide: Slide, scale: Scale, outlines: list[Outline] | None
) -> list[Example]:
    assert scale.tile_size is not None
    tiling = cut(
        slide, tile_side(scale.tile_size, scale.mpp, slide.mpp, None).pixels, scale.tile_size
    )
    labels = [example.labels] * len(tiling.boxes)
    if outlines:
        labels = [(name,) if name else None for name in tile_labels(slide, tiling, outlines)]
        example = replace(example, group=example.group or slide.name)
    tiles, content = [], slide.digest()
    for row, own in enumerate(labels):
        if own is not None:
            tile = tiling.tile(slide, row)
            digest = hashlib.sha256(content + repr(tile[1:]).encode()).digest()[:DIGEST_BYTES]
            tiles.append(replace(example, source=tile, labels=own, digest=digest, origin=content))
    if not tiles:
        raise UnreadableImage(slide.name, "has no annotation that is as large as a tile")
    # A slide that is cut short lacks its last tiles, and must not stop the run halfway.
    for each in tiles[:: max(1, len(tiles) // 8)] + tiles[-1:]:
        each.source.picture()  # type: ignore[attr-defined]
    return tiles
