"""Near-copies, found from the features alone: video frames, bursts, one thing photographed twice.

Distances are counted against those that are usual within the image's own class, since the images
of some classes all look alike. At 1, two images just count as look-alikes.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np
import torch
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import squareform
from torch import Tensor

from hf_vit.features.neighbours import COMPONENTS, Directions, Neighbours, cells

# The share of a class's usual cosine distance at which look-alikes end, in each view. These best
# recovered the known groups of two training sets: frames of traffic signs, and turned tissue tiles.
PLAIN_REACH, WHITENED_REACH = 0.25, 0.68
# Look-alikes this close are near-copies, in whatever classes they are.
NEAR_COPY = 0.35
# A class's usual distance is the upper quartile of those among this many of its images.
IMAGES_MEASURED = 256
# With fewer images, a class's usual distance is uncertain and each image is a large part of what
# there is to learn from. Its reach shrinks, down to that of near-copies.
IMAGES_FOR_FULL_REACH = 15


class NearCopies:
    def __init__(self, views: Directions, classes: Sequence[Hashable]) -> None:
        self.views = views
        members = defaultdict(list)
        for row, name in enumerate(classes):
            members[name].append(row)
        self._classes = [torch.tensor(rows) for rows in members.values()]
        # With fewer dimensions, strangers more often look alike by chance.
        chance_likeness = (1 - WHITENED_REACH) * math.sqrt(COMPONENTS / max(1, views.dimensions))
        shares = torch.tensor([PLAIN_REACH, max(PLAIN_REACH, 1 - chance_likeness)])
        self._reach = torch.empty(len(classes), 2)  # for each image, in each view
        for rows in self._classes:
            self._reach[rows] = shares * self._usual_distances(rows)

    def _usual_distances(self, rows: Tensor) -> Tensor:
        sample = rows[:: math.ceil(len(rows) / IMAGES_MEASURED)]
        if len(sample) < 3:
            return torch.full((2,), 0.5)
        first, second = torch.triu_indices(len(sample), len(sample), 1)
        distances = [(1 - view[sample] @ view[sample].T)[first, second] for view in self.views[:2]]
        return torch.stack(distances).quantile(0.75, dim=1).clamp(1e-6, 1)

    def pairs(self, neighbours: Neighbours) -> np.ndarray:
        """The near-copies among each image's neighbours, as rows [pairs, 2], the closest first."""
        second, likeness = neighbours
        first = torch.arange(len(second))
        distances = torch.empty(second.shape)
        for place, others in enumerate(second.T):
            apart = torch.stack([1 - (view * view[others]).sum(1) for view in self.views[:2]], 1)
            distances[:, place] = (apart / self._reach.minimum(self._reach[others])).amin(1)
        is_copy = (distances < NEAR_COPY) & likeness.isfinite()
        rows = torch.stack([first[:, None].expand_as(second)[is_copy], second[is_copy]], 1)
        order = distances[is_copy].argsort(stable=True)
        return rows[order].numpy()

    def look_alikes(self) -> list[tuple[int, int]]:
        """Links that make sets within each class, by average linkage, which does not chain."""
        links = []
        for members in self._classes:
            limit = max(NEAR_COPY, min(1, len(members) / IMAGES_FOR_FULL_REACH))
            for rows in cells(self.views.plain, members):
                if len(rows) < 2:
                    continue
                plain, whitened = ((1 - v[rows] @ v[rows].T).clamp(min=0) for v in self.views[:2])
                plain_reach, whitened_reach = self._reach[rows[0]]
                distances = torch.minimum(plain / plain_reach, whitened / whitened_reach)
                tree = linkage(squareform(distances.numpy(), checks=False), "average")
                first_of: dict[int, int] = {}
                for row, cluster in zip(
                    rows.tolist(), fcluster(tree, limit, "distance"), strict=True
                ):
                    if first_of.setdefault(cluster, row) != row:
                        links.append((first_of[cluster], row))
        return links
