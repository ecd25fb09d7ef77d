"""Each image's nearest neighbours among the features, with no all-pairs matrix."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_vit.features.matrix import Matrix, in_chunks, leading_axes, standardized_sample
from hf_vit.models.fast import product

COMPONENTS, NEIGHBOURS = 128, 10
# Whitening a component takes several images for it. Beyond that it would only blow up noise.
IMAGES_FOR_ONE_COMPONENT = 8
# Images are compared within cells of at most this many, in two different partitions.
CELL_SIZE, PARTITIONS = 2048, 2


class Directions(NamedTuple):
    """Two views of each image, as unit vectors [images, components]."""

    plain: Tensor  # in which a long video's frames lie close together
    whitened: Tensor  # in which what is peculiar to one object counts as much as its class
    dimensions: float  # the number that the whitened view has, in effect


def directions(features: Matrix) -> Directions:
    sample, mean, scale = standardized_sample(features)
    axes, variance = leading_axes(sample, COMPONENTS)
    plain = torch.cat([product(chunk - mean, axes / scale) for chunk in in_chunks(features)])
    trusted = len(sample) // IMAGES_FOR_ONE_COMPONENT
    floor = variance[trusted] if trusted < len(variance) else 0
    softened = variance + floor + 1e-4 * variance[0] + 1e-12
    weights = variance / softened
    dimensions = weights.sum().square() / weights.square().sum().clamp(min=1e-12)
    return Directions(F.normalize(plain), F.normalize(plain / softened.sqrt()), dimensions.item())


def cells(points: Tensor, rows: Tensor, seed: int = 0) -> Iterator[Tensor]:
    """`rows`, halved by 2-means until the parts are small. That seldom cuts a tight cluster."""
    chance, pending = torch.Generator().manual_seed(seed), [rows]
    while pending:
        rows = pending.pop()
        if len(rows) <= CELL_SIZE:
            yield rows
            continue
        sample = points[rows[torch.randint(len(rows), (CELL_SIZE,), generator=chance)]]
        centres = sample[:2]
        for _ in range(5):
            sides = F.one_hot(torch.cdist(sample, centres).argmin(1), 2).float()
            centres = sides.T @ sample / sides.sum(0).clamp(min=1)[:, None]
        lean = points[rows] @ (centres[1] - centres[0])
        boundary = (centres[1].square().sum() - centres[0].square().sum()) / 2
        # A tenth at least, so that the depth stays logarithmic.
        cut = int((lean < boundary).sum().clamp(len(rows) // 10, len(rows) - len(rows) // 10))
        pending += rows[lean.argsort()].split([cut, len(rows) - cut])


class Neighbours(NamedTuple):
    """Each is [images, NEIGHBOURS], the nearest first."""

    rows: Tensor
    likeness: Tensor  # the mean cosine of the two views; minus infinity where there is no neighbour


def nearest(views: Directions, among: Tensor | None = None) -> Neighbours:
    """`among` marks the images that may be neighbours."""
    points = torch.cat([views.plain, views.whitened], dim=1) / math.sqrt(2)
    images, count = len(points), NEIGHBOURS
    found = torch.zeros(images, count, dtype=torch.long)
    likeness = torch.full((images, count), -torch.inf)
    for partition in range(PARTITIONS if images > CELL_SIZE else 1):
        for rows in cells(views.plain, torch.arange(images), partition):
            cosines = product(points[rows], points[rows]).fill_diagonal_(-torch.inf)
            if among is not None:
                cosines[:, ~among[rows]] = -torch.inf
            new_likeness, places = cosines.topk(min(count, len(rows)))
            new, is_known = rows[places], likeness[rows, None].isfinite()
            new_likeness[((new[..., None] == found[rows, None]) & is_known).any(2)] = -torch.inf
            best, places = torch.cat([likeness[rows], new_likeness], 1).topk(count)
            likeness[rows], found[rows] = best, torch.cat([found[rows], new], 1).gather(1, places)
    return Neighbours(found, likeness)
