"""Each checkpoint family beside its own library, on tiny random models."""

import json

import pytest
import timm
import torch
import transformers
from helpers import picture
from safetensors.torch import save_file
from timm.layers import SwiGLUPacked

from hf_vit import HfVitError
from hf_vit.inference.optimized.merging import Merging
from hf_vit.train.distill import untrained_linformer
from hf_vit.weights.load import load_model
from hf_vit.weights.sources import timm_vit

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
IMAGE = SIZES | {"image_size": 32, "patch_size": 8}
TOWER = IMAGE | {"intermediate_size": 40}
TOWERS = {"vision_config": TOWER, "text_config": SIZES | {"intermediate_size": 8}}
GATED = {"use_gated_mlp": True, "hidden_act": "silu"}
# A class, its config's fields, and its processor.
TRANSFORMERS = {
    "midnight": ("Dinov2Model", IMAGE | {"use_swiglu_ffn": True}, "Bit"),
    "registers": ("Dinov2WithRegistersModel", IMAGE, "Bit"),
    "registers classifier": ("Dinov2WithRegistersForImageClassification", IMAGE, "Bit"),
    "dinov3": ("DINOv3ViTModel", TOWER | {"num_register_tokens": 4}, "DINOv3ViT"),
    "dinov3 plus": ("DINOv3ViTModel", TOWER | GATED | {"query_bias": False}, "DINOv3ViT"),
    "siglip": ("SiglipModel", TOWERS, "Siglip"),
    "siglip tower": ("SiglipVisionModel", TOWER, "Siglip"),
    "siglip classifier": ("SiglipForImageClassification", TOWERS, "Siglip"),
    "clip": ("CLIPModel", TOWERS, "CLIP"),
    "clip tower": ("CLIPVisionModelWithProjection", TOWER | {"hidden_act": "gelu"}, "CLIP"),
}
PACKED = {"mlp_layer": SwiGLUPacked, "act_layer": torch.nn.SiLU, "init_values": 0.5}
# A name, and the arguments that its users give, which config.json does not have.
TIMM = {
    "uni2": ("vit_giant_patch14_224", PACKED | {"reg_tokens": 8, "no_embed_class": True}),
    "virchow2": ("vit_huge_patch14_224", PACKED | {"reg_tokens": 4}),
    "h-optimus": ("vit_giant_patch14_reg4_dinov2", {}),
    "deit3": ("deit3_small_patch16_224", {}),
    "clip": ("vit_base_patch16_clip_quickgelu_224", {}),
    "siglip": ("vit_base_patch16_siglip_224", {}),
    "siglip2": ("vit_base_patch32_siglip_gap_256", {}),
    "dinov3": ("vit_small_patch16_dinov3", {}),
    "dinov3 plus": ("vit_small_plus_patch16_dinov3_qkvb", {}),
}


def perturbed(model):
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return model.eval()


def save_transformers(family, folder):
    name, fields, processor = TRANSFORMERS[family]
    kind = getattr(transformers, name)
    torch.manual_seed(0)
    model = perturbed(kind(kind.config_class(**fields)))
    model.save_pretrained(folder)
    processor = getattr(transformers, f"{processor}ImageProcessor")()
    processor.save_pretrained(folder)
    return model, processor


@pytest.mark.parametrize("family", TRANSFORMERS)
@torch.no_grad()
def test_transformers_families_match(family, tmp_path):
    stock, processor = save_transformers(family, tmp_path)
    loaded, photo = load_model(tmp_path), picture(size=(300, 260))
    pixels = loaded.preprocessing.normalize(loaded.preprocessing.fit(photo))
    # DINOv3's processor resizes floats, where we round to whole levels.
    assert (pixels - processor(photo, return_tensors="pt").pixel_values).abs().max() < 0.03
    flag = {"interpolate_pos_encoding": True} if "lip" in family else {}
    for size in [(32, 32), (24, 56)]:
        x = torch.randn(2, 3, *size)
        if "classifier" in family:
            ours, theirs = loaded.model(x).logits, stock(x, **flag).logits
        else:
            tower = getattr(stock, "vision_model", stock)
            ours, theirs = loaded.model(x).pooler_output, tower(x, **flag).pooler_output
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", TIMM)
@torch.no_grad()
def test_timm_families_match(family, tmp_path):
    name, arguments = TIMM[family]
    sizes = {"embed_dim": 16, "depth": 2, "num_heads": 2, "patch_size": 8, "img_size": 32}
    arguments = arguments | {"mlp_ratio": 3}
    torch.manual_seed(0)
    stock = timm.create_model(name, num_classes=3, dynamic_img_size=True, **sizes | arguments)
    save_file(perturbed(stock).state_dict(), tmp_path / "model.safetensors")
    config = {"architecture": name, "num_classes": 3, "pretrained_cfg": stock.pretrained_cfg}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(HfVitError, match="number of heads"):
        load_model(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_args": {"num_heads": 2}}))
    for size in [(32, 32), (24, 56)]:
        x = torch.randn(2, 3, *size)
        torch.testing.assert_close(
            load_model(tmp_path).model(x).logits, stock(x), atol=1e-4, rtol=0
        )


def test_what_a_timm_name_stands_for():
    activations = {"GELU": "gelu", "GELUTanh": "gelu_tanh", "QuickGELU": "quick_gelu"}
    names = list(filter(None, map(timm_vit.TIMM_NAME.fullmatch, timm.list_models())))
    assert len(names) > 80
    for name in names:
        with torch.device("meta"):
            model = timm.create_model(name[0], depth=1)
        assert timm_vit.heads_of(name, model.embed_dim) == model.blocks[0].attn.num_heads, name[0]
        if theirs := activations.get(type(model.blocks[0].mlp.act).__name__):
            assert timm_vit.activation_of(name, is_gated=False) == theirs, name[0]


@pytest.mark.parametrize("family", ["registers", "dinov3", "siglip tower", "clip tower"])
@torch.no_grad()
def test_merging_spares_the_prefix_and_follows_the_places(family, tmp_path):
    save_transformers(family, tmp_path)
    encoder, x = load_model(tmp_path).model, torch.randn(2, 3, 64, 64)
    grid, merging, seen = encoder.grids(64, 64)[0], Merging(0.25, encoder.blocks), []

    def merge(*arguments):
        seen.append(merging(*arguments))
        return seen[-1]

    merged, whole = encoder(x, merge=merge), encoder(x)
    sizes, centres = seen[-1][1]
    assert merged.last_hidden_state.shape[1] == grid.tokens - grid.tokens // 4
    assert (sizes[:, : grid.prefix] == 1).all() and not centres[:, : grid.prefix].any()
    assert (sizes * centres).sum(1).abs().max() < 1e-4 < centres.abs().mean()
    assert torch.cosine_similarity(merged.pooler_output, whole.pooler_output).min() > 0.98


@pytest.mark.parametrize("family", ["registers", "siglip tower", "clip tower"])
@torch.no_grad()
def test_a_linformer_that_keeps_every_token_is_its_vit(family, tmp_path):
    save_transformers(family, tmp_path)
    teacher, x = load_model(tmp_path), torch.randn(2, 3, 48, 48)
    teacher.preprocessing = teacher.preprocessing.whole_picture(48)
    student = untrained_linformer(teacher, k=teacher.model.grids(48, 48)[0].tokens)
    ours, theirs = (each.model(x).pooler_output for each in (student, teacher))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


def test_rotary_positions_make_no_linformer(cli, tiny, colours, tmp_path):
    words = ("--to", "linformer", "--data", colours, "--steps", 1, "--out")
    assert "rotary" in cli("convert", tiny["rotary"], *words, tmp_path / "a").err
    assert cli("convert", tiny["pooled"], *words, tmp_path / "b").status == 0
