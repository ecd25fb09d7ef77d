import pytest
import torch
import transformers
from helpers import python, stock_checkpoint

import hf_vit
from hf_vit.weights.save import convert

STAGES = {"out_features": ["stem", "stage1", "stage2"]}


@pytest.mark.parametrize(("kind", "ours"), [("swin", "Swin"), ("dinov2", "ViT")])
@pytest.mark.parametrize("size", [(32, 32), (75, 58), (16, 44)])
def test_feature_maps_match_the_stock_backbone(kind, ours, size, tmp_path):
    stock = type(transformers.AutoBackbone.from_config(stock_checkpoint(kind, tmp_path).config))
    convert(tmp_path, tmp_path / "ours")
    backbone = getattr(hf_vit, f"HF{ours}Backbone").from_pretrained(tmp_path / "ours", **STAGES)
    stock, x = stock.from_pretrained(tmp_path, **STAGES), torch.randn(2, 3, *size)
    assert backbone.channels == stock.channels
    torch.testing.assert_close(backbone(x).feature_maps, stock(x).feature_maps)


def segmentation(config):
    head = transformers.UperNetConfig(
        backbone_config=config, hidden_size=8, auxiliary_channels=8, auxiliary_in_index=1
    )
    return transformers.UperNetForSemanticSegmentation(head), torch.ones(2, 48, 64).long()


def detection(config):
    head = transformers.DetrConfig(
        backbone_config=config, d_model=32, encoder_layers=1, decoder_layers=1, num_queries=4
    )
    box = {"class_labels": torch.tensor([1]), "boxes": torch.tensor([[0.5, 0.5, 0.2, 0.3]])}
    return transformers.DetrForObjectDetection(head), [box, box]


@pytest.mark.parametrize("build", [segmentation, detection])
@pytest.mark.parametrize("architecture", ["swin", "vit", "linformer"])
def test_stock_heads_train_on_our_backbones(architecture, build, tiny, tmp_path):
    model, labels = build(transformers.AutoConfig.from_pretrained(tiny[architecture], **STAGES))
    x = torch.randn(2, 3, 48, 64)
    model(x, labels=labels).loss.backward()
    reached = [p.grad.any() for name, p in model.named_parameters() if ".qkv.weight" in name]
    assert len(reached) >= 2 and all(reached)
    model.eval().save_pretrained(tmp_path)
    torch.testing.assert_close(type(model).from_pretrained(tmp_path)(x).logits, model(x).logits)


WITHOUT_HF_VIT = """
import sys
sys.modules["hf_vit"] = None
import torch
from transformers import AutoBackbone, AutoConfig

config = AutoConfig.from_pretrained(sys.argv[1], trust_remote_code=True, out_indices=[1, 2])
backbone = AutoBackbone.from_config(config, trust_remote_code=True)
print([list(each.shape) for each in backbone(torch.zeros(1, 3, 32, 48)).feature_maps])
"""


def test_a_backbone_needs_no_hf_vit(tiny, tmp_path):
    done = python("-c", WITHOUT_HF_VIT, tiny["swin"], env={"HF_MODULES_CACHE": str(tmp_path)})
    assert done.stdout.strip() == "[[1, 8, 8, 12], [1, 16, 4, 6]]"
