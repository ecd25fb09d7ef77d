"""The two graphs: pixel values to logits, and a picture to its probabilities and verdict."""

import json
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import torch
import torch.nn.functional as F
from onnx_ir import DataType, Value
from torch import Tensor, nn

from hf_vit.data.preprocess import Preprocessing
from hf_vit.heads.task import Task
from hf_vit.heads.verdicts import LEAST_CONFIDENCE, SURE, UNKNOWN, UNSURE
from hf_vit.inference.onnx.building import Builder, exported, typed
from hf_vit.inference.onnx.int8 import quantize
from hf_vit.inference.optimized.cascade import Cascade, Stage, features_at

# As Pillow and torch resize.
RESAMPLING: dict[str, dict[str, Any]] = {
    "bilinear": {"mode": "linear"},
    "bicubic": {"mode": "cubic", "cubic_coeff_a": -0.5},
}


class _Stage(nn.Module):
    def __init__(self, cascade: Cascade, stage: Stage) -> None:
        super().__init__()
        self.encoder, self.stage, self.task = (
            cascade.encoders(stage.form).floats,
            stage,
            cascade.task,
        )
        self.own_side, self.familiarity = cascade.preprocessing.size[0], stage.familiarity
        self.distances = stage.familiarity.distances if stage.familiarity else None

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The logits, each image's strangeness, and whether it goes on to the next stage."""
        features = features_at(self.encoder, self.stage.form, inputs, self.own_side)
        logits = F.linear(features, self.stage.weight, self.stage.bias)
        strangeness = torch.zeros_like(logits[:, 0])
        if self.familiarity and self.distances:
            strangeness = self.distances.of(features) / self.familiarity.distance_limit
        return logits, strangeness, self.task.margins(logits) < self.stage.margin


class ExportedStage(NamedTuple):
    size: tuple[int, int]
    graph: ir.Graph


class Graphs:
    def __init__(self, cascade: Cascade, labels: list[str], int8: bool) -> None:
        self.cascade, self.labels, self.stages = cascade, labels, list[ExportedStage]()
        for stage in cascade.stages:
            graph = exported(_Stage(cascade, stage), torch.zeros(2, 3, *stage.form.size))
            if int8:
                quantize(graph)
            self.stages.append(ExportedStage(stage.form.size, graph))

    def _answers(self, op: Builder, inputs: Value, first: int = 0) -> list[Value]:
        """Logits and strangeness, from this stage or, where it is unsure, from a later one."""
        stage, resized = self.stages[first], inputs
        if stage.size != self.cascade.preprocessing.size:
            resized = _resized(op, inputs, list(stage.size), [2, 3], "bicubic")
        *answers, is_unsure = op.run(stage.graph, resized)
        if first + 1 == len(self.stages):
            return answers
        rows, later = op.Transpose(op.NonZero(is_unsure)), op.branch()
        better = self._answers(later, later.GatherND(inputs, rows), first + 1)
        merged = [later.ScatterND(old, rows, new) for old, new in zip(answers, better, strict=True)]
        return op.If(
            op.Greater(op.Size(rows), 0),
            then_branch=later.as_branch(merged),
            else_branch=op.branch().as_branch(answers),
            outputs=2,
        )

    def model(self) -> ir.Model:
        op, size = Builder(), self.cascade.preprocessing.size
        inputs = typed(Value(), "pixel_values", DataType.FLOAT, ["batch", 3, *size])
        logits = op.Identity(self._answers(op, inputs)[0])
        return op.as_model(
            inputs, [typed(logits, "logits", DataType.FLOAT, ["batch", len(self.labels)])]
        )

    def classifier(self) -> ir.Model:
        op, task, floor = Builder(), self.cascade.task, self.cascade.probability_floor
        image = typed(Value(), "image", DataType.UINT8, ["height", "width", 3])
        answers = self._answers(op, _preprocessed(op, image, self.cascade.preprocessing))
        logits, strangeness = (op.Gather(each, 0) for each in answers)
        probabilities = op.Softmax(logits) if task.is_exclusive else op.Sigmoid(logits)
        if floor is None:
            verdict = op.Gather([""], 0)
        else:
            verdict = _verdict(op, probabilities, strangeness, floor, task)
        outputs = [
            typed(probabilities, "probabilities", DataType.FLOAT, [len(self.labels)]),
            typed(verdict, "verdict", DataType.STRING, []),
        ]
        model = op.as_model(image, outputs)
        model.metadata_props["labels"] = json.dumps(self.labels)
        model.metadata_props["multi_label"] = json.dumps(not task.is_exclusive)
        return model


def _resized(op: Builder, x: Value, sizes: Value | list[int], axes: list[int], how: str) -> Value:
    options = {"antialias": 1, "exclude_outside": 1, **RESAMPLING[how]}
    return op.Resize(x, None, None, sizes, axes=axes, **options)


def _preprocessed(op: Builder, image: Value, preprocessing: Preprocessing) -> Value:
    """`Preprocessing.fit` and `normalize`, to a batch of one."""
    size, target = list(preprocessing.size), preprocessing.resize or preprocessing.size
    if isinstance(target, int):
        sides = op.Shape(image, end=2)
        sizes = op.Div(op.Mul(sides, target), op.ReduceMin(sides))
    else:
        sizes = op.constant(target)
    batch = op.Unsqueeze(op.Transpose(image, perm=[2, 0, 1]), [0])
    resized = _resized(op, batch, sizes, [2, 3], preprocessing.resample)
    corner = op.Div(op.Sub(sizes, size), 2)
    cropped = op.Reshape(op.Slice(resized, corner, op.Add(corner, size), [2, 3]), [1, 3, *size])
    mean, std = np.array([preprocessing.mean, preprocessing.std])[..., None, None] * 255
    return op.Div(op.Sub(op.Cast(cropped, to=DataType.FLOAT), mean), std)


def _verdict(
    op: Builder, probabilities: Value, strangeness: Value, floor: float, task: Task
) -> Value:
    """`verdicts_of`, for one image."""
    if task.is_exclusive:
        best_two = op.TopK(probabilities, [2], outputs=2)[0]
        confidence, runner_up = op.Gather(best_two, 0), op.Gather(best_two, 1)
    else:
        confidence = op.ReduceMin(op.Max(probabilities, op.Sub(1.0, probabilities)), keepdims=0)
        runner_up = op.Sub(1.0, confidence)
    is_sure = op.And(op.GreaterOrEqual(confidence, LEAST_CONFIDENCE), op.Less(runner_up, floor))
    place = op.Where(op.Greater(strangeness, 1.0), 2, op.Cast(is_sure, to=DataType.INT64))
    return op.Gather([UNSURE, SURE, UNKNOWN], place)
