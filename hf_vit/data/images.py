"""The one image loader: any ordinary file to upright 8-bit sRGB."""

import io
import os
from contextlib import ExitStack
from functools import lru_cache
from typing import IO, NamedTuple

import pillow_heif
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError

from hf_vit.data.depth import deep_samples, to_eight_bits
from hf_vit.data.examples import Source
from hf_vit.errors import HfVitError

pillow_heif.register_heif_opener()

FORMATS = ("JPEG", "PNG", "TIFF", "WEBP", "AVIF", "HEIF", "BMP", "GIF", "PPM", "JPEG2000")
EXTENSIONS = frozenset(
    ".jpg .jpeg .jpe .jfif .mpo .png .tif .tiff .webp .avif .heic .heif .bmp .gif "
    ".ppm .pgm .jp2".split()
)
# Where Pillow stops opening images. Raising its limit would lift it for the whole program.
MAX_PIXELS = 178_956_970


ImageInput = str | os.PathLike | bytes | Image.Image | Source


class UnreadableImage(HfVitError):
    def __init__(self, name: str, reason: str) -> None:
        super().__init__(name, reason)
        self.name, self.reason = name, reason

    def __str__(self) -> str:
        return f"{self.name}: {self.reason}"


class Decoded(NamedTuple):
    image: Image.Image
    full_size: tuple[int, int]  # upright width and height, before any reduction
    bit_depth: int | None  # the bits that a 16-bit image uses, if it tells


def name_of(source: ImageInput) -> str:
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    return source.name if isinstance(source, Source) else "the image"


def load_image(
    source: ImageInput, *, bit_depth: int | None = None, min_side: int | None = None
) -> Image.Image:
    """An upright 8-bit sRGB image, on white where it was transparent.

    Args:
        source: A path, a file's bytes or a PIL image, which is left as it is.
        bit_depth: The bits in use in 16-bit data. By default, the fewest that fit this image.
        min_side: Let a large JPEG decode at a reduced size, with both sides at least this long.
    """
    return decode(source, bit_depth=bit_depth, min_side=min_side).image


def decode(
    source: ImageInput, *, bit_depth: int | None = None, min_side: int | None = None
) -> Decoded:
    """`load_image`, with what else was learnt about the file."""
    if not isinstance(source, ImageInput):
        raise HfVitError(f"Expected a path, bytes or a PIL image, not {type(source).__name__}.")
    too_large = f"has more than the limit of {MAX_PIXELS:,} pixels; cut it into regions"
    try:
        with ExitStack() as stack:
            if isinstance(source, Image.Image):
                image, stream = source, None
            else:
                stream = stack.enter_context(_open(source))
                if not stream.read(1):
                    raise HfVitError("is empty")
                image = Image.open(stream, formats=FORMATS)
            if image.width * image.height > MAX_PIXELS:
                raise HfVitError(too_large)
            return _convert(image, stream, bit_depth, min_side)
    except HfVitError as error:
        reason = str(error)
    except Image.DecompressionBombError:
        reason = too_large
    except UnidentifiedImageError:
        reason = "is not an image in a supported format"
    except MemoryError:
        raise
    except Exception as error:  # Decoders report damage with errors of every type.
        detail = getattr(error, "strerror", None)
        reason = f"cannot be read: {detail}" if detail else f"is damaged or truncated ({error})"
    raise UnreadableImage(name_of(source), reason)


def looks_like_image(source: Source) -> bool:
    """By its extension or, failing that, by its header."""
    if os.path.splitext(source.name)[1].lower() in EXTENSIONS:
        return True
    try:
        with source.stream() as stream:
            Image.open(stream, formats=FORMATS)
    except Exception:
        return False
    return True


def _open(source: str | os.PathLike | bytes | Source) -> IO[bytes]:
    if isinstance(source, bytes):
        return io.BytesIO(source)
    return open(source, "rb") if isinstance(source, str | os.PathLike) else source.stream()


def _convert(
    image: Image.Image, stream: IO[bytes] | None, bit_depth: int | None, min_side: int | None
) -> Decoded:
    full_size = None
    # Asked the same of a HEIC, its plugin would hand back the embedded thumbnail.
    if min_side and stream is not None and image.format in ("JPEG", "MPO"):
        on_its_side = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        full_size = (image.height, image.width) if on_its_side else image.size
        image.draft(None, (min_side, min_side))
    profile, own_depth = image.info.get("icc_profile"), None
    if (samples := deep_samples(image, stream)) is not None:
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        image, own_depth = to_eight_bits(samples, bit_depth)
        image.getexif()[ExifTags.Base.Orientation] = orientation
    elif stream is None:
        image = ImageOps.exif_transpose(image)  # a copy
    ImageOps.exif_transpose(image, in_place=True)
    image = _to_srgb(image, profile)
    image.info = {}
    return Decoded(image, full_size or image.size, own_depth)


def _to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    if image.mode not in ("RGB", "CMYK", "L"):
        image.info.pop("transparency", None)
        image = image.convert("L" if image.mode in ("1", "LA") else "RGB")
    if profile and (transform := _transform(profile, image.mode)):
        image = transform.apply(image)
    if image.mode != "RGB":
        image = image.convert("RGB")
    if alpha is not None:
        return Image.composite(image, Image.new("RGB", image.size, "white"), alpha)
    # A plain image keeps no file open and has no further frames.
    return image if type(image) is Image.Image else image.copy()


@lru_cache(maxsize=16)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for sRGB, and for a broken or mismatched profile, which viewers ignore too."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if mode == "RGB" and ImageCms.getProfileDescription(source).startswith("sRGB IEC"):
            return None
        # Without its cache of the last pixel, a transform can serve several threads.
        target, flags = ImageCms.createProfile("sRGB"), ImageCms.Flags.NOCACHE
        return ImageCms.buildTransform(source, target, mode, "RGB", flags=flags)
    except (OSError, ImageCms.PyCMSError):
        return None
