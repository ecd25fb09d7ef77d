"""The one definition of the pixels that a model sees. It is saved as a stock ViTImageProcessor."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from hf_vit.data.images import Decoded, ImageInput, decode, decoding
from hf_vit.data.scaling import Scaling
from hf_vit.errors import HfVitError

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
RESAMPLING = {Image.Resampling.BILINEAR: "bilinear", Image.Resampling.BICUBIC: "bicubic"}
# A strip longer than this many times its width is cut before resizing, which would enlarge it all.
MAX_ASPECT = 16


@dataclass(frozen=True)
class Preprocessing:
    """Resize, crop the centre, normalize.

    Args:
        size: Height and width of the model's input.
        resize: The length of the shorter side, or a height and width, before the crop.
            None squeezes the whole picture into `size`.
    """

    size: tuple[int, int] = (224, 224)
    resize: int | tuple[int, int] | None = None
    resample: str = "bicubic"
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    scaling: Scaling = field(default_factory=Scaling)

    @classmethod
    def from_processor(cls, saved: dict[str, Any]) -> Self:
        """From a preprocessor_config.json. What it leaves out has ViTImageProcessor's default."""
        kind = saved.get("image_processor_type") or saved.get("feature_extractor_type") or "ViT"
        if kind.startswith("ConvNext"):  # ResNets use it.
            side = (
                saved["size"]["shortest_edge"] if isinstance(saved["size"], dict) else saved["size"]
            )
            saved = saved | {"size": side}
            if side < 384:
                shortest = {"shortest_edge": int(side / saved.get("crop_pct", 0.875))}
                saved |= {"size": shortest, "do_center_crop": True, "crop_size": side}
        size, resample = saved.get("size", 224), saved.get("resample", 2)
        crops = saved.get("do_center_crop", False)
        if (
            not kind.startswith(("ViT", "Bit", "DeiT", "ConvNext", "CLIP", "SiglipI", "DINOv3ViT"))
            or not saved.get("do_resize", True)
            or resample not in RESAMPLING
            or (isinstance(size, dict) and "height" not in size and not crops)
        ):
            raise HfVitError(f"This preprocessing is not supported: {kind}, size {size}.")
        if isinstance(size, dict) and "shortest_edge" in size:
            size = size["shortest_edge"]
        elif not (kind.startswith(("Bit", "CLIP")) and isinstance(size, int)):
            size = _pair(size)
        mean, std = np.zeros(3), np.ones(3)
        if saved.get("do_normalize", True):
            mean, std = mean + saved.get("image_mean", 0.5), std * saved.get("image_std", 0.5)
        scale = 255 * (saved.get("rescale_factor", 1 / 255) if saved.get("do_rescale", True) else 1)
        return cls(
            size=_pair(saved["crop_size"] if crops else size),
            resize=size if crops else None,
            resample=RESAMPLING[resample],
            mean=tuple((mean / scale).tolist()),
            std=tuple((std / scale).tolist()),
            scaling=Scaling.from_saved(saved),
        )

    def to_processor(self) -> dict[str, Any]:
        def sides(size: int | tuple[int, int]) -> dict[str, int]:
            if isinstance(size, int):
                return {"shortest_edge": size}
            return {"height": size[0], "width": size[1]}

        return {
            "image_processor_type": "ViTImageProcessor",
            "do_convert_rgb": True,
            "do_resize": True,
            "size": sides(self.resize or self.size),
            "resample": next(int(code) for code, n in RESAMPLING.items() if n == self.resample),
            "do_center_crop": self.resize is not None,
            "crop_size": sides(self.size),
            "do_rescale": True,
            "rescale_factor": 1 / 255,
            "do_normalize": True,
            "image_mean": list(self.mean),
            "image_std": list(self.std),
            **self.scaling.to_saved(),
        }

    def whole_picture(self, side: int) -> Self:
        """The same colours, with nothing cropped away."""
        return replace(self, size=(side, side), resize=None)

    def at_size(self, size: tuple[int, int]) -> Self:
        """The same part of the picture, in another number of pixels."""
        resize, scale = self.resize, size[0] / self.size[0]
        if isinstance(resize, int):
            resize = max(round(resize * scale), *size)
        elif resize:
            resize = max(round(resize[0] * scale), size[0]), max(round(resize[1] * scale), size[1])
        return replace(self, size=size, resize=resize)

    @property
    def _min_side(self) -> int:
        """With half as much again in hand, a JPEG's own reduction barely changes the result."""
        return max(224, *_pair(self.resize or self.size)) * 3 // 2

    def decode(self, source: ImageInput) -> Decoded:
        return decode(source, self.scaling, self._min_side)

    def _geometry(self, width: int, height: int) -> tuple[int, int, int, int]:
        """Height and width after resizing, and the top and left of the crop."""
        target = self.resize or self.size
        if isinstance(target, int):
            short = min(width, height)
            target = (target * height // short, target * width // short)
        return (*target, (target[0] - self.size[0]) // 2, (target[1] - self.size[1]) // 2)

    def seen_box(self, width: int, height: int) -> tuple[float, float, float, float]:
        """Left, top, right and bottom of what the model sees, as shares of the picture."""
        rows, columns, top, left = self._geometry(width, height)
        right, bottom = left + self.size[1], top + self.size[0]
        return left / columns, top / rows, right / columns, bottom / rows

    def fit(self, image: Image.Image) -> Tensor:
        """uint8 [3, height, width] from a loaded image."""
        if isinstance(self.resize, int) and max(image.size) > MAX_ASPECT * min(image.size):
            x, y = (max(0, side - MAX_ASPECT * min(image.size)) // 2 for side in image.size)
            image = image.crop((x, y, image.width - x, image.height - y))
        rows, columns, top, left = self._geometry(*image.size)
        pixels = torch.from_numpy(np.array(image)[None]).permute(0, 3, 1, 2)
        pixels = F.interpolate(pixels, (rows, columns), mode=self.resample, antialias=True)
        return pixels[0, :, top : top + self.size[0], left : left + self.size[1]]

    def load(self, source: ImageInput) -> Tensor:
        with decoding(source, self.scaling, self._min_side) as decoded:
            return self.fit(decoded.image)

    def normalize(self, pixels: Tensor) -> Tensor:
        """Levels from 0 to 255, on any device, to the model's float input."""
        mean, std = send(torch.tensor([self.mean, self.std])[..., None, None] * 255, pixels.device)
        return pixels.to(torch.float32, copy=True).sub_(mean).div_(std)


def send(values: Tensor, device: torch.device) -> Tensor:
    """From the CPU to `device`, without waiting for a GPU to finish its work."""
    if device.type == "cuda":
        return values.pin_memory().to(device, non_blocking=True)
    return values.to(device)


def _pair(size: Any) -> tuple[int, int]:
    if isinstance(size, dict):
        return size["height"], size["width"]
    return (size, size) if isinstance(size, int) else (size[0], size[1])
