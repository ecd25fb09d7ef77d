"""A picture that is read by region: a slide through OpenSlide, or a flat image in memory.

Only pixels and the scale are ever read. A slide's label, its macro photo and the rest of its
metadata can identify a patient.
"""

import hashlib
import io
import math
import os
from abc import ABC, abstractmethod
from functools import cache, lru_cache
from itertools import product
from typing import IO, Any, NamedTuple

from PIL import Image

from hf_vit.data.checking import DIGEST_BYTES
from hf_vit.data.files import File
from hf_vit.data.images import UnreadableImage, decode
from hf_vit.data.parallel import map_ahead
from hf_vit.data.scaling import Scaling
from hf_vit.data.slides.formats import is_slide
from hf_vit.errors import needs_extra

Box = tuple[int, int, int, int]  # left, top, right and bottom, in level-0 pixels

DAMAGED = "is damaged, cut short, or of a kind that OpenSlide cannot read"
MAX_SLIDE_PIXELS = 10**11
# A TIFF's default resolution, such as 72 dots an inch, is no microscope's.
PLAUSIBLE_MPP = (0.05, 20)
OPEN_SLIDES, CACHE_BYTES, BLOCK_SIDE = 32, 64 * 2**20, 2048
BLOCKS_HASHED, BLOCK_BYTES = 256, 2**16


class LargePicture(ABC):
    name: str
    size: tuple[int, int]
    mpp: float | None = None  # microns per pixel
    origin = (0, 0)  # of the scanned area, from which QuPath counts

    @abstractmethod
    def region(self, box: Box, downsample: float = 1) -> Image.Image:
        """In RGB. It may be reduced, but by no more than `downsample`."""

    def overview(self, downsample: int) -> Image.Image:
        """The whole, with a pixel for each square of `downsample` pixels."""
        whole = Image.new("RGB", [math.ceil(side / downsample) for side in self.size], "white")
        step = downsample * max(1, round(BLOCK_SIDE * self._reduction(downsample) / downsample))
        width, height = self.size

        def reduced(corner: tuple[int, int]) -> Image.Image:
            top, left = corner
            right, bottom = min(left + step, width), min(top + step, height)
            size = [math.ceil(side / downsample) for side in (right - left, bottom - top)]
            region = self.region((left, top, right, bottom), downsample)
            return region.resize(size, Image.Resampling.BOX, reducing_gap=2)

        corners = list(product(range(0, height, step), range(0, width, step)))
        for (top, left), block in zip(corners, map_ahead(reduced, corners, 1), strict=True):
            whole.paste(block, (left // downsample, top // downsample))
        return whole

    def _reduction(self, downsample: float) -> float:
        """The one that `region` makes."""
        return 1


class FlatPicture(LargePicture):
    def __init__(self, file: File, scaling: Scaling) -> None:
        self.name, self.image = file.name, decode(file, scaling).image
        self.size = self.image.size

    def region(self, box: Box, downsample: float = 1) -> Image.Image:
        return self.image.crop(box)


def _openslide() -> Any:
    with needs_extra("slides", "Reading a slide"):
        import openslide

    return openslide


@cache
def _shared_cache(process: int) -> Any:
    return _openslide().OpenSlideCache(CACHE_BYTES)


@lru_cache(maxsize=OPEN_SLIDES)
def _handle(path: str, changed: int, process: int) -> Any:
    """A forked worker opens its own."""
    slide = _openslide().OpenSlide(path)
    slide.set_cache(_shared_cache(process))
    return slide


class Slide(LargePicture):
    """It holds no handle, so it can be sent to a worker, and thousands can be kept."""

    def __init__(self, file: File) -> None:
        self.name, self.path = file.name, file.path
        if file.member is not None:
            raise UnreadableImage(file.name, "is a slide in a zip. Unpack it first")
        slide = self._open()
        self.size, self._downsamples = slide.dimensions, slide.level_downsamples
        if math.prod(self.size) > MAX_SLIDE_PIXELS:
            raise UnreadableImage(self.name, f"has more than {MAX_SLIDE_PIXELS:,} pixels")
        stated = float(slide.properties.get("openslide.mpp-x", 0))
        self.mpp = stated if PLAUSIBLE_MPP[0] <= stated <= PLAUSIBLE_MPP[1] else None
        left, top = (int(slide.properties.get(f"openslide.bounds-{axis}", 0)) for axis in "xy")
        self.origin = left, top

    def _open(self) -> Any:
        failure = _openslide().OpenSlideError
        try:
            return _handle(self.path, os.stat(self.path).st_mtime_ns, os.getpid())
        except OSError as error:
            raise UnreadableImage(self.name, f"cannot be read: {error.strerror}") from None
        except failure:
            raise UnreadableImage(self.name, DAMAGED) from None

    def series(self) -> str | None:
        """The same for all the files of one DICOM slide. It is compared, and never shown."""
        return self._open().properties.get("dicom.SeriesInstanceUID")

    def digest(self) -> bytes:
        """From evenly spread blocks, since hashing gigabytes would take longer than the tiles."""
        length = os.path.getsize(self.path)
        digest = hashlib.sha256(repr((length, self.size)).encode())
        with open(self.path, "rb") as stream:
            for start in range(0, length, max(BLOCK_BYTES, length // BLOCKS_HASHED)):
                stream.seek(start)
                digest.update(stream.read(BLOCK_BYTES))
        return digest.digest()[:DIGEST_BYTES]

    def _level(self, downsample: float) -> int:
        # Levels are stated a hair off their powers of two, as 4.0003.
        fine_enough = [n for n, each in enumerate(self._downsamples) if each <= downsample * 1.01]
        return max(fine_enough, default=0)

    def _reduction(self, downsample: float) -> float:
        return self._downsamples[self._level(downsample)]

    def region(self, box: Box, downsample: float = 1) -> Image.Image:
        left, top, right, bottom = box
        size = [
            max(1, round(n / self._reduction(downsample))) for n in (right - left, bottom - top)
        ]
        try:
            scanned = self._open().read_region((left, top), self._level(downsample), size)
        except _openslide().OpenSlideError:
            raise UnreadableImage(self.name, DAMAGED) from None
        on_glass = Image.new("RGB", scanned.size, "white")  # What was not scanned is transparent.
        on_glass.paste(scanned, mask=scanned)
        return on_glass


def open_large(file: File, scaling: Scaling) -> LargePicture:
    return Slide(file) if is_slide(file) else FlatPicture(file, scaling)


def one_file_a_slide(files: list[File]) -> list[File]:
    """A DICOM slide has a file for each level, and for its label. Any of them opens the whole."""
    first_of: dict[Any, File] = {}
    for file in files:
        key: Any = file
        if file.name.lower().endswith(".dcm") and is_slide(file):
            try:
                key = os.path.dirname(file.path), Slide(file).series()
            except UnreadableImage:
                key = file
        first_of.setdefault(key, file)
    return list(first_of.values())


class Tile(NamedTuple):
    """A `Source` that is cut from its picture only when it is read."""

    of: LargePicture
    box: Box
    downsample: float

    @property
    def name(self) -> str:
        return f"{self.of.name} at {self.box[0]},{self.box[1]}"

    def picture(self) -> Image.Image:
        return self.of.region(self.box, self.downsample)

    def stream(self) -> IO[bytes]:
        self.picture().save(stream := io.BytesIO(), "PNG")
        stream.seek(0)
        return stream
