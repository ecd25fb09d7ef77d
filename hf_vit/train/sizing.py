"""The side of the model's input, where the user has left it open."""

import copy
import math
import statistics
import time
from dataclasses import replace

from hf_vit.data.catalog import Catalog
from hf_vit.data.examples import Example
from hf_vit.data.images import decoding
from hf_vit.data.parallel import map_ahead
from hf_vit.data.scaling import Scaling
from hf_vit.errors import HfVitError
from hf_vit.features.embedder import Embedder
from hf_vit.features.runtime import Runtime
from hf_vit.train.job import Job
from hf_vit.train.start import Start
from hf_vit.train.training_set import has_few_images
from hf_vit.weights.load import Loaded

IMAGES_MEASURED = 64
# With fewer patches along a side, a pretrained ViT sees too little, however small the images are.
FEWEST_CELLS = 7
# Of a time budget, the first pass may take this much, or this much where tuning is to follow.
SHARE_FOR_A_HEAD, SHARE_BEFORE_TUNING = 0.85, 0.15


def _resized(base: Loaded, side: float) -> Loaded:
    """To whole cells, and never enlarged."""
    cell, most = base.encoder.grids(*base.preprocessing.size)[-1].cell, min(base.preprocessing.size)
    side = min(most, cell * max(FEWEST_CELLS, math.ceil(side / cell)))
    return replace(base, preprocessing=base.preprocessing.whole_picture(side))


def _spread(examples: list[Example], count: int) -> list[Example]:
    """The same sample however the files are named."""
    return sorted(examples, key=lambda example: example.digest)[:count]


def usual_side(scaling: Scaling, examples: list[Example]) -> int:
    """The median of the images' longer sides."""

    def longer_side(example: Example) -> int:
        with decoding(example.source, scaling, min_side=1) as decoded:
            return max(decoded.full_size)

    return statistics.median_high(map_ahead(longer_side, _spread(examples, IMAGES_MEASURED)))


def _seconds_an_image(base: Loaded, examples: list[Example], runtime: Runtime) -> float:
    embedder = Embedder(copy.deepcopy(base.encoder), base.preprocessing, runtime)
    sample = _spread(examples, max(2, runtime.batch_size(base.preprocessing) // 4))
    for _ in range(2):  # The first time packs the weights.
        start = time.monotonic()
        for batch in embedder.batches(example.source for example in sample):
            embedder.embed(batch.whole())
    return (time.monotonic() - start) / len(sample)


def fitted_to_clock(
    base: Loaded, examples: list[Example], job: Job, may_shrink: bool
) -> tuple[int, float]:
    """The side that the budget allows, and the seconds for one image at that side."""
    clock, processes = replace(job.clock), job.processes.num_processes
    clock.seconds_an_image = _seconds_an_image(base, examples, job.runtime) / processes
    share = SHARE_BEFORE_TUNING if "tune" in job.options.stages else SHARE_FOR_A_HEAD
    allowed, needed = max(0, share * clock.seconds_left()), clock.seconds_for_a_head()
    if may_shrink and needed > allowed:  # Time grows with the square of the side.
        base = _resized(base, min(base.preprocessing.size) * math.sqrt(allowed / needed))
        clock.seconds_an_image = _seconds_an_image(base, examples, job.runtime) / processes
    if (overrun := clock.seconds_for_a_head() - clock.seconds_left()) > 0:
        assert clock.minutes is not None
        least = math.ceil(10 * (clock.minutes + 1.2 * overrun / 60)) / 10
        raise HfVitError(
            f"Reading {len(examples):,} images once would overrun --minutes {clock.minutes:g}.\n"
            f"Give at least --minutes {least:g}, or a smaller --image-size."
        )
    return min(base.preprocessing.size), clock.seconds_an_image


def sized(start: Start, catalog: Catalog, job: Job) -> Loaded:
    """`start.loaded` at the run's size. With a time budget, the job's clock learns the pace."""
    options, base, examples = start.options, start.loaded, catalog.examples
    may_shrink = start.is_size_open
    # A head alone does better on enlarged images, and with few images that is all there will be.
    train = catalog.split("train")
    will_tune = "tune" in options.stages and not options.converts
    is_few = has_few_images(len(train), len(catalog.classes("train")))
    if may_shrink and will_tune and not is_few and catalog.split("validation"):
        # Enlarging adds no detail, and tuning learns more from more steps on small pictures.
        base = _resized(base, usual_side(base.preprocessing.scaling, train))
    if options.minutes is not None:
        job.clock.images = len(examples)
        side, job.clock.seconds_an_image = job.on_first(
            lambda: fitted_to_clock(base, examples, job, may_shrink)
        )
        base = _resized(base, side) if may_shrink else base
    return base
