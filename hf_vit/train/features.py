"""A run's way to features: ask the store, and encode only what it lacks, on every process."""

import copy
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from accelerate.utils import gather_object

from hf_vit.console import progress
from hf_vit.data.examples import Example, Source
from hf_vit.data.parallel import batched
from hf_vit.data.preprocess import Preprocessing
from hf_vit.features.embedder import Embedder
from hf_vit.features.kept import stored_parts
from hf_vit.features.store import Features, FeatureStore
from hf_vit.models.base import Encoder
from hf_vit.models.config import Part
from hf_vit.train.job import Job

# Each process encodes this many batches between writes.
BATCHES_A_WRITE = 8


def features_of(
    job: Job,
    encoder: Encoder,
    preprocessing: Preprocessing,
    examples: list[Example],
    folder: Path | None = None,
    parts: list[Part] | None = None,
) -> Features | None:
    """By default with all `stored_parts`. Only the first process gets them."""
    parts = parts or stored_parts(encoder)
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
