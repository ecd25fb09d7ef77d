"""The pass that decodes and hashes every image once, and settles how deep ones are scaled."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from hf_vit.console import progress
from hf_vit.data.examples import Example, Source
from hf_vit.data.images import UnreadableImage, decoding
from hf_vit.data.own import OWN_OUTPUT, SOFTWARE
from hf_vit.data.parallel import map_ahead
from hf_vit.data.scaling import Extent, Scaling
from hf_vit.errors import HfVitError

DIGEST_BYTES = 16


class Processes(NamedTuple):
    """Those that list the same images, and so can share the checking. By default there is one."""

    rank: int = 0
    world: int = 1
    gather: Callable[[list[Any]], list[Any]] = list  # joins every process's list, in their order


def digest_of(source: Source) -> bytes:
    """Tells a file by its content, whatever it is called."""
    with source.stream() as stream:
        digest = hashlib.sha256()
        while block := stream.read(2**16):
            digest.update(block)
    return digest.digest()[:DIGEST_BYTES]


def check_images(
    examples: list[Example],
    known: Scaling,
    already_checked: set[bytes],
    processes: Processes | None = None,
) -> Scaling:
    """Fill in each example's digest, or its problem. A model's `known` scale is kept.

    `already_checked` has the digests of images that are known to be readable and to need no
    scaling. They are not decoded again, and the others of that kind are added to it.
    """
    already_checked = set() if known.channels else already_checked
    rank, world, gather = processes or Processes()
    own = examples[rank::world]
    checks = map_ahead(partial(_check, scaling=known, already_checked=already_checked), own, 32)
    extents = list(progress("Checking images", checks, len(own)))
    if world > 1:
        found = [(each.digest, each.problem, x) for each, x in zip(own, extents, strict=True)]
        by_rank, extents = gather([found]), []
        for row, example in enumerate(examples):
            example.digest, example.problem, extent = by_rank[row % world][row // world]
            extents.append(extent)
    pairs = zip(examples, extents, strict=True)
    already_checked.update(
        example.digest for example, extent in pairs if not (extent or example.problem)
    )
    if known.bit_depth or known.ranges:
        return known
    deep = [(each, extent) for each, extent in zip(examples, extents, strict=True) if extent]
    learnt_from = [extent for example, extent in deep if example.split != "test"]
    scaling = Scaling.settle(learnt_from, known.channels)
    # An image that the scale would blank out is found now, and not in the middle of a run.
    bright = [example for example, extent in deep if scaling.clips(extent)]
    for _ in map_ahead(partial(_check, scaling=scaling, already_checked=set()), bright):
        pass
    return scaling


def _check(example: Example, scaling: Scaling, already_checked: set[bytes]) -> Extent | None:
    with suppress(OSError, HfVitError):  # Decoding will say why.
        example.digest = digest_of(example.source)
    if example.digest in already_checked:
        return None
    try:
        with decoding(example.source, scaling, min_side=1) as decoded:
            extent, software = decoded.extent, decoded.software
    except UnreadableImage as error:
        example.problem = error.reason
        return None
    if software == SOFTWARE:
        example.problem = OWN_OUTPUT
    return extent
