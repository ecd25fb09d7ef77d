"""TrivialAugment (Müller and Hutter, arXiv 2103.10158): one change an image, of any strength.

Each change is made to all of a batch's images that drew it at once, as a GPU needs.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms.v2 import functional as images

from hf_vit.data.preprocess import send

# The ranges of the paper's wide space. A strength runs from −1 to 1.
LARGEST_FACTOR, LARGEST_SHEAR, LARGEST_TURN = 0.99, 0.99, math.radians(135)
LARGEST_SHIFT, MOST_BITS_DROPPED = 32, 6  # in pixels, and of 8


def _away_from(plain: Callable[[Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda levels, strength: plain(levels).lerp(levels, 1 + LARGEST_FACTOR * strength)


def _posterized(levels: Tensor, strength: Tensor) -> Tensor:
    return levels - levels % 2 ** (MOST_BITS_DROPPED * strength.abs()).round()


COLOUR_CHANGES: list[Callable[[Tensor, Tensor], Tensor]] = [
    _away_from(torch.zeros_like),  # brightness
    _away_from(lambda levels: levels.mean(1, keepdim=True)),  # colour
    _away_from(lambda levels: levels.mean((1, 2, 3), keepdim=True)),  # contrast
    _away_from(lambda levels: F.avg_pool2d(levels, 3, 1, 1, count_include_pad=False)),  # sharpness
    _posterized,
    lambda levels, strength: levels.where(levels < 255 * (1 - strength.abs()), 255 - levels),
    lambda levels, _: images.autocontrast(levels / 255) * 255,
    lambda levels, _: images.equalize(levels.byte()).float(),
]
# After those come the changes of shape, and last of all no change.
SHEAR_X, SHEAR_Y, SHIFT_X, SHIFT_Y, TURN, NOTHING = range(len(COLOUR_CHANGES), 14)


def _choices(draws: Tensor) -> tuple[Tensor, Tensor]:
    """From two uniform draws for each image: its change, and its strength."""
    return (draws[:, 0] * (NOTHING + 1)).long(), 2 * draws[:, 1] - 1


def recolour(levels: Tensor, draws: Tensor) -> Tensor:
    """`draws` are on the CPU, so that choosing the images never waits for the device."""
    changes, strengths = _choices(draws)
    order = changes.argsort()
    counts = changes.bincount(minlength=NOTHING + 1).tolist()
    rows, strengths = send(order, levels.device), send(strengths[order], levels.device)
    parts = zip(COLOUR_CHANGES, rows.split(counts), strengths.split(counts), strict=False)
    levels = levels.clone()
    for change, own, strength in parts:
        if len(own):
            levels[own] = change(levels[own], strength[:, None, None, None])
    return levels.clamp_(0, 255)


def distortions(draws: Tensor, height: int, width: int) -> Tensor:
    """Affine maps [batch, 3, 3] of a picture that spans −1 to 1."""
    changes, strengths = _choices(draws)
    shear_x, shear_y, shift_x, shift_y, turn = (
        strengths * (changes == kind) for kind in range(SHEAR_X, NOTHING)
    )
    cosine, sine = (LARGEST_TURN * turn).cos(), (LARGEST_TURN * turn).sin()
    maps = torch.eye(3).repeat(len(draws), 1, 1)
    maps[:, 0] = torch.stack(
        [cosine, LARGEST_SHEAR * shear_x - sine, shift_x * 2 * LARGEST_SHIFT / width], 1
    )
    maps[:, 1] = torch.stack(
        [LARGEST_SHEAR * shear_y + sine, cosine, shift_y * 2 * LARGEST_SHIFT / height], 1
    )
    return maps
