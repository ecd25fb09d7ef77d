"""The encoder that training starts from."""

import os
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from huggingface_hub.errors import StrictDataclassError

from hf_vit.data.preprocess import Preprocessing
from hf_vit.errors import HfVitError
from hf_vit.models import ARCHITECTURES
from hf_vit.models.base import Encoder
from hf_vit.train.earlier import was_trained_here
from hf_vit.train.options import FREE_FIELDS, SHORTENING_FIELDS, Options
from hf_vit.train.recipe import resolve
from hf_vit.weights.load import Loaded, assemble, load_model, reconfigured


class Start(NamedTuple):
    options: Options  # in full, which takes knowing the architecture
    loaded: Loaded  # the encoder, with the run's preprocessing
    continued: Loaded | None = None  # the base with its head, if hf-vit has trained it before

    @property
    def is_size_open(self) -> bool:
        """Whether the run may choose the side of the model's input."""
        options = self.options
        is_given = options.image_size or options.image_scale or self.continued
        return not is_given and options.pretrained and self.loaded.encoder.bears_resizing


def starting_point(
    recipe: str | os.PathLike | None, settings: dict[str, Any], options: Options
) -> Start:
    """`options` were resolved without an architecture, and say which model to load."""
    if not options.pretrained:
        options = resolve(recipe, settings, options.base if options.base in ARCHITECTURES else None)
        return Start(options, new_encoder(options))
    base = load_model(options.base)
    options = resolve(recipe, settings, "linformer" if options.converts else architecture_of(base))
    if options.lora_rank and base.model.config.partly_new:
        raise HfVitError("LoRA would leave this model's new modules random. Drop --lora-rank.")
    is_continued = was_trained_here(base)
    return Start(
        options, adapted_encoder(base, options, is_continued), base if is_continued else None
    )


def architecture_of(loaded: Loaded) -> str:
    kind = type(loaded.model.config)
    return next(name for name, each in ARCHITECTURES.items() if each.config_class is kind)


def new_encoder(options: Options) -> Loaded:
    if options.base not in ARCHITECTURES:
        raise HfVitError(f"From scratch, --model must be one of {', '.join(ARCHITECTURES)}.")
    kind, side = ARCHITECTURES[options.base], options.image_size or 224
    fields = options.config | {"image_size": side}
    torch.manual_seed(options.seed)
    try:
        if options.preset:
            config = kind.config_class.from_preset(options.preset, **fields)
        else:
            config = kind.config_class(**fields)
        return Loaded(kind.encoder_class(config), Preprocessing((side, side)))
    except (ValueError, IndexError, ZeroDivisionError, RuntimeError, StrictDataclassError) as error:
        raise HfVitError(f"That model cannot be built: {' '.join(str(error).split())}") from None


def adapted_encoder(base: Loaded, options: Options, is_continued: bool) -> Loaded:
    """The base without its head, looking at whole pictures of the chosen size."""
    fixed = options.config.keys() - {*FREE_FIELDS, *(SHORTENING_FIELDS if options.converts else ())}
    if fixed or options.preset:
        raise HfVitError(
            f"{min(fixed, default='preset')} is fixed by the pretrained weights. Choose another "
            "--model, or add --recipe scratch for a new one."
        )
    changes = {name: options.config[name] for name in FREE_FIELDS & options.config.keys()}
    # Our head replaces whatever pooled the tokens before.
    config = reconfigured(base.model.config, **changes, tanh_pooler=False, bag_pooling=None)
    tensors = {k: v for k, v in base.encoder.state_dict().items() if not k.startswith("pooler.")}
    encoder = assemble(config, tensors)
    side = options.image_size
    if side is None and is_continued and options.image_scale is None:
        side = min(base.preprocessing.size)
    scale = options.image_scale or options.pretrained_scale
    side = side or scaled_side(encoder, base.preprocessing, scale)
    return replace(base, model=encoder, preprocessing=base.preprocessing.whole_picture(side))


def scaled_side(encoder: Encoder, preprocessing: Preprocessing, scale: float) -> int:
    """In whole cells of the last block."""
    cell = encoder.grids(*preprocessing.size)[-1].cell
    return max(1, round(min(preprocessing.size) * scale / cell)) * cell
