"""Many files in; a table or pictures out."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from hf_vit.console import progress
from hf_vit.data.images import UnreadableImage
from hf_vit.data.own import PREDICTION_COLUMNS
from hf_vit.errors import HfVitError
from hf_vit.inference.classifier import Classifier, likeliest
from hf_vit.inference.inputs import Answers, Inputs, stem
from hf_vit.inference.output import Table, save_png
from hf_vit.weights.drafts import draft_file

DECIMALS = 6
ROWS_A_GROUP = 4096  # of a Parquet file


def class_columns(labels: Sequence[str], others: Sequence[str]) -> list[str]:
    """Headings for the classes' probabilities that differ from each other and from the rest."""
    if len({*labels, *others}) == len(labels) + len(others):
        return list(labels)
    return [f"{label} ({index})" for index, label in enumerate(labels)]


def prediction_table(
    classifier: Classifier, answers: Answers, top_k: int = 1, all_classes: bool = False
) -> Table:
    if top_k < 1:
        raise HfVitError("--top-k must be at least 1.")
    top_k = min(top_k, len(classifier.labels))
    # With several labels an image, `label` has all that apply, so the ranking starts from 1.
    ranks = range(2 if classifier.task.is_exclusive or top_k == 1 else 1, top_k + 1)
    columns = [*PREDICTION_COLUMNS, "verdict"]
    for rank in ranks:
        columns += [f"label_{rank}", f"confidence_{rank}"]
    columns += class_columns(classifier.labels, columns) if all_classes else []

    def rows() -> Iterator[list[Any]]:
        for file, (label, score, verdict, probabilities) in answers:
            row: list[Any] = [file.name, label, round(score, DECIMALS), verdict or ""]
            for index in likeliest(probabilities, top_k)[ranks.start - 1 :] if ranks else ():
                row += [classifier.labels[index], round(float(probabilities[index]), DECIMALS)]
            yield row + (
                probabilities.astype(float).round(DECIMALS).tolist() if all_classes else []
            )

    return columns, rows()


def picture_names(inputs: Inputs, folder: Path, prefix: str) -> list[Path]:
    """A PNG's name for each file, numbered where two would be the same."""
    taken, names = set(), []
    for place, file in enumerate(inputs.files):
        name = prefix + stem(file)
        while name.casefold() in taken:
            name = f"{name}-{place + 1}"
        taken.add(name.casefold())
        names.append(folder / f"{name}.png")
    return names


def save_overlays(
    inputs: Inputs, out: Path, overwrite: bool, **options: Any
) -> list[dict[str, Any]]:
    """`out` is a folder or, for one image, a PNG. `options` are those of `explain`."""
    if out.suffix.lower() != ".png":
        pictures = picture_names(inputs, out, "")
    elif len(inputs.files) == 1:
        pictures = [out]
    else:
        raise HfVitError(f"{len(inputs.files)} images need a folder as --out, not {out}.")
    inputs.check_outputs(pictures, overwrite)
    drawn = []
    for file, picture in zip(progress("Explaining", inputs.files), pictures, strict=True):
        try:
            explanation = inputs.classifier.explain(file, **options)
        except UnreadableImage as error:
            inputs.skip(error)
            continue
        save_png(explanation.overlay(), picture)
        answer = {"label": explanation.label, "score": explanation.score}
        drawn.append({"file": file.name, **answer, "out": str(picture)})
    return drawn


def save_embeddings(inputs: Inputs, out: Path) -> None:
    """As Parquet, in flat memory."""
    import pyarrow as pa
    from pyarrow.parquet import ParquetWriter

    embedder, width = inputs.classifier.embedder, inputs.classifier.loaded.model.config.pooled_size
    schema = pa.schema({"file": pa.string(), "embedding": pa.list_(pa.float32(), width)})
    pending, total = list[Any](), len(inputs.files)
    with draft_file(out) as draft, progress("Embedding", total=total) as bar:
        with ParquetWriter(draft, schema) as writer:
            for files, errors, pixels in embedder.batches(inputs.files):
                for error in filter(None, errors):
                    inputs.skip(error)
                names = [_as_utf8(f) for f, error in zip(files, errors, strict=True) if not error]
                if names:
                    values = pa.FixedSizeListArray.from_arrays(
                        embedder.embed(pixels).ravel(), width
                    )
                    pending.append(pa.record_batch([names, values], schema=schema))
                inputs.answered += len(names)
                bar.update(len(files))
                if pending and (sum(map(len, pending)) >= ROWS_A_GROUP or bar.done == total):
                    writer.write_table(pa.Table.from_batches(pending))
                    pending.clear()
        inputs.require_answers(out)


def _as_utf8(file: Any) -> str:
    return file.name.encode(errors="replace").decode()
