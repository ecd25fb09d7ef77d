"""Images with more than 8 bits a sample, as microscopes and raw converters write them."""

from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image

from hf_vit.errors import HfVitError

DEPTHS = (8, 10, 12, 14, 16)


def deep_samples(image: Any, stream: IO[bytes] | None) -> np.ndarray | None:
    """[height, width, channels] in 16 bits, or None for an ordinary image."""
    if image.mode == "F" or image.mode.startswith("I"):
        return _grey_samples(image)
    if stream is None or image.mode not in ("RGB", "RGBA", "LA"):
        return None
    # Pillow keeps only the high byte of colour samples, which leaves 12-bit data 16 levels.
    if image.format == "PNG":
        is_deep = ";16" in image.tile[0].args
    else:
        is_deep = image.format == "TIFF" and 16 in image.tag_v2[ExifTags.Base.BitsPerSample]
    if not is_deep:
        return None
    import imagecodecs

    stream.seek(0)
    if image.format == "PNG":
        return imagecodecs.png_decode(stream.read())
    samples = imagecodecs.tiff_decode(stream.read())
    if image.tag_v2.get(ExifTags.Base.PlanarConfiguration) == 2:
        samples = np.moveaxis(samples, 0, -1)
    return samples[..., : len(image.mode)]


def _grey_samples(image: Image.Image) -> np.ndarray:
    values = np.asarray(image)
    if image.mode == "F":
        values = np.nan_to_num(values)
        if -0.1 < values.min() <= values.max() < 1.1:  # 0 to 1, give or take a filter's overshoot
            values = (values.clip(0, 1) * 255).round() * 257
    if values.min() < 0 or values.max() > 65535:
        raise HfVitError("has values outside 0 to 65535; rescale it to 8 or 16 bits")
    channels = [values]
    if "transparency" in image.info:
        channels.append((values != image.info["transparency"]) * 65535)
    return np.stack(channels, axis=-1, dtype=np.uint16, casting="unsafe")


def _is_widened(colour: np.ndarray) -> bool:
    """Whether these are 8-bit levels times 257 or 256, however dark the picture is."""
    low, high = colour & 255, colour >> 8
    # A few round numbers, as in a test chart, are multiples of 256 by chance.
    return np.array_equal(low, high) or (not low.any() and len(np.unique(high)) > 8)


def to_eight_bits(samples: np.ndarray, bit_depth: int | None) -> tuple[Image.Image, int | None]:
    """The 8-bit image, and the depth that it needs. A widened 8-bit image says nothing of that."""
    colours = 3 if samples.shape[-1] >= 3 else 1
    colour, alpha = samples[..., :colours], samples[..., colours:]
    own_depth, depth = None, 16
    if not _is_widened(colour):
        peak = int(colour.max())
        own_depth = next(bits for bits in DEPTHS if peak < 1 << bits)
        depth = bit_depth or own_depth
        if own_depth > depth and (colour >> depth > 0).mean() > 0.5:
            raise HfVitError(f"holds {own_depth}-bit data, but the model expects {depth}-bit data")
    colour = np.minimum(colour >> (depth - 8), 255)
    # An alpha channel may span all 16 bits or just the camera's.
    alpha = alpha >> (8 if alpha.size and alpha.max() >> depth else depth - 8)
    pixels = np.concatenate([colour, alpha], axis=-1).astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels), own_depth
