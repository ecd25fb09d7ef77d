"""The one image loader: any ordinary file to upright 8-bit sRGB."""

import io
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from typing import IO, TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageCms, PngImagePlugin, UnidentifiedImageError

from hf_vit.data import samples
from hf_vit.data.examples import Source
from hf_vit.data.parallel import Budget
from hf_vit.data.scaling import UNIT_BOUNDS, Extent, Samples, Scaling, parse_channels, to_eight_bits
from hf_vit.data.slides.formats import MAX_PIXELS, SLIDE_EXTENSIONS, WHOLE_SLIDE, is_slide
from hf_vit.errors import HfVitError

if TYPE_CHECKING:
    from torch import Tensor

pillow_heif.register_heif_opener()
# A calibrated screen's colour profile passes Pillow's 1 MB. Its limit on all chunks together holds.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, 16 * 2**20)

# glibc keeps freed blocks of up to 32 MB for the thread that had them, so each thread would go on
# holding the memory of its largest image. An image in one large block goes back to the system.
Image.core.set_block_size(max(Image.core.get_block_size(), 2**30))

FORMATS = ("JPEG", "PNG", "TIFF", "WEBP", "AVIF", "HEIF", "BMP", "GIF", "PPM", "JPEG2000")
EXTENSIONS = frozenset(
    ".jpg .jpeg .jpe .jfif .mpo .png .tif .tiff .webp .avif .heic .heif .bmp .gif "
    ".ppm .pgm .jp2".split()
).union(SLIDE_EXTENSIONS)

TOO_LARGE = f"has more than the limit of {MAX_PIXELS:,} pixels; save it as a pyramidal TIFF"
# What turns each EXIF orientation upright.
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

ImageInput: TypeAlias = "str | os.PathLike | bytes | Image.Image | np.ndarray | Tensor | Source"

# All threads together hold no more pixels than the largest image that one may.
_pixel_budget = Budget(MAX_PIXELS)


class UnreadableImage(HfVitError):
    def __init__(self, name: str, reason: str) -> None:
        super().__init__(name, reason)
        self.name, self.reason = name, reason

    def __str__(self) -> str:
        return f"{self.name}: {self.reason}"


class Decoded(NamedTuple):
    image: Image.Image
    full_size: tuple[int, int]  # upright width and height, before any reduction
    extent: Extent | None  # the values that a deep image uses
    software: object  # what wrote the file, if it says


def name_of(source: ImageInput) -> str:
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    return source.name if _is_source(source) else "the image"  # type: ignore[union-attr]


def is_one_image(images: object) -> bool:
    """As opposed to several. An array of four dimensions is a batch."""
    if isinstance(images, str | os.PathLike | bytes | Image.Image) or _is_source(images):
        return True
    return getattr(images, "ndim", None) in (2, 3)


def _is_source(source: object) -> bool:
    return hasattr(source, "stream")


def load_image(
    source: ImageInput,
    *,
    bit_depth: int | None = None,
    min_side: int | None = None,
    channels: Any = None,
) -> Image.Image:
    """An upright 8-bit sRGB image, on white where it was transparent.

    Args:
        source: A path, a file's bytes, a PIL image, an array or a tensor. It is left as it is.
        bit_depth: The bits in use in 16-bit data. By default, the fewest that fit this image.
        min_side: Let a large JPEG decode at a reduced size, with both sides at least this long.
        channels: Up to three of a multi-channel image, counted from 1.
    """
    chosen = None if channels is None else parse_channels(str(channels))
    return decode(source, Scaling(bit_depth, channels=chosen), min_side).image


def decode(source: ImageInput, scaling: Scaling, min_side: int | None = None) -> Decoded:
    """`load_image`, with what else was learnt about the file."""
    with decoding(source, scaling, min_side) as decoded:
        return decoded


@contextmanager
def decoding(source: ImageInput, scaling: Scaling, min_side: int | None) -> Iterator[Decoded]:
    """`decode`, whose pixels count against the memory budget until the block ends."""
    if not is_one_image(source) and not samples.is_array(source):
        raise HfVitError(
            f"Expected a path, bytes, a PIL image or an array, not {type(source).__name__}."
        )
    with ExitStack() as held:
        try:
            decoded = _read(source, scaling, min_side, held)
        except MemoryError:
            raise
        except Exception as error:  # Decoders report damage with errors of every type.
            raise UnreadableImage(name_of(source), _reason(error)) from None
        yield decoded


def _reason(error: Exception) -> str:
    if isinstance(error, UnreadableImage):
        return error.reason
    if isinstance(error, HfVitError):
        return str(error)
    if isinstance(error, Image.DecompressionBombError):
        return TOO_LARGE
    if isinstance(error, UnidentifiedImageError):
        return "is not an image in a supported format"
    detail = getattr(error, "strerror", None)
    return f"cannot be read: {detail}" if detail else f"is damaged or truncated ({error})"


def thumbnail(image: Image.Image, side: int) -> Image.Image:
    """No longer than `side`. Pillow's own leaves a thin strip no pixels at all."""
    scale = min(1, side / max(image.size))
    width, height = (max(1, round(length * scale)) for length in image.size)
    return image.resize((width, height), Image.Resampling.BICUBIC, reducing_gap=2)


def looks_like_image(source: Source) -> bool:
    """By its extension or, failing that, by its header."""
    if os.path.splitext(source.name)[1].lower() in EXTENSIONS:
        return True
    if is_slide(source):
        return True
    try:
        with source.stream() as stream:
            Image.open(stream, formats=FORMATS)
    except Exception:
        return False
    return True


def _open(source: Any) -> IO[bytes]:
    if isinstance(source, bytes):
        return io.BytesIO(source)
    return open(source, "rb") if isinstance(source, str | os.PathLike) else source.stream()


def _reserve(pixels: int, held: ExitStack) -> None:
    if pixels > MAX_PIXELS:
        raise HfVitError(TOO_LARGE)
    held.enter_context(_pixel_budget.share(pixels))


def _read(source: Any, scaling: Scaling, min_side: int | None, held: ExitStack) -> Decoded:
    if isinstance(source, Image.Image):
        return _from_pillow(source, None, scaling, None, held)
    if samples.is_array(source):
        return _from_array(source, scaling)
    if hasattr(source, "picture"):  # a slide's tile
        image = source.picture()
        return Decoded(image, image.size, None, None)
    if name_of(source).lower().endswith(SLIDE_EXTENSIONS):
        raise HfVitError(WHOLE_SLIDE)
    stream = held.enter_context(_open(source))
    signature = stream.read(4)
    if not signature:
        raise HfVitError("is empty")
    if signature in samples.TIFF_SIGNATURES and (tiff := samples.Tiff.open(stream)):
        _reserve(tiff.pixels, held)
        return _from_samples(tiff.samples(), scaling, tiff.orientation, tiff.profile)
    return _from_pillow(Image.open(stream, formats=FORMATS), stream, scaling, min_side, held)


def _from_array(array: Any, scaling: Scaling) -> Decoded:
    decoded = _from_samples(samples.of_array(array), scaling, None, None)
    extent = decoded.extent
    if extent and extent.is_float and extent.low <= UNIT_BOUNDS[0] and not scaling.ranges:
        raise HfVitError("has negative values, as if normalized; give pixels from 0 to 1 or 255")
    return decoded


def _from_samples(
    stored: Samples, scaling: Scaling, orientation: Any, profile: bytes | None
) -> Decoded:
    image, extent = to_eight_bits(stored, scaling)
    image = _to_srgb(_upright(image, orientation), profile)
    return Decoded(image, image.size, extent, None)


def _from_pillow(
    image: Image.Image,
    stream: IO[bytes] | None,
    scaling: Scaling,
    min_side: int | None,
    held: ExitStack,
) -> Decoded:
    """With no `stream`, the image is the caller's."""
    stored_size = image.size
    # Asked the same of a HEIC, its plugin would hand back the embedded thumbnail.
    is_reduced = min_side and image.format in ("JPEG", "MPO")
    if min_side and is_reduced:
        image.draft(None, (min_side, min_side))
    _reserve(image.width * image.height, held)
    profile, software = image.info.get("icc_profile"), image.info.get("Software")
    if (deep := samples.of_pillow(image, stream)) is not None:
        return _from_samples(deep, scaling, _orientation(image), profile)
    image.load()  # A TIFF turns itself upright as it loads.
    orientation = _orientation(image)
    image = _to_srgb(_upright(image if stream else image.copy(), orientation), profile)
    image.info = {}
    full_size = image.size
    if is_reduced:
        is_on_its_side = orientation in (5, 6, 7, 8)
        full_size = (stored_size[1], stored_size[0]) if is_on_its_side else stored_size
    return Decoded(image, full_size, None, software)


def _orientation(image: Image.Image) -> Any:
    """Broken metadata is no reason to refuse a picture."""
    with suppress(Exception):
        return image.getexif().get(ExifTags.Base.Orientation)
    return None


def _upright(image: Image.Image, orientation: Any) -> Image.Image:
    return image.transpose(TURNS[orientation]) if orientation in TURNS else image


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
