"""A static Space: one page that runs the model's ONNX file in the visitor's browser."""

import tempfile
from pathlib import Path

from hf_vit.inference.onnx.export import write_onnx
from hf_vit.weights.folder import CLASSIFIER_FILE, LABELS_FILE
from hf_vit.weights.load import Loaded

PAGE_FILES = ("index.html", "page.js")


def static_page(loaded: Loaded) -> dict[str, bytes]:
    files = {name: Path(__file__).with_name(name).read_bytes() for name in PAGE_FILES}
    with tempfile.TemporaryDirectory() as temporary:
        write_onnx(loaded, Path(temporary), int8=False)
        return files | {n: Path(temporary, n).read_bytes() for n in (CLASSIFIER_FILE, LABELS_FILE)}
