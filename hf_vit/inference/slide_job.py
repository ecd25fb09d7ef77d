"""`hf-vit predict` on slides, or with --tile: a table of tiles, and a map and summary for each."""

import hashlib
import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import filterfalse
from pathlib import Path
from typing import Any, NamedTuple

from hf_vit import __version__
from hf_vit.console import progress, say
from hf_vit.data.checking import digest_of
from hf_vit.data.files import File
from hf_vit.data.images import UnreadableImage
from hf_vit.data.names import distinct_names, some
from hf_vit.data.own import PREDICTION_COLUMNS, is_own_picture
from hf_vit.data.slides.formats import is_slide
from hf_vit.data.slides.reading import Slide, one_file_a_slide
from hf_vit.errors import HfVitError
from hf_vit.inference.batch import DECIMALS, class_columns, picture_names
from hf_vit.inference.inputs import Inputs, stem
from hf_vit.inference.maps import figure, write_geojson
from hf_vit.inference.output import new_text_file, save_png, write_csv
from hf_vit.inference.tiles import UNKNOWN_TISSUE, TileMap, classify_tiles
from hf_vit.weights.load import weights_digest

TILE_COLUMNS = (*PREDICTION_COLUMNS, "left", "top", "right", "bottom", "verdict")
SUMMARY_COLUMNS = (*PREDICTION_COLUMNS, "verdict", "tiles", "tile_side", "mpp", "tissue_mm2", "map")
CLASSES_TOLD = 5


class TileOptions(NamedTuple):
    """As `classify_tiles` takes them."""

    tile: int | None
    mpp: float | None
    keep_blank: bool


def _summary(tiles: TileMap) -> dict[str, Any]:
    answer, mpp = tiles.answer, tiles.side.mpp
    return {
        "label": answer and answer.label,
        "confidence": answer and round(answer.score, DECIMALS),
        "verdict": answer and answer.verdict,
        "tiles": len(tiles.boxes),
        "tile_side": tiles.side.pixels,
        "mpp": mpp,
        "tissue_mm2": mpp and round(float(tiles.tiling.areas.sum()) * mpp**2 / 1e6, 4),
        "shares": {name: round(share, DECIMALS) for name, share in tiles.shares().items()},
        "scale": tiles.side.reason,
    }


def describe(summary: dict[str, Any]) -> str:
    shares = [f"{name} {share:.1%}" for name, share in summary["shares"].items()]
    result = ", ".join(shares[:CLASSES_TOLD])
    if summary["label"] is not None:
        result = f"{summary['label']} {summary['confidence']:.1%} {summary['verdict'] or ''}"
    return (
        f"{summary['file']}: {result.strip()}\n"
        f"  {summary['tiles']:,} tiles of {summary['tile_side']:,} px: {summary['scale']}."
    )


def _rows(tiles: TileMap) -> list[list[Any]]:
    rows = [
        [answer.label, round(answer.score, DECIMALS), *box, answer.verdict or ""]
        for answer, box in zip(tiles.answers, tiles.boxes.tolist(), strict=True)
    ]
    if tiles.evidence is not None:
        for row, evidence in zip(rows, tiles.evidence.tolist(), strict=True):
            row.append(round(evidence, DECIMALS))
    return rows


class SlideJob:
    """With `table`, each finished slide is kept in a hidden folder until all are done."""

    def __init__(
        self,
        inputs: Inputs,
        options: TileOptions,
        table: Path | None,
        overwrite: bool,
        slides_only: bool,
    ) -> None:
        self.inputs, self.options, self.table = inputs, options, table
        self.summaries: list[dict[str, Any]] = []
        files, inputs.files = one_file_a_slide(inputs.files), []
        for file in filterfalse(is_own_picture, files):
            if slides_only and not is_slide(file):
                inputs.skip(UnreadableImage(file.name, "is no slide. To map it too, add --tile"))
            else:
                inputs.files.append(file)
        self.columns = TILE_COLUMNS + (("evidence",) if inputs.classifier.pooling else ())
        self._moves: list[tuple[Path, Path]] = []
        if table:
            self._maps = picture_names(inputs, table.parent, f"{table.stem}-")
            self._summary_file = table.with_name(f"{table.stem}-summary.csv")
            self._work = table.with_name(f".{table.name}.unfinished")
            outlines = [each.with_suffix(".geojson") for each in self._maps]
            inputs.check_outputs([*self._maps, *outlines, self._summary_file], overwrite)
            self._model = weights_digest(inputs.classifier.model)

    def rows(self) -> Iterator[Sequence[Any]]:
        for place, file in enumerate(self.inputs.files):
            try:
                summary, rows = self._resumed(place, file) if self.table else self._mapped(file)[1:]
            except UnreadableImage as error:
                if len(self.inputs.files) == 1:
                    raise UnreadableImage(file.name, error.reason) from None
                self.inputs.skip(UnreadableImage(file.name, error.reason))
                continue
            self.inputs.answered += 1
            drawn = self._maps[place].name if self.table else None
            self.summaries.append({"file": file.name, **summary, "map": drawn})
            say(describe(self.summaries[-1]))
            yield from ([file.name, *row] for row in rows)

    def _mapped(self, file: File) -> tuple[TileMap, dict[str, Any], list[list[Any]]]:
        track = partial(progress, stem(file), unit="tile")
        tiles = classify_tiles(self.inputs.classifier, file, *self.options, track=track)
        return tiles, _summary(tiles), _rows(tiles)

    def _key(self, file: File) -> str:
        content = b""
        with suppress(OSError, HfVitError):  # Mapping it will say why.
            content = Slide(file).digest() if is_slide(file) else digest_of(file)
        classifier = self.inputs.classifier
        setting = (classifier.runtime, classifier.loaded.scale, self.options, __version__)
        return hashlib.sha256(repr((file, content, self._model, setting)).encode()).hexdigest()[:24]

    def _resumed(self, place: int, file: File) -> tuple[dict[str, Any], list[list[Any]]]:
        result = self._work / f"{self._key(file)}.json"
        drawn, outlines = result.with_suffix(".png"), result.with_suffix(".geojson")
        if not (result.exists() and drawn.exists() and outlines.exists()):
            tiles, summary, rows = self._mapped(file)
            save_png(figure(tiles), drawn)
            with new_text_file(outlines) as stream:
                write_geojson(stream, tiles)
            with new_text_file(result) as stream:
                json.dump([summary, rows], stream)
        self._moves += [
            (each, self._maps[place].with_suffix(each.suffix)) for each in (drawn, outlines)
        ]
        summary, rows = json.loads(result.read_bytes())
        return summary, rows

    def finish(self) -> str:
        """Once the table is written. Returns where the rest is."""
        classifier = self.inputs.classifier
        names = [] if classifier.pooling else distinct_names([*classifier.labels, UNKNOWN_TISSUE])
        names = names if classifier.gives_verdicts else names[:-1]
        rows = (
            [each[name] for name in SUMMARY_COLUMNS] + [each["shares"].get(n, 0) for n in names]
            for each in self.summaries
        )
        with new_text_file(self._summary_file) as stream:
            write_csv(stream, [*SUMMARY_COLUMNS, *class_columns(names, SUMMARY_COLUMNS)], rows)
        for finished, place in self._moves:
            shutil.copyfile(finished, draft := finished.with_suffix(".copy"))
            draft.replace(place)
        shutil.rmtree(self._work)
        maps = some([str(place) for _, place in self._moves], 4)
        return f"Tiles: {self.table}\nSummary: {self._summary_file}\nMaps: {maps}"
