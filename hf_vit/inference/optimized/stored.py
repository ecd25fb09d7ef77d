"""A cascade in its model's folder: optimized.json and optimized.safetensors."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from safetensors.torch import save_file
from torch import Tensor

from hf_vit.console import say
from hf_vit.errors import HfVitError
from hf_vit.features.runtime import Runtime
from hf_vit.heads.task import task_of
from hf_vit.heads.verdicts import Familiarity
from hf_vit.inference.optimized.cascade import Cascade, Encoders, Form, Stage
from hf_vit.inference.optimized.int8 import Quantization
from hf_vit.models.base import Encoder, ImageClassifier
from hf_vit.weights.folder import write_json
from hf_vit.weights.load import (
    CLASSIFIERS,
    OPTIMIZED_FILES,
    Loaded,
    assemble,
    identity,
    read_json,
    read_tensors,
)

# Version 2 added the student, the verdicts and 7-bit weights. Version 1 is the same without them.
FORMAT_VERSION = 2
PLAN_FILE, TENSORS_FILE = OPTIMIZED_FILES


class Student(NamedTuple):
    encoder: Encoder  # in fp32
    quantization: Quantization


@dataclass
class Plan:
    """All that a cascade needs besides the model."""

    stages: list[Stage]
    quantization: Quantization
    student: Student | None = None
    probability_floor: float | None = None

    def cascade(self, loaded: Loaded, runtime: Runtime) -> Cascade:
        """It takes both encoders over. They must still be in fp32."""
        return Cascade(
            loaded.preprocessing,
            task_of(loaded.model.config),
            Encoders.of(loaded.encoder, self.quantization, runtime),
            Encoders.of(*self.student, runtime) if self.student else None,
            [stage.to(runtime.device) for stage in self.stages],
            self.probability_floor,
        )


def _under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def _part(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    start = f"{prefix}."
    return {name.removeprefix(start): t for name, t in tensors.items() if name.startswith(start)}


def save_plan(folder: Path, model: ImageClassifier, plan: Plan, measured: dict[str, Any]) -> None:
    saved = {
        "format_version": FORMAT_VERSION,
        "model": identity(model),
        "stages": [stage.form._asdict() | {"margin": stage.margin} for stage in plan.stages],
        "weight_bits": plan.quantization.weight_bits,
        "probability_floor": plan.probability_floor,
    }
    tensors = _under("int8", plan.quantization.layers)
    for index, stage in enumerate(plan.stages):
        tensors |= _under(f"head.{index}", {"weight": stage.weight, "bias": stage.bias})
        if stage.familiarity:
            tensors |= _under(f"familiarity.{index}", stage.familiarity.to_tensors())
    if plan.student:
        saved["student"] = plan.student.encoder.config.to_diff_dict()
        tensors |= _under("student", plan.student.encoder.state_dict())
        tensors |= _under("student-int8", plan.student.quantization.layers)
    save_file({k: t.cpu().contiguous().clone() for k, t in tensors.items()}, folder / TENSORS_FILE)
    write_json(folder / PLAN_FILE, saved | {"measured": measured})
    shutil.copymode(folder / PLAN_FILE, folder / TENSORS_FILE)


def load_plan(loaded: Loaded) -> Plan | None:
    """None unless the folder has one for these very weights."""
    folder = loaded.folder
    if not (folder and isinstance(loaded.model, ImageClassifier) and (folder / PLAN_FILE).exists()):
        return None
    saved = read_json(folder / PLAN_FILE)
    if saved["format_version"] > FORMAT_VERSION:
        raise HfVitError(f"{folder / PLAN_FILE} is from a newer hf-vit. Upgrade hf-vit.")
    if saved["model"] != identity(loaded.model):
        say(f"{PLAN_FILE} was made for other weights and is not used. Run `hf-vit optimize` again.")
        return None
    tensors, bits, stages = read_tensors(folder / TENSORS_FILE), saved.get("weight_bits", 8), []
    for index, each in enumerate(saved["stages"]):
        form = Form(tuple(each["size"]), each["int8"], each["merging"], each.get("student", False))
        head, statistics = _part(f"head.{index}", tensors), _part(f"familiarity.{index}", tensors)
        familiarity = Familiarity.from_tensors(statistics) if statistics else None
        stages.append(Stage(form, head["weight"], head["bias"], each["margin"], familiarity))
    student = None
    if config := saved.get("student"):
        config = CLASSIFIERS[config["model_type"]].config_class.from_dict(config)
        encoder = assemble(config, _part("student", tensors))
        student = Student(encoder, Quantization(_part("student-int8", tensors), bits))
    quantization = Quantization(_part("int8", tensors), bits)
    return Plan(stages, quantization, student, saved.get("probability_floor"))
