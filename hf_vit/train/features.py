"""One pass of the frozen encoder over the images, kept on disk and resumed where it stopped."""

import copy
import os

import numpy as np
import torch
from accelerate.utils import gather_object
from torch import Tensor

from hf_vit.console import progress
from hf_vit.data.examples import Example
from hf_vit.data.parallel import batched
from hf_vit.errors import HfVitError
from hf_vit.inference.runtime import pixel_batches, within_memory
from hf_vit.train.job import Job
from hf_vit.weights.load import Loaded

# Each process encodes this many batches between writes.
BATCHES_A_WRITE = 8


def extract_features(
    job: Job, loaded: Loaded, examples: list[Example], resume: bool = True
) -> Tensor | None:
    """fp16 [images, pooled size], mapped from the disk. Only the first process gets them."""
    runtime, preprocessing, processes = job.runtime, loaded.preprocessing, job.processes
    encoder = copy.deepcopy(loaded.encoder).eval()
    runtime.place(encoder)
    file, width = (
        job.work / ("features.f16" if resume else "scratch.f16"),
        encoder.config.pooled_size,
    )
    size, world = runtime.batch_size(preprocessing), processes.num_processes
    stride = size * BATCHES_A_WRITE * world

    def keep_whole_writes() -> int:
        file.touch()
        rows = file.stat().st_size // (2 * width) if resume else 0
        rows = rows if rows == len(examples) else rows // stride * stride
        os.truncate(file, rows * 2 * width)
        return rows

    done = job.on_first(keep_whole_writes)
    # Batches are dealt out in turn, so that they are the same on any number of processes.
    dealt = list(batched(examples[done:], size))
    mine = (each.source for batch in dealt[processes.process_index :: world] for each in batch)
    batches = pixel_batches(mine, preprocessing, size)
    with progress("Reading features", total=len(examples) - done) as bar:
        for turn in batched(dealt, BATCHES_A_WRITE * world):
            parts = []
            for place in range(processes.process_index, len(turn), world):
                pixels = preprocessing.normalize(runtime.send(next(batches).whole()))
                with torch.inference_mode(), runtime.autocast():
                    pooled = within_memory(
                        lambda x: encoder(x, pooled_only=True).pooler_output, pixels
                    )
                parts.append((place, pooled.half().cpu().numpy()))
                bar.update(min(len(pixels) * world, bar.total - bar.n))
            block = np.concatenate([rows for _, rows in sorted(gather_object(parts))])
            if not np.isfinite(block).all():
                raise HfVitError("The base model's features are not finite. Try --dtype float32.")
            if processes.is_main_process:
                with file.open("ab") as stream:
                    stream.write(block.data)
    if not processes.is_main_process:
        return None
    return torch.from_numpy(np.memmap(file, np.float16, "c", shape=(len(examples), width)))
