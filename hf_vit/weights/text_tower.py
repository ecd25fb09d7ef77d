"""What a base that was trained beside text, such as SigLIP or CLIP, knows of the classes' names."""

import re

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_vit.console import say
from hf_vit.data.parallel import batched
from hf_vit.weights.load import Loaded, read_json

PROMPT = "this is a photo of {}."
SIGLIP_TOKENS, PROMPTS_A_BATCH = 64, 48


def has_text_tower(base: Loaded) -> bool:
    if base.is_ours or base.folder is None:
        return False
    return read_json(base.folder / "config.json").get("model_type") in ("siglip", "clip")


@torch.no_grad()
def name_directions(base: Loaded, names: list[str], dtype: torch.dtype) -> Tensor | None:
    """[names, width]: an image's pooled features point along the names that describe it."""
    from transformers import AutoModel, AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(base.folder, trust_remote_code=False)
    except (ImportError, OSError, ValueError) as error:
        say(f"The classes' names are not used, as the base's tokenizer does not load: {error}")
        return None
    model = AutoModel.from_pretrained(base.folder, dtype=dtype, trust_remote_code=False)
    prompts = [PROMPT.format(re.sub(r"[_\s-]+", " ", name).lower()) for name in names]
    # SigLIP reads the last of exactly 64 tokens, and has never seen a mask.
    is_siglip = model.config.model_type == "siglip"
    length = SIGLIP_TOKENS if is_siglip else model.config.text_config.max_position_embeddings
    embeddings = []
    for batch in batched(prompts, PROMPTS_A_BATCH):
        padding = "max_length" if is_siglip else True
        tokens = tokenizer(batch, padding=padding, truncation=True, max_length=length)
        embeddings.append(model.get_text_features(torch.tensor(tokens.input_ids)).pooler_output)
    directions = F.normalize(torch.cat(embeddings).float())
    return directions if is_siglip else directions @ model.visual_projection.weight.float()
