"""Where a model's training images lie among the features, in aggregate.

This is saved with the model and published with it, so it never holds one image's features.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_vit.features.matrix import ROWS_AT_A_TIME, Matrix, feature_scale, in_chunks, leading_axes
from hf_vit.heads.task import Targets
from hf_vit.models.fast import product

# A class with fewer images has no mean of its own.
FEWEST_IMAGES_AVERAGED = 3
MOST_AXES = 64
# With nearly as many axes as images, the axes would give each image away.
IMAGES_FOR_ONE_AXIS = 4
# As a share of the usual spread. Without it, a nearly constant feature would decide the distance.
NOISE_FLOOR = 0.1


@dataclass
class Statistics:
    """A Gaussian for each class, all with one covariance: a few principal axes and a diagonal."""

    counts: Tensor  # [classes]: the images behind each mean, or 0 where there is none
    means: Tensor  # [classes, width]
    axes: Tensor  # [axes, width], each as long as one standard deviation
    noise: Tensor  # [width]: each feature's standard deviation beyond the axes

    @classmethod
    def measure(
        cls, features: Matrix, targets: Targets, fewest: int = FEWEST_IMAGES_AVERAGED
    ) -> "Statistics | None":
        """With several labels an image, all images count as one class."""
        is_exclusive = targets.task.is_exclusive
        labels = targets.labels if is_exclusive else torch.zeros(len(features), dtype=torch.long)
        counts = labels.bincount(minlength=targets.classes if is_exclusive else 1)
        counts[counts < fewest] = 0
        rows = (counts[labels] > 0).nonzero()[:, 0]
        if not len(rows):
            return None
        sums = torch.zeros(len(counts), features[:1].shape[1])
        for chunk, own in zip(in_chunks(features), labels.split(ROWS_AT_A_TIME), strict=True):
            sums.index_add_(0, own, chunk)
        means = torch.where(counts[:, None] > 0, sums / counts[:, None], 0)
        rows = rows[:: math.ceil(len(rows) / ROWS_AT_A_TIME)]
        sample, sizes = features[rows].float(), counts[labels[rows], None]
        # An image lies closer to a mean that it is part of than a new one would.
        residuals = (sample - means[labels[rows]]).mul_((sizes / (sizes - 1)).sqrt())
        scale = feature_scale(residuals)
        residuals /= scale
        most = max(1, min(MOST_AXES, len(rows) // IMAGES_FOR_ONE_AXIS))
        axes, variance = leading_axes(residuals, most)
        axes = axes * variance.sqrt()[:, None]
        noise = (residuals.square().mean(0) - axes.square().sum(0)).clamp(min=0).sqrt()
        return cls(counts, means, axes * scale, noise * scale)

    def after(self, earlier: "Statistics") -> "Statistics":
        """Together with those of the model that this one continues, whose classes come first."""
        added = len(self.counts) - len(earlier.counts)
        counts, means = F.pad(earlier.counts, (0, added)), F.pad(earlier.means, (0, 0, 0, added))
        total = counts + self.counts
        share = (self.counts / total.clamp(min=1))[:, None]
        larger = max(self, earlier, key=lambda each: int(each.counts.sum()))
        return Statistics(total, means.lerp(self.means, share), larger.axes, larger.noise)

    def sample(self, labels: Tensor, generator: torch.Generator) -> Tensor:
        """Features like those of images of these classes."""
        along_axes = torch.randn(len(labels), len(self.axes), generator=generator) @ self.axes
        beyond = torch.randn(len(labels), len(self.noise), generator=generator) * self.noise
        return self.means[labels] + along_axes + beyond


class Distances:
    """The squared Mahalanobis distance to the nearest class, divided by the number of features."""

    def __init__(self, statistics: Statistics) -> None:
        noise, axes = statistics.noise, statistics.axes
        usual = (noise.square() + axes.square().sum(0)).mean().sqrt()
        self.scale = noise + NOISE_FLOOR * usual + 1e-6
        # By Woodbury's identity, the distance is the plain one, less what lies along these.
        axes = (axes / self.scale).double()
        root = torch.linalg.cholesky(torch.eye(len(axes)) + axes @ axes.T)
        self.axes = torch.linalg.solve_triangular(root, axes, upper=False).float().contiguous()
        means = statistics.means[statistics.counts > 0]
        self.centre = means.mean(0)
        self.means = (means - self.centre) / self.scale
        along_axes = self.means @ self.axes.T
        self.means_along_axes = along_axes, along_axes.square().sum(1)
        self.mean_lengths = self.means.square().sum(1)

    def __call__(self, features: Matrix) -> Tensor:
        return torch.cat([self.of(chunk) for chunk in in_chunks(features)])

    def of(self, features: Tensor) -> Tensor:
        images = (features - self.centre) / self.scale
        plain = _squared_distances(images, self.means, self.mean_lengths)
        along_axes = _squared_distances(product(images, self.axes), *self.means_along_axes)
        return (plain - along_axes).amin(1) / len(self.scale)


def _squared_distances(points: Tensor, means: Tensor, mean_lengths: Tensor) -> Tensor:
    """`mean_lengths` are squared too."""
    return points.square().sum(1, keepdim=True) - 2 * product(points, means) + mean_lengths
