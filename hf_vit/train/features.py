"""A run's way to features: ask the store, and encode only what it lacks, on every process."""

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from accelerate.utils import gather_object

from hf_vit.console import progress
from hf_vit.data.examples import Example, Source
from hf_vit.data.parallel import batched
from hf_vit.data.preprocess import Preprocessing
from hf_vit.features.embedder import Embedder
from hf_vit.features.store import Features, FeatureStore
from hf_vit.models.base import Encoder
from hf_vit.models.config import Part, read_out
from hf_vit.train.job import Job

# Each process encodes this many batches between writes.
BATCHES_A_WRITE = 8


class ReadOut(NamedTuple):
    """What a head reads, as the fields of a config."""

    pooling: str
    extra_pooled_blocks: list[int]

    @property
    def parts(self) -> list[Part]:
        return read_out(*self)


def candidate_read_outs(encoder: Encoder) -> list[ReadOut]:
    """From least to most.

    Earlier blocks tell textures apart, as in tissue or materials, but mislead when a class has
    only a few examples.
    """
    depth = len(encoder.blocks)
    every_sixth = sorted({depth * sixth // 6 - 1 for sixth in range(1, 6)} - {-1})
    poolings = [each for each in encoder.config.poolings if each != "mean"] or ["mean"]
    candidates = [ReadOut(pooling, []) for pooling in poolings]
    for blocks in (every_sixth[-2:], every_sixth):
        if blocks and ReadOut(poolings[-1], blocks) not in candidates:
            candidates.append(ReadOut(poolings[-1], blocks))
    return candidates


def features_of(
    job: Job,
    encoder: Encoder,
    preprocessing: Preprocessing,
    examples: list[Example],
    folder: Path | None = None,
    parts: list[Part] | None = None,
) -> Features | None:
    """By default with every part that a head might read. Only the first process gets them."""
    parts = parts or sorted({*candidate_read_outs(encoder)[-1].parts, *encoder.config.read_out})
    sources = {example.digest: example.source for example in examples}
    store = None
    if job.processes.is_main_process:
        folder = folder or job.features_folder
        store = FeatureStore(folder, encoder, parts, preprocessing, job.runtime)
        job.stores[store.file] = store
    missing = job.on_first(lambda: store.missing(sources) if store else [])
    if missing:
        embedder = Embedder(copy.deepcopy(encoder), preprocessing, job.runtime)
        done = 0
        for features in _encode(job, embedder, parts, [sources[digest] for digest in missing]):
            if store:
                store.add(missing[done : done + len(features)], features)
            done += len(features)
    return store.get([example.digest for example in examples]) if store else None


def _encode(
    job: Job, embedder: Embedder, parts: list[Part], images: list[Source]
) -> Iterator[np.ndarray]:
    """In order. Batches are dealt out in turn, so they are the same on any number of processes."""
    rank, world = job.processes.process_index, job.processes.num_processes
    batches = list(batched(images, job.runtime.batch_size(embedder.preprocessing)))
    mine = embedder.batches(image for batch in batches[rank::world] for image in batch)
    with progress("Reading features", total=len(images)) as bar:
        for turn in batched(batches, BATCHES_A_WRITE * world):
            encoded = []
            for place in range(rank, len(turn), world):
                encoded.append((place, embedder.embed(next(mine).whole(), parts)))
                bar.update(min(len(turn[place]) * world, len(images) - bar.done))
            yield np.concatenate([features for _, features in sorted(gather_object(encoded))])
