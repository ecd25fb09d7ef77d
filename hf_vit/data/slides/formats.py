"""Which files are whole slides. Telling needs no OpenSlide."""

import os
import random
from contextlib import suppress
from typing import Any

SLIDE_EXTENSIONS = (".svs", ".ndpi", ".mrxs", ".scn", ".bif")
WHOLE_SLIDE = (
    "is a whole slide, not one picture. `hf-vit predict` and the demo's Large image tab map it"
)
# The SOP class of whole-slide microscopy, which a DICOM file states near its start.
_DICOM_SLIDE, _DICOM_HEADER_BYTES = b"1.2.840.10008.5.1.4.1.1.77.1.6", 512
# Where Pillow stops opening images. Raising its limit would lift it for the whole program.
MAX_PIXELS = 178_956_970
# Image editors save small pictures as pyramids too.
SHORTEST_SLIDE = 1024
_MAY_BE_SLIDES, FILES_OPENED = (".tif", ".tiff", ".dcm"), 50
MOST_PICTURES_A_SLIDE = 10


def is_slide_tiff(file: Any) -> bool:
    """For a `tifffile.TiffFile`: tiled 8-bit colour that is a pyramid, or too large to decode."""
    page = file.pages.first
    width, height = page.imagewidth, page.imagelength
    is_colour = page.bitspersample == 8 and page.photometric.name in ("RGB", "YCBCR")
    if not (page.is_tiled and is_colour and max(width, height) >= SHORTEST_SLIDE):
        return False
    if width * height > MAX_PIXELS:
        return True
    has_levels = page.subifds or any(p.is_tiled and p.imagewidth < width for p in file.pages[1:4])
    return bool(has_levels or file.is_svs) and not file.is_geotiff


def is_slide(source: Any) -> bool:
    """For a `Source`."""
    extension = os.path.splitext(source.name)[1].lower()
    if extension in SLIDE_EXTENSIONS:
        return True
    with suppress(Exception):  # Reading it as a picture will say what is wrong with it.
        if extension == ".dcm":
            with source.stream() as stream:
                return _DICOM_SLIDE in stream.read(_DICOM_HEADER_BYTES)
        if extension in (".tif", ".tiff"):
            from tifffile import TiffFile

            with source.stream() as stream:
                return is_slide_tiff(TiffFile(stream, name="image.tif", _multifile=False))
    return False


def are_slides(sources: list[Any]) -> bool:
    """Whether these are a set of slides. Thumbnails, photos of labels and maps may lie beside."""
    names = [source.name.lower() for source in sources]
    slides: float = sum(name.endswith(SLIDE_EXTENSIONS) for name in names)
    unclear = [s for s, name in zip(sources, names, strict=True) if name.endswith(_MAY_BE_SLIDES)]
    if sample := random.Random(0).sample(unclear, min(len(unclear), FILES_OPENED)):
        slides += len(unclear) * sum(map(is_slide, sample)) / len(sample)
    return slides > 0 and len(sources) - slides <= MOST_PICTURES_A_SLIDE * slides
