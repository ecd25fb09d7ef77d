"""Augmentation of whole uint8 batches, on whichever device they are."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms import v2

from hf_vit.data.preprocess import beside

DRAWS = 10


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

    def __call__(self, pixels: Tensor, draws: Tensor) -> Tensor:
        """uint8 [batch, 3, height, width] to float levels of the same shape and range.

        `draws` [batch, DRAWS] are uniform from 0 to 1. They come from outside so that an image's
        luck does not depend on its batch.
        """
        if self.trivial:
            augment = v2.TrivialAugmentWide(interpolation=v2.InterpolationMode.BILINEAR)
            pixels = torch.stack([augment(image) for image in pixels])
        levels, draws = pixels.float(), beside(pixels, draws)
        if self.min_crop < 1 or self.flips != "none":
            grid = F.affine_grid(self._warps(draws), list(levels.shape), align_corners=False)
            levels = F.grid_sample(levels, grid, padding_mode="border", align_corners=False)
        if self.colour:
            factors = 1 + self.colour * (2 * draws[:, 7:] - 1)
            brightness, contrast, saturation = factors.T[..., None, None, None]
            levels = levels * brightness
            levels = levels.mean((1, 2, 3), keepdim=True).lerp(levels, contrast)
            levels = levels.mean(1, keepdim=True).lerp(levels, saturation)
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
