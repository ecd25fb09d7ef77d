"""From a folder of photos to a published vision transformer that shows why it decided.

Names are imported on first use, as torch takes seconds to load. Using a model class, or importing
`hf_vit.models`, registers the architectures with the Auto classes of transformers.
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_PARTS = ("Config", "Model", "ForImageClassification")
_HOMES = {
    "HfVitError": "errors",
    "load_image": "data.images",
    "finetune": "train.run",
    "Classifier": "inference.classifier",
    "Explanation": "inference.explanation",
    **{
        f"HF{name}{part}": f"models.{name.lower()}"
        for name in ("ViT", "Linformer", "Swin")
        for part in (*_PARTS, "Backbone")
    },
    **{f"HFVisualTransformer{part}": "models.visual_transformer" for part in _PARTS},
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'hf_vit' has no attribute {name!r}")
    return getattr(import_module(f"hf_vit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
