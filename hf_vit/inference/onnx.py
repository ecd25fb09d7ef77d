"""`hf-vit export`: ONNX with a dynamic batch, checked against PyTorch."""

import logging
import os
from pathlib import Path

import torch
from torch import Tensor, nn

from hf_vit.errors import HfVitError, needs_extra
from hf_vit.inference.classifier import Classifier
from hf_vit.weights.folder import EXPORT, LABELS_FILE, ONNX_FILE, check_output, staged, write_json
from hf_vit.weights.load import PROCESSOR_FILE

TOLERANCE = 1e-3  # of the largest logit, or of 1 if that is less


class Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixel_values: Tensor) -> Tensor:
        return self.model(pixel_values).logits


def export_onnx(model: str | os.PathLike, out: Path, overwrite: bool = False) -> float:
    """Returns the largest difference from PyTorch's logits."""
    check_output(out, EXPORT, overwrite)
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    with needs_extra("onnx", "Export"):
        import onnxruntime
        import onnxscript  # noqa: F401  (the exporter's own error for it is a page long)
    classifier = Classifier.from_pretrained(model, device="cpu", dtype="float32", optimized=False)
    network, preprocessing = Logits(classifier.model).eval(), classifier.preprocessing
    noise = torch.Generator().manual_seed(0)
    pixels = torch.randint(256, (3, 3, *preprocessing.size), generator=noise)
    pixels = preprocessing.normalize(pixels)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    program = torch.onnx.export(
        network,
        (pixels[:2],),
        input_names=["pixel_values"],
        output_names=["logits"],
        dynamic_shapes=({0: "batch"},),
        verbose=False,
    )
    assert program is not None
    # The exporter notes the path and line of the code behind every node.
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()
    with staged(out, EXPORT) as folder:
        program.save(folder / ONNX_FILE)
        session = onnxruntime.InferenceSession(
            folder / ONNX_FILE, providers=["CPUExecutionProvider"]
        )
        worst = 0.0
        for batch in (pixels[:1], pixels):
            expected = network(batch).numpy()
            difference = float(
                abs(session.run(None, {"pixel_values": batch.numpy()})[0] - expected).max()
            )
            if not difference <= TOLERANCE * max(1, abs(expected).max()):
                raise HfVitError(
                    f"The export's logits are {difference:.2g} off, so it was not kept."
                )
            worst = max(worst, difference)
        del session
        write_json(folder / PROCESSOR_FILE, preprocessing.to_processor())
        facts = {"labels": classifier.labels, "multi_label": not classifier.task.is_exclusive}
        pooling = classifier.pooling.to_config() if classifier.pooling else {}
        write_json(folder / LABELS_FILE, facts | pooling)
    return worst
