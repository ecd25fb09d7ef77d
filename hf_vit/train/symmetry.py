"""Which flips the images bear, so that augmentation never turns one class into another.

Flipping an image negates one part of its description: the difference between the image's and the
flipped image's. If that part tells nothing of the class, a flip destroys nothing.
"""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_vit.data.examples import Example
from hf_vit.data.parallel import map_ahead
from hf_vit.data.splits import unit_numbers
from hf_vit.features.embedder import Embedder
from hf_vit.features.kept import candidate_read_outs
from hf_vit.features.matrix import feature_scale
from hf_vit.train.job import Job
from hf_vit.train.training_set import sample_by_class
from hf_vit.weights.load import Loaded

# A few classes of this many images show more than many classes of one or two.
IMAGES, IMAGES_A_CLASS = 160, 8
# Which way things point shows in small pictures too.
LARGEST_SIDE, THUMBNAIL_SIDE = 112, 16
# In standard deviations. Tissue and skin stayed under 4, and upright photos were over 5.
SIGNIFICANT = 4.5
FLIPS_CHOSEN = {
    "none": "Left and right tell the classes apart, so tuning mirrors no image.",
    "mirror": "Tuning mirrors images, as that changes no class.",
    "all": "The images have no 'up', so tuning flips and turns them.",
}


def agreement(differences: Tensor, belong_together: Tensor) -> float:
    """How far the pairs that belong together point the same way, in standard deviations.

    If flipping made no difference, each image's sign would be a coin toss, and so each pair's.
    """
    directions = F.normalize(differences / feature_scale(differences), dim=1)
    cosines = (directions @ directions.T)[belong_together.triu(1)]
    return cosines.sum().item() / max(1e-6, cosines.norm().item())


def choose_flips(job: Job, base: Loaded, examples: list[Example]) -> str:
    """One of the values of `--flips`."""
    examples = sample_by_class(examples, IMAGES, IMAGES_A_CLASS, job.options.seed)
    preprocessing = base.preprocessing
    pixels = torch.stack(list(map_ahead(preprocessing.load, [each.source for each in examples])))
    side = min(LARGEST_SIDE, *preprocessing.size)
    pixels = F.interpolate(pixels, (side, side), mode="bilinear", antialias=True)
    embedder = Embedder(copy.deepcopy(base.encoder), preprocessing, job.runtime)
    parts = candidate_read_outs(base.encoder)[-1].parts

    def views(images: Tensor) -> list[Tensor]:
        """Pixels tell where things lie, and features which way they point wherever they lie."""
        thumbnails = F.interpolate(images.float(), THUMBNAIL_SIDE, mode="area").flatten(1)
        return [thumbnails, torch.from_numpy(embedder.embed(images, parts))]

    def differences(flipped: Tensor) -> list[Tensor]:
        return [before - after for before, after in zip(upright, views(flipped), strict=True)]

    upright, labels = views(pixels), [set(each.labels or ()) for each in examples]
    unit = torch.tensor(unit_numbers(examples))
    independent = unit[:, None] != unit
    same_class = torch.tensor([[bool(a & b) for a in labels] for b in labels]) & independent

    def tells_the_class(flipped: Tensor) -> bool:
        # What all classes share, such as light from the left, may be flipped without harm.
        centred = (each - each.mean(0) for each in differences(flipped))
        return any(agreement(each, same_class) > SIGNIFICANT for each in centred)

    if tells_the_class(pixels.flip(3)):
        return "none"
    # Turned images help only where new images may be turned too: where there is no "up" at all.
    has_an_up = any(
        agreement(each, same_class) > SIGNIFICANT for each in differences(pixels.flip(2))
    )
    return "mirror" if has_an_up or tells_the_class(pixels.transpose(2, 3)) else "all"
