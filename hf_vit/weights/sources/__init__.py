"""transformers' and timm's checkpoints, as our config and our tensor names. One file a family."""

import re

from hf_vit.errors import HfVitError
from hf_vit.weights.sources import clip, dinov2, dinov3, resnet, siglip, swin, timm_vit, vit
from hf_vit.weights.sources.common import Checkpoint, Json, Tensors

# Not weights of an image encoder: a pre-training token, tables that follow from the config, and
# whatever serves to compare images with text.
IGNORED = re.compile(
    r"(mask_token|relative_position_index|attn_mask|position_ids)$|^(text_|logit_(scale|bias)$)"
)
TRANSFORMERS_FAMILIES = {
    "vit": vit.from_transformers,
    "dinov2": dinov2.from_transformers,
    "dinov2_with_registers": dinov2.from_transformers,
    "dinov3_vit": dinov3.from_transformers,
    "siglip": siglip.from_transformers,
    "siglip_vision_model": siglip.from_transformers,
    "clip": clip.from_transformers,
    "clip_vision_model": clip.from_transformers,
    "swin": swin.from_transformers,
    "resnet": resnet.as_trunk,
}


def convert(saved: Json, tensors: Tensors) -> Checkpoint:
    """`saved` is config.json."""
    tensors = {name: tensor for name, tensor in tensors.items() if tensor.numel()}
    if (architecture := saved.get("architecture")) is None:
        if (kind := saved.get("model_type")) not in TRANSFORMERS_FAMILIES:
            raise HfVitError(
                f"the model type {kind!r} is not supported, only "
                f"{', '.join(TRANSFORMERS_FAMILIES)}, and timm's ViT, Swin and ResNet."
            )
        return TRANSFORMERS_FAMILIES[kind](saved, tensors)
    if architecture.startswith("resnet"):
        return resnet.as_trunk(saved, tensors)
    if name := timm_vit.TIMM_NAME.fullmatch(architecture):
        return timm_vit.from_timm(saved, tensors, name)
    if name := swin.TIMM_NAME.fullmatch(architecture):
        return swin.from_timm(saved, tensors, name)
    raise HfVitError(
        f"timm's {architecture} is not supported, only its plain, DeiT, DINOv2, DINOv3, CLIP and "
        "SigLIP ViTs, Swin and ResNet."
    )
