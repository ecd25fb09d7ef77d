"""A bag is many tiles that have one label between them: a slide's, or a patient's."""

import hashlib
import io
import posixpath
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import IO

from PIL import Image

from hf_vit.data.checking import DIGEST_BYTES
from hf_vit.data.examples import Example
from hf_vit.data.images import decode
from hf_vit.data.scaling import Scaling
from hf_vit.errors import HfVitError

TILES_A_SIDE, SHOWN_SIDE = 3, 96  # in a bag's picture
STRAY_TILES = 0.1  # of a bag


@dataclass(eq=False)
class Bag:
    """As a `Source`, it shows a few of its tiles."""

    name: str
    tiles: list[Example]

    def picture(self) -> Image.Image:
        count = TILES_A_SIDE**2
        sheet = Image.new("RGB", (TILES_A_SIDE * SHOWN_SIDE,) * 2, "white")
        for place, tile in enumerate(self.tiles[:: max(1, len(self.tiles) // count)][:count]):
            row, column = divmod(place, TILES_A_SIDE)
            image = decode(tile.source, Scaling(), SHOWN_SIDE).image.resize((SHOWN_SIDE,) * 2)
            sheet.paste(image, (column * SHOWN_SIDE, row * SHOWN_SIDE))
        return sheet

    def stream(self) -> IO[bytes]:
        self.picture().save(stream := io.BytesIO(), "PNG")
        stream.seek(0)
        return stream


def tiles_of(example: Example) -> list[Example]:
    return example.source.tiles if isinstance(example.source, Bag) else [example]


def digests_of(examples: Iterable[Example]) -> set[bytes]:
    """All by which these could be known again, even if they are cut or gathered otherwise."""
    parts = (part for example in examples for part in (example, *tiles_of(example)))
    return {digest for part in parts for digest in (part.digest, part.origin) if digest}


def is_among(example: Example, digests: Collection[bytes]) -> bool:
    """For a bag, whether more of it is than a few blank tiles would explain."""
    tiles = tiles_of(example)
    if example.digest in digests or any(tile.origin in digests for tile in tiles):
        return True
    return sum(tile.digest in digests for tile in tiles) > STRAY_TILES * len(tiles)


def bag_of(name: str, tiles: list[Example]) -> Example:
    """With the label, split and group of its first tile."""
    digest = hashlib.sha256(b"".join(sorted(tile.digest for tile in tiles))).digest()[:DIGEST_BYTES]
    return Example(Bag(name, tiles), tiles[0].labels, tiles[0].split, tiles[0].group, digest=digest)


def gathered(examples: list[Example]) -> list[Example]:
    """A bag for each group. With no group, a slide stays a bag, and tiles go by their folder."""
    members = defaultdict(list)
    for example in examples:
        name, is_bag = example.source.name, isinstance(example.source, Bag)
        owner = example.group or (name if is_bag else posixpath.dirname(name))
        members[owner, example.labels, example.split].append(example)
    if len(members) <= len({key[1:] for key in members}) < len(examples):
        raise HfVitError(
            "Each class makes just one bag. Give each patient a folder, as in "
            "tumour/patient-1/tile.png, or say what makes a bag with --group."
        )
    return [
        bag_of(owner, [tile for example in own for tile in tiles_of(example)])
        for (owner, _, _), own in members.items()
    ]
