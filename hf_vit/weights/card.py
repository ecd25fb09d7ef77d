"""The model card. It is published, so it names no file and no path."""

import re
from difflib import SequenceMatcher
from typing import Any

from huggingface_hub import EvalResult, ModelCardData

from hf_vit.data.scaling import Scaling
from hf_vit.models.base import ImageClassifier
from hf_vit.weights.load import Loaded

# Stands in the usage snippet until `push` knows the repository.
MODEL_PLACEHOLDER = "path/to/this/model"
NEEDS = ("`transformers>=5.17`", "`torch>=2.11`", "`torchvision>=0.26`")
PHOTO, DEEP_PHOTO = '"photo.jpg"', 'picture("photo.tif")'
LABELS_SHOWN = 50
METRIC_NAMES = {
    "accuracy": "Accuracy",
    "f1": "F1, mean of classes",
    "auc": "AUC",
    "ece": "Calibration error",
}


def as_text(value: object) -> str:
    """Markdown that shows `value` as it is: every mark that could mean something is an entity."""
    return re.sub(r"[^\w ,]|_", lambda mark: f"&#{ord(mark[0])};", " ".join(str(value).split()))


def model_card(loaded: Loaded, metrics: dict[str, Any] | None) -> str:
    config, metrics = loaded.model.config, metrics or {}
    classifies = isinstance(loaded.model, ImageClassifier)
    task = "image-classification" if classifies else "image-feature-extraction"
    design = type(config).__name__.removeprefix("HF").removesuffix("Config")
    scores = {key: metrics[key] for key in METRIC_NAMES if metrics.get(key) is not None}
    results = [
        EvalResult(task, "private", "the author's images", key, round(value, 4))
        for key, value in scores.items()
    ]
    title = f"{design} image {'classifier' if classifies else 'encoder'}"
    metadata = ModelCardData(
        library_name="transformers",
        pipeline_tag=task,
        base_model=loaded.base_model,
        **loaded.licence._asdict(),
        tags=["hf-vit", "vision"],
        model_name=title,
        eval_results=results or None,
    )
    height, width = loaded.preprocessing.size
    origin = f", made from `{loaded.base_model}`" if loaded.base_model else ""
    parts = [
        f"---\n{metadata.to_yaml()}\n---",
        f"# {title}",
        f"A {design} with {loaded.model.num_parameters() / 1e6:.1f}M parameters for "
        f"{width}×{height} images{origin}.",
        "## Use",
        "```python\nfrom transformers import pipeline\n\n"
        f'run = pipeline("{task}", model="{MODEL_PLACEHOLDER}", trust_remote_code=True)\n'
        f"print(run({PHOTO}))\n```",
    ]
    if config.bag_pooling:
        parts[-1] = _bag_snippet(config)
    if (scaling := loaded.preprocessing.scaling).bit_depth or scaling.ranges or scaling.channels:
        parts[-1] = _scaling_snippet(scaling, parts[-1])
    parts.append(f"Its code needs {', '.join(NEEDS[:-1])} and {NEEDS[-1]}.")
    if loaded.scale.mpp:
        parts.append(
            f"It learnt from tiles of {loaded.scale.tile_size} px at {loaded.scale.mpp:g} microns "
            "per pixel. It is for research, and is no medical device."
        )
    if classifies:
        labels = [as_text(label) for label in config.id2label.values()]
        more = f", and {len(labels) - LABELS_SHOWN} more" if len(labels) > LABELS_SHOWN else ""
        parts += ["## Classes", "; ".join(labels[:LABELS_SHOWN]) + more]
    if scores:
        (low, high), unit = metrics["accuracy_interval"], metrics.get("unit", "images")
        parts += [
            "## Results",
            f"On {metrics['images']:,} {unit} ({metrics['evaluated_on']}). "
            f"The 95% interval of the accuracy is {low:.3f} to {high:.3f}.",
            _table("Metric", {METRIC_NAMES[key]: f"{value:.4f}" for key, value in scores.items()}),
        ]
        parts += [_overlap(metrics["across_splits"])] if "across_splits" in metrics else []
        parts += [metrics["review"]] if "review" in metrics else []
    if optimized := metrics.get("optimized"):
        parts += ["## Optimized", *_optimized(optimized)]
    if training := metrics.get("training"):
        rows = {key.replace("_", " ").capitalize(): as_text(v) for key, v in training.items()}
        parts += ["## Training", _table("Setting", rows)]
    if name := loaded.licence.name:
        address = loaded.licence.address(loaded.base_model)
        shown = f"[{as_text(name)}]({address})" if address else as_text(name)
        parts += ["## Licence", f"The base model's licence applies: {shown}."]
    return "\n\n".join(parts) + "\n"


def _scaling_snippet(scaling: Scaling, usage: str) -> str:
    """`usage`, after a function that makes the 8-bit pictures that the processor expects."""
    depth = scaling.bit_depth or 8
    ranges = [[float(end) for end in span] for span in scaling.ranges or [(0, 2**depth - 1)] * 3]
    chosen = ":3"
    if scaling.channels:
        chosen = str([int(channel) - 1 for channel in scaling.channels])
    function = f"""```python
import imagecodecs
import numpy as np
import tifffile
from PIL import Image


def picture(file):
    is_tiff = str(file).lower().endswith((".tif", ".tiff"))
    values = np.atleast_3d((tifffile if is_tiff else imagecodecs).imread(file))
    if len(values) < values.shape[2]:  # The channels come first.
        values = np.moveaxis(values, 0, 2)
    values = np.nan_to_num(values[..., {chosen}].astype(float))
    black, white = np.array({ranges})[: values.shape[2]].T
    levels = ((values - black) / (white - black)).clip(0, 1) * 255
    levels = np.dstack([levels, 0 * levels if levels.shape[2] == 2 else levels, levels])
    return Image.fromarray(levels[..., :3].round().astype(np.uint8))


"""
    text, _, code = usage.partition("```python\n")
    return (
        "It learnt from images with more than 8 bits or more than three channels, which "
        "transformers reads wrongly. `hf-vit predict` scales them as in training, and so does "
        f"`picture` here.\n\n{text}{function}{code.replace(PHOTO, DEEP_PHOTO)}"
    )


def _bag_snippet(config: Any) -> str:
    pooled = "logits.amax(0)"
    if config.bag_pooling != "max":
        pooled = "((logits * model.config.bag_sharpness).softmax(0) * logits).sum(0)"
    activated = "sigmoid()" if config.problem_type.startswith("multi") else "softmax(0)"
    return (
        "It gives one answer for all the tiles of a slide or a patient. `hf-vit predict` cuts and "
        "pools them. With transformers alone, for a list of PIL images called `tiles`:\n\n"
        "```python\n"
        "from transformers import AutoImageProcessor, AutoModelForImageClassification\n\n"
        f'name = "{MODEL_PLACEHOLDER}"\n'
        "processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=True)\n"
        "model = AutoModelForImageClassification.from_pretrained(name, trust_remote_code=True)\n"
        'logits = model(**processor(tiles, return_tensors="pt")).logits.detach()\n'
        f"probabilities = {pooled}.{activated}\n```"
    )


def _optimized(facts: dict[str, Any]) -> list[str]:
    speed, score, measure = facts["images_per_second"], facts["score"], facts["measure"]
    student = f"The student started from `{base}`. " if (base := facts["student_base"]) else ""
    if facts["is_student"]:
        what = "This is a student, which was distilled from a slower model: the original."
    else:
        what = (
            "hf-vit answers with cheaper forms, and the results here are theirs. transformers "
            "runs the original weights."
        )
    rows = {
        "Form": as_text(facts["form"]),
        "Speed, as a multiple of the original's": f"{speed['after'] / speed['before']:.1f}",
        f"{measure.capitalize()}, on {facts['confirmation_images']:,} images": (
            f"{score['after']:.4f}"
        ),
        "Points lost at most, with 95% confidence": f"{facts['drop_upper_bound']:.2f}",
    }
    if measure == "accuracy":
        rows["The original's accuracy on those images"] = f"{score['before']:.4f}"
    return [f"{what} {student}".strip(), _table("Figure", rows)]


def _overlap(overlap: dict[str, Any]) -> str:
    rest = overlap["without_them"]
    without = f" Without them, the accuracy is {rest['accuracy']:.4f}." if rest["images"] else ""
    return (
        f"{overlap['images']:,} of these images have a near-copy, or another image of their group, "
        f"among the training images.{without}"
    )


def _table(heading: str, rows: dict[str, str]) -> str:
    return "\n".join(
        [f"| {heading} | Value |", "|---|---|", *(f"| {k} | {v} |" for k, v in rows.items())]
    )


def merge_edits(as_written: str, edited: str, new: str) -> tuple[str, bool]:
    """The new card with the user's edits to the old one, and whether all of those fitted.

    An edit to a line that has changed too, such as a figure, does not.
    """
    base, theirs, merged = (text.splitlines() for text in (as_written, edited, new))
    if not base:
        return new, False
    # Where each line of the old card, and its end, stand in the new one.
    places, unchanged = {len(base): len(merged)}, set[int]()
    for change, start, end, new_start, _ in _changes(base, merged):
        for line in range(start, end):
            places[line] = new_start + (line - start if change == "equal" else 0)
        unchanged.update(range(start, end) if change == "equal" else ())
    all_fit = True
    for change, start, end, own_start, own_end in reversed(_changes(base, theirs)):
        if change == "equal":
            continue
        place = places[start]
        if all(
            line in unchanged and places[line] == place + line - start for line in range(start, end)
        ):
            merged[place : place + end - start] = theirs[own_start:own_end]
        else:
            all_fit = False
    return "\n".join(merged) + "\n", all_fit


def _changes(before: list[str], after: list[str]) -> list[Any]:
    return SequenceMatcher(None, before, after, autojunk=False).get_opcodes()
