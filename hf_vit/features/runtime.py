"""Running a model on images: the device, the precision and the batches."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from threading import RLock
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from hf_vit.console import say
from hf_vit.data.images import ImageInput, UnreadableImage
from hf_vit.data.parallel import batched, map_ahead
from hf_vit.data.preprocess import Preprocessing, send
from hf_vit.errors import HfVitError
from hf_vit.features.gpu_faults import driver_fault, kernel_fault
from hf_vit.models.base import Encoder
from hf_vit.models.fast import CPU_HAS_BF16

T = TypeVar("T")

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
# Two threads at once on Apple's GPU can kill the process (PyTorch's issue 197805).
ONE_THREAD_DEVICES, _ONE_THREAD = {"mps"}, RLock()

_say_once = cache(say)


def _accelerator(index: int) -> tuple[torch.device | None, str | None]:
    """The GPU or, if one is there that cannot be used, the reason."""
    found = torch.accelerator.current_accelerator(check_available=True)
    if found is None:
        return None, driver_fault()
    if index >= torch.accelerator.device_count():
        raise HfVitError(f"There is no {found.type}:{index} here. Use --device {found.type}.")
    fault = kernel_fault(index) if found.type == "cuda" else None
    return (None if fault else found), fault


def choose_device(name: str | torch.device | None = None) -> torch.device:
    """The one named, or else a GPU whenever there is one."""
    try:
        named = torch.device(name) if name else None
    except RuntimeError:
        raise HfVitError(f"Unknown device {name!r}. Use cpu, cuda, cuda:1 or mps.") from None
    if named and named.type in ("cpu", "meta"):
        return named
    found, fault = _accelerator((named and named.index) or 0)
    if named is None:
        if fault:
            _say_once(f"Running on the CPU. {fault}")
        return found or torch.device("cpu")
    if fault and named.type == "cuda":
        raise HfVitError(fault)
    if found is None or named.type != found.type:
        raise HfVitError(f"There is no {named.type} device here. Use --device cpu.")
    return named


def choose_dtype(device: torch.device, name: str | torch.dtype | None = None) -> torch.dtype:
    """The one named, or else the fastest that the device computes natively."""
    if name is not None:
        if (dtype := DTYPES.get(str(name).removeprefix("torch."))) is None:
            raise HfVitError(f"Unknown dtype {name!r}. Choose from {', '.join(DTYPES)}.")
        return dtype
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float16
    return torch.bfloat16 if device.type == "cpu" and CPU_HAS_BF16 else torch.float32


class Runtime(NamedTuple):
    device: torch.device
    dtype: torch.dtype

    @classmethod
    def choose(cls, device: Any = None, dtype: Any = None) -> "Runtime":
        device = choose_device(device)
        return cls(device, choose_dtype(device, dtype))

    def place(self, encoder: Encoder) -> None:
        """Weights are cast to bf16, but not to fp16, in which the residual stream can overflow."""
        with torch.inference_mode(False):
            encoder.to(self.device, torch.float32 if self.dtype == torch.float16 else self.dtype)

    def autocast(self) -> AbstractContextManager[Any]:
        kind = "cpu" if self.device.type == "meta" else self.device.type
        return torch.autocast(kind, torch.float16, enabled=self.dtype == torch.float16)

    def turn(self) -> AbstractContextManager[Any]:
        """Around a thread's work on the device, from sending pixels to fetching results."""
        return _ONE_THREAD if self.device.type in ONE_THREAD_DEVICES else nullcontext()

    def send(self, pixels: Tensor) -> Tensor:
        """Batches travel as uint8, a quarter the size of the floats they become."""
        return send(pixels, self.device)

    def batch_size(self, preprocessing: Preprocessing) -> int:
        height, width = preprocessing.size
        at_224 = 128 if self.device.type == "cuda" else 32
        return max(1, min(4 * at_224, at_224 * 224**2 // (height * width)))


def within_memory(
    run: Callable[[Tensor], T],
    pixels: Tensor,
    join: Callable[[list[T]], T] = torch.cat,  # type: ignore[assignment]
) -> T:
    """`run(pixels)`, in halves for as long as the GPU has too little memory for it."""
    try:
        return run(pixels)
    except torch.OutOfMemoryError:
        if len(pixels) == 1:
            raise
    return join([within_memory(run, half, join) for half in pixels.chunk(2)])


class Batch(NamedTuple):
    sources: list[ImageInput]
    errors: list[UnreadableImage | None]
    pixels: Tensor  # uint8, of the readable ones

    def whole(self) -> Tensor:
        """The pixels, provided that every image could be read."""
        for error in filter(None, self.errors):
            raise error
        return self.pixels


def pixel_batches(
    sources: Iterable[ImageInput], preprocessing: Preprocessing, size: int
) -> Iterator[Batch]:
    """Other threads decode the next batch while the caller works on this one."""

    def load(source: ImageInput) -> tuple[Any, Tensor | UnreadableImage]:
        try:
            return source, preprocessing.load(source)
        except UnreadableImage as error:
            return source, error

    nothing = torch.zeros(0, 3, *preprocessing.size, dtype=torch.uint8)
    for batch in batched(map_ahead(load, sources, max(1, size // 8)), size):
        pixels = [each for _, each in batch if isinstance(each, Tensor)]
        errors = [None if isinstance(each, Tensor) else each for _, each in batch]
        yield Batch(
            [source for source, _ in batch], errors, torch.stack(pixels) if pixels else nothing
        )
