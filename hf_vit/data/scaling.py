"""From what microscopes, satellites and raw converters write to three channels of 8 bits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from PIL import Image

from hf_vit.errors import HfVitError

DEPTHS = (8, 10, 12, 14, 16)
# One pixel in this many, at each end, may be hot, dead or saturated without setting the range.
PIXELS_FOR_ONE_OUTLIER = 1000
PIXELS_MEASURED = 250_000
# Floats within these bounds are meant to lie from 0 to 1, give or take a filter's overshoot.
UNIT_BOUNDS = (-0.25, 1.5)
# Floats that stay below this are measurements in some unit, and not a camera's counts.
FEWEST_COUNTS = 32
# An image whose range is this many times that of 95% of the others is faulty, not just bright.
OUTLYING_IMAGE = 4
# Maps mark the pixels that have no measurement with the largest float there is.
NO_DATA = np.float32(1e30)
# Around a measured range, for later images that are a little darker or brighter.
MARGIN = 0.05

Range = tuple[float, float]


class Samples(NamedTuple):
    """An image's values as they are stored."""

    values: np.ndarray  # [height, width, channels]; NaN where nothing was measured
    alpha: np.ndarray | None = None  # [height, width]
    # A photo's channels share one scale. Stains and spectral bands each have their own.
    kind: Literal["photo", "inverted", "bands"] = "photo"


class Extent(NamedTuple):
    """The values that one deep image uses, without its outlying pixels."""

    ranges: tuple[Range, ...]  # of red, green and blue
    is_float: bool

    @property
    def low(self) -> float:
        return min(low for low, _ in self.ranges)

    @property
    def high(self) -> float:
        return max(high for _, high in self.ranges)

    @property
    def is_unit(self) -> bool:
        return self.is_float and UNIT_BOUNDS[0] < self.low and self.high < UNIT_BOUNDS[1]

    @property
    def bit_depth(self) -> int | None:
        """The fewest bits that hold it, if it is like a camera's counts."""
        if self.low < 0 or (self.is_float and self.high < FEWEST_COUNTS):
            return None
        return next((bits for bits in DEPTHS if self.high < 1 << bits), None)


@dataclass(frozen=True)
class Scaling:
    """How deep images become 8-bit. Training settles it, and it is saved with the model.

    Args:
        bit_depth: The bits in use in integer data.
        ranges: The values that become black and white in red, green and blue, where the data
            fills too little of any bit depth. With neither, each image is scaled by itself.
        channels: Those that are read from an image with several, counted from 1.
    """

    bit_depth: int | None = None
    ranges: tuple[Range, ...] | None = None
    channels: tuple[int, ...] | None = None

    @classmethod
    def from_saved(cls, saved: dict[str, Any]) -> Self:
        ranges, channels = saved.get("pixel_ranges"), saved.get("channels")
        return cls(
            saved.get("bit_depth"),
            tuple((low, high) for low, high in ranges) if ranges else None,
            tuple(channels) if channels else None,
        )

    def to_saved(self) -> dict[str, Any]:
        return {"bit_depth": self.bit_depth, "pixel_ranges": self.ranges, "channels": self.channels}

    @classmethod
    def settle(cls, extents: Sequence[Extent], channels: tuple[int, ...] | None) -> Self:
        """One scale for a data set, so that a dim image stays dim."""
        # Beside a camera's counts, floats from 0 to 1 keep their own scale.
        if not all(extent.is_float for extent in extents):
            extents = [extent for extent in extents if not extent.is_unit]
        if not extents:
            return cls(channels=channels)
        bounds = np.array([extent.ranges for extent in extents])  # [images, 3, low and high]
        sizes = np.abs(bounds).max((1, 2))
        usual_size = np.quantile(sizes, 0.95, method="lower")
        if usual_size > 0:
            bounds = bounds[sizes <= OUTLYING_IMAGE * usual_size]
        lows, highs = bounds[..., 0].min(0).tolist(), bounds[..., 1].max(0).tolist()
        is_float = all(extent.is_float for extent in extents)
        whole = Extent(tuple(zip(lows, highs, strict=True)), is_float)
        narrowest = min(high - low for low, high in whole.ranges)
        # Data that fills half of a standard range keeps the look that viewers give it.
        if whole.is_unit and narrowest >= 0.5:
            return cls(None, ((0.0, 1.0),) * 3, channels)
        bit_depth = None if is_float else whole.bit_depth or DEPTHS[-1]
        if not is_float and whole.bit_depth and narrowest >= 1 << (whole.bit_depth - 1):
            return cls(bit_depth, None, channels)
        return cls(bit_depth, tuple(map(_with_margin, whole.ranges)), channels)

    def clips(self, extent: Extent) -> bool:
        if self.ranges:
            return any(
                own[1] > ours[1] for own, ours in zip(extent.ranges, self.ranges, strict=True)
            )
        return self.bit_depth is not None and extent.high >= 1 << self.bit_depth

    def describe(self) -> list[str]:
        notes = []
        if self.channels:
            notes.append(f"Channels read: {', '.join(map(str, self.channels))}.")
        if self.ranges:
            spans = dict.fromkeys(f"{low:.5g} to {high:.5g}" for low, high in self.ranges)
            notes.append(f"Pixel values from {', '.join(spans)} span black to white.")
        elif self.bit_depth:
            notes.append(f"16-bit images are read as {self.bit_depth}-bit data.")
        return notes


def parse_channels(text: str | None) -> tuple[int, ...] | None:
    if text is None:
        return None
    numbers = text.strip("[]()").replace(",", " ").split()
    if not 1 <= len(numbers) <= 3 or not all(n.isdecimal() and int(n) > 0 for n in numbers):
        raise HfVitError(f"--channels {text}: give one to three numbers from 1, such as 4,3,2.")
    return tuple(map(int, numbers))


def _with_margin(span: Range) -> Range:
    low, high = span
    margin = MARGIN * (high - low)
    return (max(0.0, low - margin) if low >= 0 else low - margin), high + margin


def to_eight_bits(samples: Samples, scaling: Scaling) -> tuple[Image.Image, Extent | None]:
    """The 8-bit image, and the values that it uses. An image that shows its own scale has none."""
    values, extent = _chosen_channels(samples, scaling.channels), None
    if values.dtype == np.uint8:
        levels = values
    elif values.dtype == bool:
        levels = values * np.uint8(255)
    elif _is_widened(values):
        levels = (values >> 8).astype(np.uint8)
    else:
        extent = _measure(values, by_channel=samples.kind == "bands")
        levels = _levels(values, extent, scaling)
    if samples.kind == "inverted":
        levels = 255 - levels
    if levels.shape[-1] == 2:
        levels = np.pad(levels, ((0, 0), (0, 0), (0, 1)))
    image = Image.fromarray(levels[..., 0] if levels.shape[-1] == 1 else levels)
    if samples.alpha is not None:
        image.putalpha(Image.fromarray(_opacity(samples.alpha, extent)))
    return image, extent


def _chosen_channels(samples: Samples, channels: tuple[int, ...] | None) -> np.ndarray:
    values, count = samples.values, samples.values.shape[-1]
    is_rendered = count == 3 and samples.kind == "photo" and values.dtype == np.uint8
    if channels and count > 1 and not is_rendered:
        if max(channels) > count:
            raise HfVitError(f"has {count} channels, so channel {max(channels)} cannot be read")
        return values[..., [channel - 1 for channel in channels]]
    if count > 3 and samples.kind == "bands":
        raise HfVitError(f"has {count} channels; choose up to three, as with --channels 1,2,3")
    return values[..., :3]


def _is_widened(values: np.ndarray) -> bool:
    """Whether these are 8-bit levels times 257 or 256, however dark the picture is."""
    if values.dtype.kind not in "ui" or values.itemsize == 1:
        return False
    low, high = values & 255, values >> 8
    if high.min() < 0 or high.max() > 255:
        return False
    # A few round numbers, as in a test chart, are multiples of 256 by chance.
    return np.array_equal(low, high) or (not low.any() and len(np.unique(high)) > 8)


def _spread_sample(values: np.ndarray) -> np.ndarray:
    """[pixels, channels], evenly spaced over the image."""
    step = math.ceil(math.sqrt(values.shape[0] * values.shape[1] / PIXELS_MEASURED))
    return values[::step, ::step].reshape(-1, values.shape[-1])


def _measure(values: np.ndarray, by_channel: bool) -> Extent:
    ranges = [_robust_range(channel) for channel in _spread_sample(values).T]
    extent = Extent((*ranges, *ranges, *ranges)[:3], values.dtype.kind == "f")
    return extent if by_channel else extent._replace(ranges=((extent.low, extent.high),) * 3)


def _robust_range(values: np.ndarray) -> Range:
    values = values[np.abs(values) < NO_DATA] if values.dtype.kind == "f" else values
    if not len(values):
        return 0.0, 0.0
    outliers = min(math.ceil(len(values) / PIXELS_FOR_ONE_OUTLIER), len(values) // 8)
    places = [outliers, len(values) - 1 - outliers]
    low, high = np.partition(values, places)[places].tolist()
    return float(low), float(high)


def _levels(values: np.ndarray, extent: Extent, scaling: Scaling) -> np.ndarray:
    is_for_floats = scaling.ranges and not scaling.bit_depth
    if extent.is_unit and not is_for_floats:
        return _stretched(values, ((0.0, 1.0),) * 3)
    if scaling.ranges:
        if _is_mostly_above(values, scaling.ranges):
            white = max(high for _, high in scaling.ranges)
            raise HfVitError(f"has values up to {extent.high:.5g}, but white is {white:.5g} here")
        return _stretched(values, scaling.ranges)
    bit_depth = scaling.bit_depth or extent.bit_depth
    if bit_depth is None:
        return _stretched(values, extent.ranges)
    white = (1 << bit_depth) - 1
    if (_spread_sample(values) > white).mean() > 0.5:
        held = f"{extent.bit_depth}-bit data" if extent.bit_depth else "larger values"
        raise HfVitError(f"holds {held}, but the model expects {bit_depth}-bit data")
    counts = np.nan_to_num(values).clip(0, white).astype(np.uint16, copy=False)
    return (counts >> (bit_depth - 8)).astype(np.uint8)


def _is_mostly_above(values: np.ndarray, ranges: tuple[Range, ...]) -> bool:
    """By more than the range's own width: an image that is merely bright is clipped."""
    lows, highs = np.array(ranges[: values.shape[-1]]).T
    return bool((_spread_sample(values) > highs + (highs - lows)).mean() > 0.5)


def _stretched(values: np.ndarray, ranges: tuple[Range, ...]) -> np.ndarray:
    levels = np.empty(values.shape, np.uint8)
    for channel, (low, high) in enumerate(ranges[: values.shape[-1]]):
        shares = (values[..., channel].clip(low, high).astype(np.float32) - low) / (high - low or 1)
        levels[..., channel] = np.nan_to_num(shares * 255, copy=False).round()
    return levels


def _opacity(alpha: np.ndarray, colours: Extent | None) -> np.ndarray:
    """An alpha channel may span its whole type, or only the bits that the colours use."""
    if alpha.dtype == np.uint8:
        return alpha
    if alpha.dtype.kind in "fb":
        return (np.nan_to_num(alpha).clip(0, 1) * 255).round().astype(np.uint8)
    bit_depth = (colours and colours.bit_depth) or 16
    needed = next((bits for bits in DEPTHS if bits >= bit_depth and alpha.max() < 1 << bits), 16)
    return (alpha >> (needed - 8)).clip(0, 255).astype(np.uint8)
