"""MODEL, whether a folder or a Hub id, ours or another library's, as one of our models.

No code that comes with a checkpoint runs: only JSON and tensors are read.
"""

import hashlib
import itertools
import json
import os
import pickle
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import xxhash
import yaml
from huggingface_hub import metadata_load, snapshot_download
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, StrictDataclassError
from huggingface_hub.utils import httpx, tqdm
from safetensors import SafetensorError, safe_open
from torch import Tensor

from hf_vit.data.hub_timeouts import cap_hub_timeouts
from hf_vit.data.names import is_hub_id
from hf_vit.data.preprocess import Preprocessing
from hf_vit.data.slides.tiling import Scale
from hf_vit.errors import HfVitError
from hf_vit.models import ARCHITECTURES
from hf_vit.models.base import Encoder, ImageClassifier
from hf_vit.models.config import BaseConfig
from hf_vit.weights import sources
from hf_vit.weights.licence import HUB, Licence

DEFAULT_BASES = {
    "vit": "facebook/dinov2-small",
    "linformer": "facebook/dinov2-small",
    "swin": "microsoft/swin-tiny-patch4-window7-224",
    "vt": "timm/resnet18.a1_in1k",
}
CLASSIFIERS = {kind.config_class.model_type: kind for kind in ARCHITECTURES.values()}
PROCESSOR_FILE = "preprocessor_config.json"
OPTIMIZED_FILES = ("optimized.json", "optimized.safetensors")
WEIGHTS_FILE, WEIGHTS_INDEX = "model.safetensors", "model.safetensors.index.json"
TORCH_WEIGHTS_FILE = "pytorch_model.bin"
STATISTICS_FILE = "statistics.safetensors"
NETWORK_ERRORS = (OSError, HfHubHTTPError, httpx.HTTPError)


@dataclass
class Loaded:
    """A model, with all that is needed to feed it and to credit it."""

    model: ImageClassifier | Encoder
    preprocessing: Preprocessing
    base_model: str | None = None  # a Hub id, never a local path
    licence: Licence = field(default_factory=Licence)
    folder: Path | None = None
    is_ours: bool = False  # whether the folder is in our format
    scale: Scale = field(default_factory=Scale)

    @property
    def encoder(self) -> Encoder:
        return self.model if isinstance(self.model, Encoder) else self.model.encoder

    def require_head(self) -> ImageClassifier:
        if not isinstance(self.model, ImageClassifier):
            raise HfVitError(
                f"{self.folder if self.is_ours else self.base_model or self.folder} has no "
                "classification head. Give it one with `hf-vit train DATA --model MODEL`."
            )
        return self.model


class _Patient(tqdm):
    """No bar for files that are already here."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"delay": 2})


def locate(name: str | os.PathLike) -> Path:
    """The model's folder, downloaded if need be."""
    if Path(name).expanduser().is_dir():
        return Path(name).expanduser()
    if not is_hub_id(name):
        raise HfVitError(f"{name} is not a model folder, nor a Hub id such as owner/name.")

    def download(*patterns: str) -> Path:
        options: dict[str, Any] = {"ignore_patterns": "*/*", "tqdm_class": _Patient}
        return Path(snapshot_download(str(name), allow_patterns=list(patterns), **options))

    cap_hub_timeouts()
    try:
        companions = ("README.md", *OPTIMIZED_FILES, STATISTICS_FILE)
        folder = download("*.json", "model*.safetensors", *companions)
        return folder if any(folder.glob("model*.safetensors")) else download(TORCH_WEIGHTS_FILE)
    except NETWORK_ERRORS as error:
        # The client reports some refusals as a miss in its cache, caused by the refusal.
        if isinstance(error, GatedRepoError) or isinstance(error.__cause__, GatedRepoError):
            raise HfVitError(
                f"{name} is gated: its authors must grant you access.\n"
                f"Ask for it at {HUB}/{name}, then run `hf auth login`."
            ) from None
        response = getattr(error, "response", getattr(error.__cause__, "response", None))
        if response is not None and response.status_code in (401, 403, 404):
            why = "is not on the Hub. Check the name, or run `hf auth login` if it is private"
        else:
            why = "the Hub cannot be reached to download it. Check the connection"
        raise HfVitError(f"{name} is not a folder here, and {why}.") from None


def load_model(name: str | os.PathLike) -> Loaded:
    """In fp32 on the CPU, in evaluation mode. A checkpoint with no head gives an encoder."""
    if isinstance(name, str) and not os.path.isfile(os.path.join(name, "config.json")):
        name = DEFAULT_BASES.get(name, name)
    folder = locate(name)
    try:
        with torch.inference_mode(False):
            loaded = _read(folder)
    except (ValueError, TypeError, StrictDataclassError) as error:
        raise HfVitError(f"{name}: {' '.join(str(error).split())}") from None
    readme = folder / "README.md"
    card: dict[str, Any] = {}
    with suppress(OSError, ValueError, yaml.YAMLError):  # A card only gives credit.
        card = metadata_load(readme) or {}
    base = card.get("base_model") if Path(name).expanduser().is_dir() else str(name)
    loaded.base_model = base if is_hub_id(base) else None
    loaded.licence = Licence.from_card(card, loaded.base_model)
    return loaded


def read_json(file: Path) -> dict[str, Any]:
    if not file.exists():
        raise HfVitError(f"there is no {file.name}, so it is not a whole model.")
    try:
        content = json.loads(file.read_bytes())
    except ValueError as error:
        raise HfVitError(f"{file.name} is not valid JSON ({error}). Copy it again.") from None
    if not isinstance(content, dict):
        raise HfVitError(f"{file.name} holds no JSON object. Copy it again.")
    return content


def _read_safetensors(file: Path) -> dict[str, Tensor]:
    try:
        with safe_open(file, "pt") as stored:
            names = itertools.filterfalse(sources.IGNORED.search, stored.keys())
            # Copies, since Windows cannot replace a file that a tensor still maps.
            return {name: stored.get_tensor(name).clone() for name in names}
    except SafetensorError as error:
        raise HfVitError(f"{file.name} is damaged or cut short ({error}). Copy it again.") from None


def _read_pickle(file: Path) -> dict[str, Tensor]:
    """Several pathology models have no other form. `weights_only` builds tensors and no more."""
    try:
        stored = torch.load(file, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, IndexError):
        stored = None
    if not isinstance(stored, dict) or not all(isinstance(t, Tensor) for t in stored.values()):
        raise HfVitError(f"{file.name} is damaged, or holds more than tensors, so it is not read.")
    return {name: tensor for name, tensor in stored.items() if not sources.IGNORED.search(name)}


def read_tensors(file: Path) -> dict[str, Tensor]:
    if not file.exists():
        raise HfVitError(f"there is no {file.name}, so it is not a whole model.")
    tensors = _read_pickle(file) if file.name == TORCH_WEIGHTS_FILE else _read_safetensors(file)
    for name, tensor in tensors.items():
        # The sum is quick, and is finite unless a value is not or the sum itself overflows.
        if (
            tensor.is_floating_point()
            and not tensor.sum().isfinite()
            and not tensor.isfinite().all()
        ):
            raise HfVitError(f"{file.name} has NaN or infinite weights in {name}. Train it again.")
    return tensors


def _tensors(folder: Path) -> dict[str, Tensor]:
    forms = (WEIGHTS_FILE, WEIGHTS_INDEX, TORCH_WEIGHTS_FILE)
    form = next((name for name in forms if (folder / name).exists()), WEIGHTS_FILE)
    files = (
        set(read_json(folder / form)["weight_map"].values()) if form == WEIGHTS_INDEX else {form}
    )
    tensors = {}
    for file in (folder / os.path.basename(name) for name in files):
        tensors.update(read_tensors(file))
    return tensors


def _read(folder: Path) -> Loaded:
    saved, preprocessing = read_json(folder / "config.json"), None
    if ours := CLASSIFIERS.get(saved.get("model_type")):
        config, tensors = ours.config_class.from_dict(saved), _tensors(folder)
        tensors = {name.removeprefix("encoder."): tensor for name, tensor in tensors.items()}
    else:
        config, tensors, preprocessing = sources.convert(saved, _tensors(folder))
    processor = {} if preprocessing else read_json(folder / PROCESSOR_FILE)
    preprocessing = preprocessing or Preprocessing.from_processor(processor)
    model, scale = assemble(config, tensors), Scale.from_saved(processor)
    return Loaded(model, preprocessing, folder=folder, is_ours=bool(ours), scale=scale)


def identity(model: ImageClassifier) -> str:
    """Tells one trained model from another, by its head, which stays in fp32 everywhere."""
    return hashlib.sha256(model.head.weight.detach().cpu().numpy().tobytes()).hexdigest()


def weights_digest(model: Encoder | ImageClassifier) -> str:
    digest = xxhash.xxh3_128()
    for tensor in model.state_dict().values():
        digest.update(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def read_companion(loaded: Loaded, name: str) -> dict[str, Tensor] | None:
    """Tensors that lie beside the weights, if they were made for this very model."""
    if not (loaded.is_ours and loaded.folder and (loaded.folder / name).exists()):
        return None
    tensors = read_tensors(loaded.folder / name)
    with safe_open(loaded.folder / name, "pt") as file:
        owner = (file.metadata() or {}).get("model")
    has_head = isinstance(loaded.model, ImageClassifier)
    return tensors if has_head and owner == identity(loaded.require_head()) else None


def reconfigured(config: BaseConfig, **changes: Any) -> Any:
    return type(config).from_dict(config.to_dict() | changes)


def assemble(config: BaseConfig, tensors: dict[str, Tensor]) -> Any:
    """A model made of exactly these tensors: the encoder's, and `head.*` for a classifier."""
    kind: Any = CLASSIFIERS[config.model_type]
    has_head = any(name.startswith("head.") for name in tensors)
    config.dtype = torch.float32
    config.label2id = {name: int(index) for index, name in (config.id2label or {}).items()}
    with torch.device("meta"):
        model = kind(config) if has_head else kind.encoder_class(config)
    expected = {name.removeprefix("encoder."): (name, t) for name, t in model.state_dict().items()}
    faults = {
        "missing": expected.keys() - tensors.keys(),
        "left over": tensors.keys() - expected.keys(),
        "of the wrong shape": {
            name
            for name in expected.keys() & tensors
            if expected[name][1].shape != tensors[name].shape
        },
    }
    if told := [
        f"{len(names)} {fault} ({', '.join(sorted(names)[:4])})"
        for fault, names in faults.items()
        if names
    ]:
        raise HfVitError(f"its tensors do not fit the architecture: {'; '.join(told)}.")
    state = {full: tensors[name].to(like.dtype) for name, (full, like) in expected.items()}
    model.load_state_dict(state, assign=True)
    return model.eval()
