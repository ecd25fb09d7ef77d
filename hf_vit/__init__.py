"""From a folder of photos to a published vision transformer that shows why it decided.

Names are imported on first use, as torch takes seconds to load. Using a model class, or importing
`hf_vit.models`, registers the architectures with the Auto classes of transformers.
"""

from importlib import import_module
from typing import Any

__version__ = "0.2.0"

_HOMES = {
    "HfVitError": "errors",
    "Cancelled": "errors",
    "load_image": "data.images",
    "finetune": "train.run",
    "Classifier": "inference.classifier",
    "classify_tiles": "inference.tiles",
    "answer_bag": "inference.bags",
    "Explanation": "inference.explain.explanation",
}


def _model_classes() -> dict[str, type]:
    return import_module("hf_vit.models").CLASSES


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"hf_vit.{_HOMES[name]}"), name)
    if name.startswith("HF") and name in _model_classes():
        return _model_classes()[name]
    if name == "__all__":
        return __dir__()
    raise AttributeError(f"module 'hf_vit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*_HOMES, *_model_classes()]
