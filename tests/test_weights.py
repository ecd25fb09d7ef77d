import json
import os
import shutil

import pytest
import timm
import torch
import transformers
from helpers import COLOURS, ROOT, picture, python, stock_checkpoint
from huggingface_hub import ModelCard
from safetensors.torch import load_file, save_file

from hf_vit import Classifier, HfVitError, load_image
from hf_vit.inference.optimized.int8 import usable_weight_bits
from hf_vit.weights.load import load_model

RELEASED = ROOT / "tests" / "released"


@pytest.mark.parametrize("kind", ["vit", "dinov2", "swin"])
@pytest.mark.parametrize("size", [(32, 32), (75, 58)])
def test_stock_checkpoints_give_the_same_logits(kind, size, tmp_path):
    stock, x = stock_checkpoint(kind, tmp_path), torch.randn(2, 3, *size)
    flag = {"interpolate_pos_encoding": True} if kind == "vit" else {}
    torch.testing.assert_close(load_model(tmp_path).model(x).logits, stock(x, **flag).logits)


@pytest.mark.parametrize(
    "name",
    [
        "google/vit-base-patch16-224",
        "google/vit-base-patch16-224-in21k",
        "facebook/dinov2-small",
        "facebook/dinov2-base",
        "facebook/dinov2-with-registers-small",
        "google/siglip2-base-patch16-224",
        "microsoft/swin-tiny-patch4-window7-224",
        "timm/vit_small_patch16_224.augreg_in21k_ft_in1k",
        "timm/swin_tiny_patch4_window7_224.ms_in1k",
    ],
)
@torch.no_grad()
def test_reference_checkpoints_match_their_libraries(name, real_data):
    photos = [load_image(file) for file in sorted((real_data / "unlabelled").iterdir())[:4]]
    loaded = load_model(name)
    x = loaded.preprocessing.normalize(torch.stack([loaded.preprocessing.fit(p) for p in photos]))
    ours = loaded.model(x)
    if name.startswith("timm/"):
        source = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
        expected = {"logits": source(x)}
        settings = timm.data.resolve_data_config(model=source)
        square = photos[0].resize((300, 300))  # timm rounds an odd crop the other way
        theirs = timm.data.create_transform(**settings)(square)
        assert (
            loaded.preprocessing.normalize(loaded.preprocessing.fit(square)) - theirs
        ).abs().mean() < 0.003
        assert loaded.model.config.id2label[207] == "golden retriever"
    else:
        processor = transformers.AutoImageProcessor.from_pretrained(name)
        torch.testing.assert_close(x, processor(photos, return_tensors="pt").pixel_values)
        auto = "AutoModelForImageClassification" if "logits" in ours else "AutoModel"
        auto = "SiglipVisionModel" if "siglip" in name else auto
        expected = getattr(transformers, auto).from_pretrained(name)(x)
    assert ours.keys() == expected.keys()
    for key in expected:
        # On SigLIP2's tokens, the library's own fp32 result lies 2e-3 from its fp64 one.
        limit = 3e-3 if "siglip" in name and key == "last_hidden_state" else 1e-4
        assert (ours[key] - expected[key]).abs().max() <= limit, key


@pytest.mark.parametrize("layer_type", ["basic", "bottleneck"])
def test_a_resnet_becomes_the_trunk_of_a_visual_transformer(layer_type, tmp_path):
    stock = stock_checkpoint("resnet", tmp_path, layer_type=layer_type)
    model, x = load_model(tmp_path).model, torch.randn(2, 3, 50, 64)
    output = model(x, output_hidden_states=True, output_attentions=True)
    wanted = stock(x, output_hidden_states=True).hidden_states[3]
    torch.testing.assert_close(
        output.hidden_states[0][:, 16:], wanted.flatten(2).mT, atol=1e-4, rtol=0
    )
    assert [maps.shape for maps in output.attentions] == [(2, 16, 4 * 4)] * 2
    torch.testing.assert_close(load_model(tmp_path).model.state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("name", "modules"), [("microsoft/resnet-50", 3), ("timm/resnet18.a1_in1k", 2)]
)
@torch.no_grad()
def test_pretrained_trunks_match_their_libraries(name, modules, real_data):
    photo, loaded = load_image(min((real_data / "unlabelled").iterdir())), load_model(name)
    x = loaded.preprocessing.normalize(loaded.preprocessing.fit(photo)[None])
    if name.startswith("timm/"):
        wanted = timm.create_model(f"hf-hub:{name}", pretrained=True, features_only=True).eval()(x)
    else:
        processor = transformers.AutoImageProcessor.from_pretrained(name)
        torch.testing.assert_close(x, processor(photo, return_tensors="pt").pixel_values)
        stock = transformers.AutoModel.from_pretrained(name)
        wanted = stock(x, output_hidden_states=True).hidden_states
    assert (loaded.model.trunk(x).last_hidden_state - wanted[3]).abs().max() <= 1e-4
    assert len(loaded.model.blocks) == modules


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda tensors: tensors.pop("vit.layernorm.bias"), r"missing \(norm.bias\)"),
        (lambda tensors: tensors.update(registers=torch.ones(4)), r"left over \(registers\)"),
        (lambda tensors: tensors.update({"classifier.bias": torch.ones(9)}), "shape .*head.bias"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(edit, named, tmp_path):
    stock_checkpoint("vit", tmp_path / "stock")
    shutil.copytree(tmp_path / "stock", tmp_path / "edited")
    tensors = load_file(tmp_path / "stock" / "model.safetensors")
    edit(tensors)
    save_file(tensors, tmp_path / "edited" / "model.safetensors")
    with pytest.raises(HfVitError, match=named):
        load_model(tmp_path / "edited")


@pytest.mark.parametrize(
    ("kind", "field", "value"),
    [
        ("vit", "hidden_act", "relu"),
        ("dinov2", "num_channels", 1),
        ("swin", "use_absolute_embeddings", True),
    ],
)
def test_an_unsupported_variant_is_named(kind, field, value, tmp_path):
    stock_checkpoint(kind, tmp_path, **{field: value})
    with pytest.raises(HfVitError, match=field):
        load_model(tmp_path)


def test_a_headless_checkpoint_converts_but_never_answers(cli, colours, tmp_path):
    stock_checkpoint("dinov2", tmp_path / "stock", transformers.AutoModel)
    assert cli("convert", tmp_path / "stock", "--out", tmp_path / "ours").status == 0
    for model in ("stock", "ours"):
        for command, *rest in (("predict", colours), ("evaluate", colours), ("demo",)):
            done = cli(command, tmp_path / model, *rest)
            assert done.status == 1 and "no classification head" in done.err


def test_a_pickle_gives_tensors_and_nothing_else(tmp_path):
    stock = stock_checkpoint("vit", tmp_path)
    torch.save(load_file(tmp_path / "model.safetensors"), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    assert load_model(tmp_path).model.head.weight.equal(stock.classifier.weight)

    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save({"weight": MakesAFolder()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(HfVitError, match="holds more than tensors"):
        load_model(tmp_path)
    assert not (tmp_path / "made").exists()


def test_newer_formats_are_refused(tiny, tmp_path):
    folder = shutil.copytree(tiny["vit"], tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"format_version": 99}))
    with pytest.raises(HfVitError, match=r"version 99.*Upgrade"):
        load_model(folder)


def test_code_in_a_model_folder_is_never_run(tiny, tmp_path):
    folder = shutil.copytree(tiny["vit"], tmp_path / "model")
    (folder / "vit.py").write_text("raise SystemExit")
    assert len(Classifier.from_pretrained(folder).predict(picture())) == 3


def test_an_existing_folder_is_kept_unless_asked(cli, tiny, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    assert "--overwrite" in cli("convert", tiny["swin"], "--out", tmp_path).err
    assert cli("convert", tiny["swin"], "--out", tmp_path, "--overwrite").status == 0
    assert (tmp_path / "notes.txt").read_text() == "mine"
    assert load_model(tmp_path).model.config.model_type == "hf_vit_swin"


WITHOUT_HF_VIT = """
import sys
sys.modules["hf_vit"] = None
import json, torch
from PIL import Image
from transformers import AutoImageProcessor, AutoModel, AutoModelForImageClassification, pipeline

photo, again, *folders = sys.argv[1:]
answers = []
for place, folder in enumerate(folders):
    processor = AutoImageProcessor.from_pretrained(folder)
    x = processor(Image.open(photo), return_tensors="pt").pixel_values
    model = AutoModelForImageClassification.from_pretrained(folder, trust_remote_code=True)
    encoder = AutoModel.from_pretrained(folder, trust_remote_code=True)
    logits = model(x).logits
    torch.testing.assert_close(model.head(encoder(x).pooler_output), logits)
    model.save_pretrained(f"{again}/{place}")
    for auto in (AutoModel, AutoModelForImageClassification):
        reloaded = auto.from_pretrained(f"{again}/{place}", trust_remote_code=True)
    torch.testing.assert_close(reloaded(x).logits, logits)
    run = pipeline("image-classification", model=folder, trust_remote_code=True, device="cpu")
    answer = run(photo)
    assert abs(answer[0]["score"] - logits.softmax(1).max()) < 1e-5
    answers.append(answer)
print(json.dumps(answers))
"""


def test_saved_models_load_without_hf_vit(tiny, trained, tmp_path):
    picture().save(tmp_path / "photo.png")
    folders = [*tiny.values(), trained]
    modules = {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    done = python("-c", WITHOUT_HF_VIT, tmp_path / "photo.png", tmp_path, *folders, env=modules)
    for folder, theirs in zip(folders, json.loads(done.stdout), strict=True):
        ours = Classifier.from_pretrained(folder, dtype="float32").predict(tmp_path / "photo.png")
        assert ours == [row | {"score": pytest.approx(row["score"], abs=1e-5)} for row in theirs]


@pytest.mark.parametrize("mode", ["RGB", "L", "P", "RGBA"])
def test_the_shipped_processor_gives_the_stock_pixels(mode, tiny):
    ours, stock = (
        transformers.AutoImageProcessor.from_pretrained(tiny["vit"], trust_remote_code=trust)
        for trust in (True, False)
    )
    assert type(stock) is transformers.ViTImageProcessor is not type(ours)
    photos = [picture(size=size).convert(mode) for size in [(300, 200), (20, 50), (20, 50)]]
    photos[1].info["transparency"] = photos[1].getpixel((0, 0))
    pixels, expected = (each(photos, return_tensors="pt").pixel_values for each in (ours, stock))
    assert torch.equal(pixels, expected) and pixels.stride() == expected.stride()


@pytest.mark.parametrize("trust", [True, False])
def test_a_model_and_its_processor_can_be_saved_again(trust, tiny, tmp_path):
    for auto in (transformers.AutoModelForImageClassification, transformers.AutoImageProcessor):
        auto.from_pretrained(tiny["vit"], trust_remote_code=trust).save_pretrained(tmp_path)
    expected = Classifier.from_pretrained(tmp_path, dtype="float32").predict(picture())[0]["score"]
    for again in (True, False):
        run = transformers.pipeline("image-classification", str(tmp_path), trust_remote_code=again)
        assert run(picture())[0]["score"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("folder", sorted(RELEASED.glob("*/*/")), ids=lambda folder: folder.name)
def test_released_models_still_give_their_answers(folder):
    expected = json.loads((folder.parent / "expected.json").read_text())[folder.name]
    classifier = Classifier.from_pretrained(folder, device="cpu", dtype="float32")
    answer = classifier.probabilities(folder.parent / "input.png")[0]
    # The optimized answer was recorded in int8, and a CPU without VNNI runs that form in floats.
    rounding = 0.02 if usable_weight_bits(classifier.runtime) == 8 else 0.04
    assert answer == pytest.approx(expected, abs=rounding if folder.name == "optimized" else 1e-5)
    auto = transformers.AutoModelForImageClassification.from_pretrained(folder)
    torch.testing.assert_close(auto.state_dict(), classifier.model.state_dict())


@pytest.mark.parametrize("folder", ["v2/trained", "v2/cascade"])
def test_released_verdicts_still_open(folder):
    classifier = Classifier.from_pretrained(RELEASED / folder, dtype="float32")
    answers = classifier.answers([picture(COLOURS["red"], 1), picture((255, 255, 255))])
    assert [answer.verdict for answer in answers] == ["sure", "unknown"]


def test_the_model_folder_is_safe_to_publish(trained, colours):
    for file in trained.iterdir():
        assert file.suffix in (".json", ".py", ".md", ".safetensors")
        assert str(colours.parent).encode() not in file.read_bytes()
        assert b".png" not in file.read_bytes()
    card = ModelCard.load(trained / "README.md").data
    assert card.pipeline_tag == "image-classification"
    assert (card.eval_results[0].metric_type, card.eval_results[0].metric_value) == ("accuracy", 1)
