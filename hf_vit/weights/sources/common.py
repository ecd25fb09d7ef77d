"""What every family's conversion needs."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_vit.data.preprocess import Preprocessing
from hf_vit.errors import HfVitError
from hf_vit.models.config import BaseConfig

Json = dict[str, Any]
Tensors = dict[str, Tensor]
Rules = Sequence[tuple[str, Any]]  # patterns and their replacements, applied in turn


class Checkpoint(NamedTuple):
    config: BaseConfig
    tensors: Tensors
    preprocessing: Preprocessing | None = None  # None where the folder has a processor file


def require(saved: Json, **supported: Any) -> None:
    for name, value in supported.items():
        if saved.get(name, value) != value:
            raise HfVitError(f"{name}={saved[name]!r} is not supported, only {value!r}.")


def square(name: str, size: int | list[int]) -> int:
    if isinstance(size, int):
        return size
    if len(set(size)) > 1:
        raise HfVitError(f"an oblong {name}, {size}, is not supported.")
    return size[0]


def copied(saved: Json, names: str) -> Json:
    return {name: saved[name] for name in names.split() if name in saved}


def rename(tensors: Tensors, rules: Rules) -> Tensors:
    renamed = {}
    for name, tensor in tensors.items():
        for pattern, replacement in rules:
            name = re.sub(pattern, replacement, name)
        renamed[name] = tensor
    return renamed


def join(tensors: Tensors, parts: Sequence[str], whole: str) -> None:
    """Layers that read the same input become one. A bias that only some have is filled with zeros.

    Each argument is a piece of a name, such as ".attn.q.". Incomplete sets of weights are left, to
    be reported as missing and left over.
    """
    first = f"{parts[0]}weight"
    for stem in [name.removesuffix(first) for name in tensors if name.endswith(first)]:
        if any(f"{stem}{part}weight" not in tensors for part in parts):
            continue
        weights = [tensors.pop(f"{stem}{part}weight") for part in parts]
        biases = [tensors.pop(f"{stem}{part}bias", None) for part in parts]
        tensors[f"{stem}{whole}weight"] = torch.cat(weights)
        if any(bias is not None for bias in biases):
            pairs = zip(weights, biases, strict=True)
            filled = [weight.new_zeros(len(weight)) if b is None else b for weight, b in pairs]
            tensors[f"{stem}{whole}bias"] = torch.cat(filled)
