"""What timm's checkpoints have in common."""

import math

from hf_vit.data.preprocess import RESAMPLING, Preprocessing
from hf_vit.errors import HfVitError
from hf_vit.weights.sources.common import (
    Json,
    square,
)

TIMM_NAMES = [(r"^head\.fc\.", "head.")]


def check_model_args(saved: Json, understood: str = "") -> Json:
    """timm keeps the design in the name, and any changes to it in `model_args`."""
    arguments = saved.get("model_args") or {}
    if unknown := arguments.keys() - {"num_classes", "drop_path_rate", *understood.split()}:
        raise HfVitError(f"timm's model_args {', '.join(sorted(unknown))} are not supported.")
    return arguments


def timm_labels(saved: Json) -> dict[int, str] | None:
    count = saved.get("num_classes", saved["pretrained_cfg"].get("num_classes", 0))
    labels = saved.get("label_names") or saved["pretrained_cfg"].get("label_names")
    if isinstance(labels, dict):
        labels = [labels.get(str(index), f"LABEL_{index}") for index in range(count)]
    if not labels and count == 1000:  # ImageNet, as timm itself assumes
        from torchvision.models import ViT_B_16_Weights

        labels = ViT_B_16_Weights.IMAGENET1K_V1.meta["categories"]
    return dict(enumerate(labels or (f"LABEL_{index}" for index in range(count)))) or None


def timm_preprocessing(saved: Json) -> Preprocessing:
    source = saved["pretrained_cfg"]
    side = square("input_size", source["input_size"][1:])
    before_crop = math.floor(side / source.get("crop_pct", 0.875))
    mode, resample = source.get("crop_mode", "center"), source["interpolation"]
    if mode not in ("center", "squash") or resample not in RESAMPLING.values():
        raise HfVitError(f"crop_mode={mode!r} with {resample} resizing is not supported.")
    resize = before_crop if mode == "center" else (before_crop, before_crop)
    return Preprocessing(
        (side, side), resize, resample, tuple(source["mean"]), tuple(source["std"])
    )
