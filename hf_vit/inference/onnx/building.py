"""Putting one ONNX graph together from exported modules and single operators."""

import logging
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from torch import Tensor, nn

# The first with antialiased resizing, and so the oldest that can resize as hf-vit does.
OPSET, IR_VERSION = 18, 8


def exported(module: nn.Module, example: Tensor) -> ir.Graph:
    """With one input, whose batch may have any size."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    shapes = ({0: "batch"},)
    program = torch.onnx.export(
        module.eval(), (example,), dynamic_shapes=shapes, opset_version=OPSET, verbose=False
    )
    assert program is not None
    return program.model.graph


def typed(value: ir.Value, name: str, dtype: ir.DataType, shape: list[int | str]) -> ir.Value:
    value.name, value.dtype, value.shape = name, dtype, ir.Shape(shape)
    return value


class Builder:
    """Collects nodes. `op.Add(x, 1)` adds one, and turns what is no value into a constant."""

    def __init__(self, weights: list[ir.Value] | None = None) -> None:
        self.nodes: list[ir.Node] = []
        self.weights = [] if weights is None else weights  # A branch shares its parent's.

    def constant(self, content: Any) -> ir.Value:
        array = np.asarray(content)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        tensor = ir.tensor(content) if array.dtype.kind == "U" else ir.tensor(array)
        self.weights.append(ir.val(f"constant_{len(self.weights)}", const_value=tensor))
        return self.weights[-1]

    def __getattr__(self, operator: str) -> Any:
        def add(*inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
            values = [
                x if x is None or isinstance(x, ir.Value) else self.constant(x) for x in inputs
            ]
            self.nodes.append(ir.node(operator, values, attributes, num_outputs=outputs))
            return self.nodes[-1].outputs[0] if outputs == 1 else list(self.nodes[-1].outputs)

        return add

    def run(self, graph: ir.Graph, argument: ir.Value) -> list[ir.Value]:
        """Adds a copy of an exported graph."""
        graph = graph.clone()
        graph.inputs[0].replace_all_uses_with(argument)
        outputs, nodes, weights = (
            list(graph.outputs),
            list(graph),
            list(graph.initializers.values()),
        )
        graph.outputs.clear()
        graph.initializers.clear()
        graph.remove(nodes)
        for node in nodes:
            # The exporter notes the path and line of the code behind every node.
            node.metadata_props.clear()
            for value in node.outputs:  # In a branch, the batch is another.
                value.shape = None
        for weight in weights:
            weight.name = f"{weight.name}_{len(self.weights)}"
            self.weights.append(weight)
        self.nodes += nodes
        return outputs

    def branch(self) -> "Builder":
        return Builder(self.weights)

    def as_branch(self, results: list[ir.Value]) -> ir.Graph:
        outputs = [self.Identity(result) for result in results]
        for output in outputs:
            output.dtype = ir.DataType.FLOAT
        return ir.Graph([], outputs, nodes=self.nodes, name="branch")

    def as_model(self, input: ir.Value, outputs: list[ir.Value]) -> ir.Model:
        """Stages that share an encoder store its weights once."""
        graph = ir.Graph(
            [input], outputs, nodes=self.nodes, initializers=self.weights, name="hf-vit"
        )
        domains = {node.domain for node in graph.all_nodes()}
        graph.opset_imports.update(dict.fromkeys(domains, 1) | {"": OPSET})
        model = ir.Model(graph, ir_version=IR_VERSION, producer_name="hf-vit")
        passes.RemoveUnusedNodesPass()(model)
        passes.DeduplicateHashedInitializersPass()(model)
        passes.NameFixPass()(model)
        return model
