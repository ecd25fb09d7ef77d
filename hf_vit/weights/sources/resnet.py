"""A ResNet, from transformers or timm, as the trunk of a Visual Transformer."""

import re

import torch

from hf_vit.errors import HfVitError
from hf_vit.models.visual_transformer import HFVisualTransformerConfig, HFVisualTransformerModel
from hf_vit.weights.sources.common import (
    Checkpoint,
    Json,
    Tensors,
    copied,
    rename,
    require,
)
from hf_vit.weights.sources.timm_format import timm_preprocessing

# A Visual Transformer has no use for a ResNet's last stage and head.
RESNET_TOP = re.compile(r"(resnet\.)?encoder\.stages\.3\.|classifier\.|layer4\.|fc\.")
RESNET_NAMES = [
    (r"^(resnet\.)?(?=embedder|encoder)", "trunk."),
    (r"^(?=conv1|bn1)", "trunk.embedder.embedder."),  # timm's, from here on
    (r"^layer(\d)", lambda m: f"trunk.encoder.stages.{int(m[1]) - 1}.layers"),
    (r"(?<=\d\.)(conv|bn)(\d)", lambda m: f"layer.{int(m[2]) - 1}.{m[0]}"),
    (r"\.downsample\.", ".shortcut."),
    (r"\.(conv\d|(?<=shortcut\.)0)\.", ".convolution."),
    (r"\.(bn\d|(?<=shortcut\.)1)\.", ".normalization."),
]


def as_trunk(saved: Json, tensors: Tensors) -> Checkpoint:
    """A Visual Transformer with this trunk. Its modules are new, and it has no head."""
    preprocessing = None
    if name := saved.get("architecture"):
        preset = name.replace("resnet", "R")
        if preset not in HFVisualTransformerConfig.presets or saved.get("model_args"):
            raise HfVitError(f"timm's {name} is not supported, only plain resnet18 to resnet101.")
        config = HFVisualTransformerConfig.from_preset(preset)
        preprocessing = timm_preprocessing(saved)
    else:
        require(saved, hidden_act="relu", num_channels=3)
        require(saved, downsample_in_first_stage=False, downsample_in_bottleneck=False)
        config = HFVisualTransformerConfig(
            **copied(saved, "layer_type embedding_size"),
            hidden_sizes=saved["hidden_sizes"][:3],
            depths=saved["depths"][:3],
            num_hidden_layers=2 if sum(saved["depths"]) <= 8 else 3,
        )
    config.partly_new = True
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)  # A resumed run must find the same start.
        new = HFVisualTransformerModel(config).state_dict()
    trunk = {name: tensor for name, tensor in tensors.items() if not RESNET_TOP.match(name)}
    modules = {name: tensor for name, tensor in new.items() if not name.startswith("trunk.")}
    return Checkpoint(config, modules | rename(trunk, RESNET_NAMES), preprocessing)
