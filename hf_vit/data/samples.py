"""The stored values of what Pillow would misread: deep PNGs, scientific TIFFs and arrays."""

import math
from typing import IO, Any, Literal, NamedTuple

import numpy as np
from PIL import ExifTags, Image

from hf_vit.data.scaling import DEPTHS, Samples
from hf_vit.data.slides.formats import WHOLE_SLIDE, is_slide_tiff
from hf_vit.errors import HfVitError

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
# An unnamed axis that is longer than this is depth or time, not channels.
MOST_UNNAMED_CHANNELS = 16
OPAQUE = (0, 1, *((1 << bits) - 1 for bits in DEPTHS))  # or, at 0, clear throughout


def of_pillow(image: Any, stream: IO[bytes] | None) -> Samples | None:
    """None for an ordinary image."""
    if image.mode == "F" or image.mode.startswith("I"):
        values = np.asarray(image)
        clear = image.info.get("transparency")
        return Samples(values[..., None], None if clear is None else values != clear)
    # Pillow keeps only the high byte of colour samples, which leaves 12-bit data 16 levels.
    if stream is not None and image.format == "PNG" and ";16" in image.tile[0].args:
        import imagecodecs

        stream.seek(0)
        values = imagecodecs.png_decode(stream.read())
        return _with_alpha(values, values.shape[-1] in (2, 4))
    return None


def of_array(array: Any) -> Samples:
    """A NumPy array or a tensor, with its channels first or last."""
    is_tensor = not isinstance(array, np.ndarray)
    if is_tensor:
        array = array.detach().cpu()
        array = (array.float() if array.is_floating_point() else array).numpy()
    if array.ndim not in (2, 3) or not array.size or array.dtype.kind not in "buif":
        raise HfVitError(f"is a {array.dtype} array of shape {array.shape}, which is not one image")
    if array.ndim == 2:
        array = array[..., None]
    elif array.shape[0] < array.shape[2] or (is_tensor and array.shape[0] == array.shape[2]):
        array = np.moveaxis(array, 0, -1)
    if array.shape[-1] == 4 and array.dtype == np.uint8:
        return _with_alpha(array, True)
    return Samples(array, kind="photo" if array.shape[-1] in (1, 3) else "bands")


def _with_alpha(values: np.ndarray, has_alpha: bool) -> Samples:
    return Samples(values[..., :-1], values[..., -1]) if has_alpha else Samples(values)


class Tiff(NamedTuple):
    """The first image of a TIFF, with all its channels. Nothing is decoded before `samples`."""

    file: Any
    pages: list[int]  # one for each channel, or one for all
    channel_axis: int = -1  # where the channels lie in an array that was saved with no axis names

    @classmethod
    def open(cls, stream: IO[bytes]) -> "Tiff | None":
        """None for a TIFF that is an ordinary picture."""
        from tifffile import PHOTOMETRIC, SAMPLEFORMAT, TiffFile

        stream.seek(0)
        # An OME-TIFF may point to other files, which are never opened.
        file = TiffFile(stream, name="image.tif", _multifile=False)
        if is_slide_tiff(file):
            raise HfVitError(WHOLE_SLIDE)
        series, page = file.series[0], file.pages.first
        tiff = cls(file, [0])
        outer = series.shape[: len(series.shape) - len(page.shape)]
        if "C" in series.axes[: len(outer)]:
            axis = series.axes.index("C")
            tiff = cls(file, [n * math.prod(outer[axis + 1 :]) for n in range(outer[axis])])
        elif series.axes == "QYX" and min(series.shape[::2]) <= MOST_UNNAMED_CHANNELS:
            is_last = series.shape[2] < series.shape[0]
            tiff = cls(file, list(range(outer[0])), 2 if is_last else -1)
        is_grey = page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
        if len(tiff.pages) > 1 and page.samplesperpixel == 1:
            return tiff
        if not is_grey and page.photometric != PHOTOMETRIC.RGB:
            return None
        has_bands = page.samplesperpixel - tiff._has_alpha > (1 if is_grey else 3)
        is_deep = page.bitspersample > 8 or page.sampleformat != SAMPLEFORMAT.UINT
        return cls(file, [0]) if has_bands or is_deep else None

    @property
    def _page(self) -> Any:
        return self.file.pages.first

    @property
    def _has_alpha(self) -> bool:
        from tifffile import EXTRASAMPLE

        page = self._page
        is_marked = page.extrasamples[-1:] in ((EXTRASAMPLE.ASSOCALPHA,), (EXTRASAMPLE.UNASSALPHA,))
        return bool(is_marked and page.samplesperpixel in (2, 4))

    @property
    def pixels(self) -> int:
        """As much memory as this many pixels of an ordinary image."""
        page = self._page
        return max(page.imagewidth * page.imagelength, page.size * len(self.pages) // 4)

    @property
    def orientation(self) -> Any:
        return self._page.tags.valueof(ExifTags.Base.Orientation)

    @property
    def profile(self) -> bytes | None:
        return self._page.iccprofile

    def samples(self) -> Samples:
        from tifffile import PHOTOMETRIC

        page = self._page
        values = self.file.asarray(key=self.pages, series=0, maxworkers=1)
        if self.channel_axis == -1:
            height, width = page.imagelength, page.imagewidth
            if len(self.pages) > 1 or page.axes.startswith("S"):
                values = np.moveaxis(values.reshape(-1, height, width), 0, -1)
            values = values.reshape(height, width, -1)
        # Writers mark any fourth band as alpha. A real one is fully opaque somewhere.
        is_alpha = self._has_alpha and (values.dtype == np.uint8 or values[..., -1].max() in OPAQUE)
        samples = _with_alpha(values, is_alpha)
        if page.nodata and (missing := samples.values == page.nodata).any():
            samples = samples._replace(values=np.where(missing, np.nan, samples.values))
        kind: Literal["photo", "inverted", "bands"] = "photo"
        if samples.values.shape[-1] > 1 and page.photometric != PHOTOMETRIC.RGB:
            kind = "bands"
        elif page.photometric == PHOTOMETRIC.MINISWHITE:
            kind = "inverted"
        return samples._replace(kind=kind)


def is_array(source: object) -> bool:
    """Without importing torch."""
    return not isinstance(source, Image.Image) and hasattr(source, "ndim")
