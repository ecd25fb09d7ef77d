"""Augmentation of whole uint8 batches, on whichever device they are."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_vit.data.preprocess import send
from hf_vit.data.trivial_augment import distortions, recolour

DRAWS = 12  # for each image: 7 for its crop and flips, 3 for its colours, 2 for TrivialAugment


def blend(batch: Tensor, share: Tensor | float) -> Tensor:
    """Each entry with this share of the one before it, as in mixup."""
    return batch.lerp(batch.roll(1, 0), share)


def _warped(levels: Tensor, warps: Tensor, height: int, width: int) -> Tensor:
    """Beyond its edges, a picture repeats its border."""
    # `F.affine_grid`, as a sum of rows and columns, which is ten times as fast on a CPU.
    ys, xs = ((torch.arange(n, device=warps.device) * 2 + 1) / n - 1 for n in (height, width))
    by_x, by_y, shift = warps[..., None, None].unbind(2)
    places = by_x * xs + (by_y * ys[:, None] + shift)
    # `padding_mode="border"` does the same, but Apple's GPUs lack it.
    for along, side in zip(places.unbind(1), (levels.shape[3], levels.shape[2]), strict=True):
        along.clamp_(1 / side - 1, 1 - 1 / side)
    return F.grid_sample(levels, places.permute(0, 2, 3, 1), align_corners=False)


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
        levels, warps = pixels.float(), self._warps(draws)
        if self.trivial:
            levels = recolour(levels, draws[:, 10:])
            warps = warps @ distortions(draws[:, 10:], *levels.shape[-2:])
        if self.trivial or self.min_crop < 1 or self.flips != "none" or size != levels.shape[-2:]:
            levels = _warped(levels, send(warps, pixels.device), *size)
        if self.colour:
            factors = send(1 + self.colour * (2 * draws[:, 7:10] - 1), pixels.device)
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
