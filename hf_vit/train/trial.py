"""Whether a larger base, or larger pictures, would pay: heads fitted on a sample tell."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from hf_vit.console import say
from hf_vit.data.examples import Example
from hf_vit.data.splits import assign_folds
from hf_vit.errors import HfVitError
from hf_vit.features.kept import candidate_read_outs
from hf_vit.heads.selection import select_probe
from hf_vit.train.features import features_of
from hf_vit.train.job import Job
from hf_vit.train.sizing import usual_side
from hf_vit.train.start import scaled_side
from hf_vit.train.training_set import TrainingSet, sample_by_class
from hf_vit.weights.load import Loaded, locate

# With each one's download. One learnt from images alone and one from captions, so they differ most.
LARGER_BASES = {"facebook/dinov2-base": "350 MB", "google/siglip2-base-patch16-224": "1.5 GB"}
IMAGES, IMAGES_A_CLASS = 400, 20
# A head that errs this rarely leaves too little to gain, and too little to compare.
ENOUGH_ACCURACY = 0.98
# Two to four times the cost, in training and in use, must lower the loss to this share.
WORTH_THE_COST = 0.9
ENLARGEMENT = 1.5


class Tried(NamedTuple):
    base: Loaded
    loss: float
    accuracy: float

    def beats(self, cheaper: "Tried") -> bool:
        return self.loss < WORTH_THE_COST * cheaper.loss


@dataclass
class Trial:
    """It sees no validation image, so its choices cannot flatter their score."""

    job: Job
    data: TrainingSet
    sample: list[Example]
    folds: torch.Tensor

    @classmethod
    def of(cls, job: Job, data: TrainingSet) -> "Trial | None":
        """None where there is to be no trial, or too few images to judge one."""
        options = job.options
        is_wanted = job.runtime.device.type == "cuda" if options.trial is None else options.trial
        can_judge = "tune" in options.stages and data.validation and not data.has_few_images
        # A time budget rules it out, as nobody can foresee how long a download will take.
        if not (is_wanted and can_judge) or options.minutes:
            return None
        sample = sample_by_class(data.train, IMAGES, IMAGES_A_CLASS, options.seed)
        folds = torch.tensor(assign_folds(sample, options.folds, options.seed))
        return cls(job, data, sample, folds) if (folds >= 0).any() else None

    def attempt(self, base: Loaded) -> Tried:
        features = features_of(self.job, base.encoder, base.preprocessing, self.sample)

        def cross_validate() -> tuple[float, float]:
            assert features is not None
            targets = self.data.targets(self.sample)
            parts = [features.read_out(each.parts) for each in candidate_read_outs(base.encoder)]
            best = select_probe(parts, targets, self.folds, self.job.runtime.device)
            return best.loss, targets.take(best.held_out).accuracy(best.logits)

        tried = Tried(base, *self.job.on_first(cross_validate))
        say(
            f"On {len(self.sample)} images, a head on {base.base_model or 'the base'} at "
            f"{base.preprocessing.size[0]} px is {tried.accuracy:.1%} right, "
            f"with a loss of {tried.loss:.3f}."
        )
        return tried

    def larger_base(self, small: Tried, prepare: Callable[[str], Loaded]) -> Tried:
        """`prepare` loads a base by its name, as the run would use it."""
        if small.accuracy >= ENOUGH_ACCURACY:
            return small
        listed = " and ".join(f"{name} ({size})" for name, size in LARGER_BASES.items())
        say(f"A larger base may do better. Trying {listed}, which are downloaded once.")
        say("To keep the small base, add --model vit.")
        at_hand = self.job.on_first(lambda: list(filter(_is_at_hand, LARGER_BASES)))
        tried = (self.attempt(prepare(name)) for name in at_hand)
        best = min(tried, key=lambda each: each.loss, default=small)
        return best if best.beats(small) else small

    def larger_pictures(self, usual: Tried) -> Tried:
        if usual.accuracy >= ENOUGH_ACCURACY:
            return usual
        base = usual.base
        side = scaled_side(base.encoder, base.preprocessing, ENLARGEMENT)
        larger = self.attempt(replace(base, preprocessing=base.preprocessing.whole_picture(side)))
        return larger if larger.beats(usual) else usual


def has_detail(base: Loaded, data: TrainingSet) -> bool:
    """Whether the images have the pixels to fill larger pictures."""
    side = usual_side(base.preprocessing.scaling, data.train)
    return side >= ENLARGEMENT * min(base.preprocessing.size)


def _is_at_hand(name: str) -> bool:
    try:
        locate(name)
    except HfVitError as error:
        say(f"{error} Going on without it.")
        return False
    return True
