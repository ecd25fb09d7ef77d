"""A static Space: one page that runs the model's ONNX file in the visitor's browser."""

import tempfile
from pathlib import Path

from hf_vit.data.scaling import Scaling
from hf_vit.errors import HfVitError
from hf_vit.inference.onnx.export import write_onnx
from hf_vit.weights.folder import CLASSIFIER_FILE, LABELS_FILE
from hf_vit.weights.load import Loaded


def browser_model(loaded: Loaded) -> dict[str, bytes]:
    if loaded.preprocessing.scaling != Scaling():
        raise HfVitError(
            "This model scales deep or many-channel images in its own way, which a browser "
            "cannot, so a static Space would answer wrongly. It needs a Gradio Space."
        )
    with tempfile.TemporaryDirectory() as temporary:
        write_onnx(loaded, Path(temporary), int8=False)
        return {name: Path(temporary, name).read_bytes() for name in (CLASSIFIER_FILE, LABELS_FILE)}
