"""The encoder that training starts from."""

from dataclasses import replace

import torch
from huggingface_hub.errors import StrictDataclassError

from hf_vit.data.preprocess import Preprocessing
from hf_vit.errors import HfVitError
from hf_vit.models import ARCHITECTURES
from hf_vit.models.base import Encoder
from hf_vit.train.options import FREE_FIELDS, Options
from hf_vit.weights.load import Loaded, assemble, reconfigured


def architecture_of(loaded: Loaded) -> str:
    kind = type(loaded.model.config)
    return next(name for name, each in ARCHITECTURES.items() if each.config_class is kind)


def new_encoder(options: Options) -> Loaded:
    if options.model not in ARCHITECTURES:
        raise HfVitError(f"From scratch, --model must be one of {', '.join(ARCHITECTURES)}.")
    kind, side = ARCHITECTURES[options.model], options.image_size or 224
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


def adapted_encoder(base: Loaded, options: Options, also_free: tuple[str, ...] = ()) -> Loaded:
    """The base without its head, looking at whole pictures of the chosen size."""
    fixed = options.config.keys() - {*FREE_FIELDS, *also_free}
    if fixed or options.preset:
        raise HfVitError(
            f"{min(fixed, default='preset')} is fixed by the pretrained weights. Choose another "
            "--model, or add --recipe scratch for a new one."
        )
    changes = {name: options.config[name] for name in FREE_FIELDS & options.config.keys()}
    # Our head replaces whatever pooled the tokens before.
    config = reconfigured(base.model.config, **changes, tanh_pooler=False, extra_pooled_blocks=[])
    tensors = {k: v for k, v in base.encoder.state_dict().items() if not k.startswith("pooler.")}
    encoder = assemble(config, tensors)
    side = options.image_size or scaled_side(encoder, base.preprocessing, options.image_scale)
    return replace(base, model=encoder, preprocessing=base.preprocessing.whole_picture(side))


def scaled_side(encoder: Encoder, preprocessing: Preprocessing, scale: float) -> int:
    """In whole cells of the last block."""
    cell = encoder.grids(*preprocessing.size)[-1].cell
    return max(1, round(min(preprocessing.size) * scale / cell)) * cell
