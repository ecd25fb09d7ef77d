"""Writing the ONNX files, once ONNX Runtime has matched PyTorch on them."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from hf_vit.errors import HfVitError, needs_extra
from hf_vit.features.runtime import Runtime
from hf_vit.heads.pooling import Pooling
from hf_vit.heads.verdicts import Verdicts
from hf_vit.inference.optimized.cascade import Cascade, Form, Stage
from hf_vit.inference.optimized.int8 import Quantization
from hf_vit.inference.optimized.stored import Plan, load_plan
from hf_vit.weights.folder import (
    CLASSIFIER_FILE,
    EXPORT,
    LABELS_FILE,
    ONNX_FILE,
    check_output,
    staged,
    write_json,
)
from hf_vit.weights.load import PROCESSOR_FILE, Loaded, load_model

# As a share of the largest logit, or of 1 if that is less. A cascade's resized pixels are not
# rounded to whole levels as PyTorch's are, and int8 rounds far more.
EXACT, RESIZED, ROUNDED = 1e-3, 0.05, 0.15
LARGEST_FILE = 2**31 - 2**26  # ONNX's limit, with room for the graph. Weights then lie beside it.


def cascade_in_floats(loaded: Loaded) -> Cascade:
    """What `predict` runs. A model that is not optimized is a cascade of one stage."""
    head, verdicts = loaded.require_head().head.requires_grad_(False), Verdicts.of(loaded)
    stage = Stage(Form(loaded.preprocessing.size), head.weight, head.bias, familiarity=verdicts)
    floor = verdicts.probability_floor if verdicts else None
    plan = load_plan(loaded) or Plan([stage], Quantization({}), None, floor)
    stages = [replace(each, form=each.form._replace(int8=False)) for each in plan.stages]
    return replace(plan, stages=stages).cascade(loaded, Runtime.choose("cpu", "float32"))


def export_onnx(
    model: str | os.PathLike, out: Path, overwrite: bool = False, int8: bool = False
) -> dict[str, Any]:
    check_output(out, EXPORT, overwrite)
    loaded = load_model(model)
    with staged(out, EXPORT) as folder:
        facts = write_onnx(loaded, folder, int8)
    return facts | {"onnx": str(out / ONNX_FILE), "classifier": str(out / CLASSIFIER_FILE)}


def write_onnx(loaded: Loaded, folder: Path, int8: bool) -> dict[str, Any]:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    with needs_extra("onnx", "Export"):
        import onnx_ir as ir
        import onnxruntime  # noqa: F401
        import onnxscript  # noqa: F401  (the exporter's own error for it is a page long)
    from hf_vit.inference.onnx.graphs import Graphs

    cascade, config = cascade_in_floats(loaded), loaded.model.config
    labels = [str(config.id2label[index]) for index in range(config.num_labels)]
    graphs = Graphs(cascade, labels, int8)
    for name, model in ((ONNX_FILE, graphs.model()), (CLASSIFIER_FILE, graphs.classifier())):
        weights = model.graph.initializers.values()
        is_large = sum(w.const_value.nbytes for w in weights if w.const_value) > LARGEST_FILE
        ir.save(model, folder / name, external_data=f"{name}.data" if is_large else None)
    write_json(folder / PROCESSOR_FILE, loaded.preprocessing.to_processor())
    pooling = pooling.to_config() if (pooling := Pooling.of(config)) else {}
    facts = {"labels": labels, "multi_label": not cascade.task.is_exclusive}
    write_json(folder / LABELS_FILE, facts | pooling)
    return {
        "form": ", then ".join(str(stage.form._replace(int8=int8)) for stage in cascade.stages),
        "max_difference": _checked(cascade, folder, int8),
        "megabytes": sum(f.stat().st_size for f in folder.glob(f"{CLASSIFIER_FILE}*")) / 1e6,
    }


@torch.inference_mode()
def _checked(cascade: Cascade, folder: Path, int8: bool) -> float:
    """Returns the largest difference from PyTorch's logits."""
    from onnxruntime import InferenceSession

    preprocessing, chance = cascade.preprocessing, np.random.default_rng(0)
    blots = (
        Image.fromarray(chance.integers(256, size=(6, 8, 3), dtype=np.uint8)) for _ in range(3)
    )
    pictures = [each.resize((320, 240), Image.Resampling.BILINEAR) for each in blots]
    pixels = torch.stack(list(map(preprocessing.fit, pictures)))
    # Near a margin, rounding decides which stage answers, so any stage's logits may be right.
    by_stage = [replace(cascade, stages=[stage])(pixels).logits for stage in cascade.stages]
    expected = torch.stack(by_stage).numpy()
    session = InferenceSession(folder / ONNX_FILE, providers=["CPUExecutionProvider"])
    inputs, worst = preprocessing.normalize(pixels).numpy(), 0.0
    for count in (1, 3):
        [logits] = session.run(None, {"pixel_values": inputs[:count]})
        worst = np.maximum(worst, abs(logits - expected[:, :count]).max(2).min(0).max())
    is_whole = all(stage.form == Form(preprocessing.size) for stage in cascade.stages)
    tolerance = ROUNDED if int8 else EXACT if is_whole else RESIZED
    if not worst <= tolerance * max(1, abs(expected).max()):
        advice = " Leave out --int8." if int8 else ""
        raise HfVitError(f"The export's logits are {worst:.2g} off, so it was not kept.{advice}")
    session = InferenceSession(folder / CLASSIFIER_FILE, providers=["CPUExecutionProvider"])
    session.run(None, {"image": np.asarray(pictures[0])})
    return float(worst)
