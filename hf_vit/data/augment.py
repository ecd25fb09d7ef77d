"""Augmentation of whole uint8 batches, on whichever device they are."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms import v2

from hf_vit.data.preprocess import send

DRAWS = 10


def blend(batch: Tensor, share: Tensor | float) -> Tensor:
    """Each entry with this share of the one before it, as in mixup."""
    return batch.lerp(batch.roll(1, 0), share)


def _sampling_grid(warps: Tensor, height: int, width: int) -> Tensor:
    """`F.affine_grid`, as a sum of rows and columns, which is ten times as fast on a CPU."""
    ys, xs = ((torch.arange(n, device=warps.device) * 2 + 1) / n - 1 for n in (height, width))
    by_x, by_y, shift = warps[..., None, None].unbind(2)
    return (by_x * xs + (by_y * ys[:, None] + shift)).permute(0, 2, 3, 1)


@dataclass(frozen=True)
class Augmentation:
    """
    Args:
        min_crop: The smallest share of the picture that a random crop keeps.
        flips: "mirror" for left and right; "all" adds up and down and quarter turns.
        colour: The largest relative change in brightness, contrast and saturation.
        trivial: Add TrivialAugment, which is strong enough for training from scratch.
    """

    min_crop: float = 1.0
    flips: str = "none"
    colour: float = 0.0
    trivial: bool = False

    def __call__(self, pixels: Tensor, draws: Tensor, size: tuple[int, int]) -> Tensor:
        """uint8 [batch, 3, height, width] to float levels of the same range, at `size`.

        `draws` [batch, DRAWS] are uniform from 0 to 1. They come from outside so that an image's
        luck does not depend on its batch.
        """
        if self.trivial:
            augment = v2.TrivialAugmentWide(interpolation=v2.InterpolationMode.BILINEAR)
            pixels = torch.stack([augment(image) for image in pixels])
        levels, draws = pixels.float(), send(draws, pixels.device)
        if self.min_crop < 1 or self.flips != "none" or size != levels.shape[-2:]:
            grid = _sampling_grid(self._warps(draws), *size)
            levels = F.grid_sample(levels, grid, padding_mode="border", align_corners=False)
        if self.colour:
            factors = 1 + self.colour * (2 * draws[:, 7:] - 1)
            brightness, contrast, saturation = factors.T[..., None, None, None]
            # All three are linear, so they make one pass over the colours.
            grey, gain = levels.mean(1, keepdim=True), brightness * contrast
            lift = (brightness - gain) * grey.mean((2, 3), keepdim=True)
            levels = lift.addcmul(grey, gain - gain * saturation).addcmul(levels, gain * saturation)
        return levels.clamp_(0, 255)

    def _warps(self, draws: Tensor) -> Tensor:
        """A crop, a flip and a turn for each image, as one affine map [batch, 2, 3]."""
        area = 1 - (1 - self.min_crop) * draws[:, :1]
        aspect = (4 / 3 if self.min_crop < 1 else 1) ** (draws[:, 1:2] - 0.5)
        sides = (area.sqrt() * torch.cat([aspect, 1 / aspect], 1)).clamp(max=1)
        centre = (1 - sides) * (2 * draws[:, 2:4] - 1)
        coins = draws[:, 4:7] < 0.5  # mirror, upside down, transpose
        coins[:, {"none": 0, "mirror": 1, "all": 3}[self.flips] :] = False
        scaling = torch.diag_embed(torch.where(coins[:, :2], -sides, sides))
        scaling = torch.where(coins[:, 2, None, None], scaling.flip(2), scaling)
        return torch.cat([scaling, centre[..., None]], 2)
