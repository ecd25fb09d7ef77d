"""An encoder's matrix products in int8, as ONNX Runtime's MatMulNBits.

It scales weights and inputs in short blocks, so it needs no images, bears outlier channels, and
gives an image the same answer in any batch.
"""

import numpy as np
import onnx_ir as ir

# Longer blocks are faster, but rows are padded to whole blocks.
LONG_BLOCK, SHORT_BLOCK = 128, 64
INT8_ARITHMETIC = 4  # as `accuracy_level`
ZERO_POINT = 128  # the operator's default


def _blocks(weight: np.ndarray, block: int) -> tuple[np.ndarray, np.ndarray]:
    """From [inputs, outputs]: codes [outputs, blocks, block], and each block's scale."""
    inputs, outputs = weight.shape
    blocks = np.pad(weight.T, ((0, 0), (0, -inputs % block))).reshape(outputs, -1, block)
    scales = np.abs(blocks).max(2).clip(1e-12) / 127
    return ((blocks / scales[..., None]).round() + ZERO_POINT).astype(np.uint8), scales


def _is_on_tokens(node: ir.Node) -> bool:
    """The head and the verdict work on one row an image, and keep their precision."""
    shape = node.outputs[0].shape
    return node.op_type == "MatMul" and shape is not None and len(shape) > 2


def quantize(graph: ir.Graph) -> None:
    for node in graph:
        weight = node.inputs[1] if _is_on_tokens(node) else None
        if weight is None or weight.const_value is None or len(weight.const_value.shape) != 2:
            continue
        matrix = weight.const_value.numpy()
        block = SHORT_BLOCK if len(matrix) % LONG_BLOCK else LONG_BLOCK
        parts = [
            ir.val(f"{node.name}_{name}", const_value=ir.tensor(array))
            for name, array in zip(("codes", "scales"), _blocks(matrix, block), strict=True)
        ]
        for part in parts:
            graph.register_initializer(part)
        shape = {"K": matrix.shape[0], "N": matrix.shape[1], "block_size": block}
        attributes = shape | {"bits": 8, "accuracy_level": INT8_ARITHMETIC}
        inputs = [node.inputs[0], *parts]
        new = ir.node("MatMulNBits", inputs, attributes, domain="com.microsoft")
        ir.convenience.replace_nodes_and_values(
            graph, node, [node], [new], node.outputs, new.outputs
        )
