import json
import shutil

import pytest
import torch
from helpers import DESIGNS, class_folders, picture, tiny_model
from transformers import AutoModelForImageClassification

from hf_vit import Classifier
from hf_vit.data.catalog import Catalog
from hf_vit.data.examples import Example
from hf_vit.features.runtime import Runtime
from hf_vit.heads.task import SINGLE_LABEL
from hf_vit.inference.optimized.cascade import Cascade, Form, Stage, save_plan
from hf_vit.inference.optimized.int8 import has_int8, quantized
from hf_vit.inference.optimized.merging import Merging
from hf_vit.optimize import run
from hf_vit.optimize.quantization import choose_quantization
from hf_vit.optimize.search import Baseline, Trial, plans


def test_the_result_works_everywhere(cli, trained, colours, tmp_path):
    facts = cli("optimize", trained, "--data", colours, "--out", tmp_path / "m", "--json").json
    assert facts["search_images"] + facts["confirmation_images"] == 48  # none of the test split
    assert facts["drop"] <= 1 < facts["drop_upper_bound"]
    assert cli("evaluate", tmp_path / "m", colours, "--json").json["accuracy"] == 1
    assert "trained on them" in cli("evaluate", tmp_path / "m", colours / "train").err
    assert Classifier.from_pretrained(tmp_path / "m").explain(picture()).heatmap.shape == (36, 40)
    ours, original = (
        AutoModelForImageClassification.from_pretrained(m) for m in (tmp_path / "m", trained)
    )
    torch.testing.assert_close(ours.state_dict(), original.state_dict())
    plan = json.loads((tmp_path / "m/optimized.json").read_text())
    (tmp_path / "m/optimized.json").write_text(json.dumps(plan | {"format_version": 9}))
    assert "Upgrade" in cli("predict", tmp_path / "m", colours).err


@pytest.mark.parametrize("design", DESIGNS)
def test_every_design_can_be_optimized(design, cli, tiny, colours, tmp_path):
    facts = cli("optimize", tiny[design], "--data", colours, "--out", tmp_path / "m", "--json").json
    assert len(facts["tried"]) > 1 and facts["drop"] <= 1
    assert Classifier.from_pretrained(tmp_path / "m").probabilities(picture()).shape == (1, 3)


def test_without_labels_it_measures_agreement(cli, trained, colours, tmp_path):
    (tmp_path / "photos").mkdir()
    for n, file in enumerate(sorted((colours / "train").rglob("*.png"))):
        shutil.copy(file, tmp_path / "photos" / f"{n}.png")
    done = cli("optimize", trained, "--data", tmp_path / "photos", "--out", tmp_path / "m")
    assert "agreement 100.0% → 100.0%" in done.out and "too few" in done.out


def test_a_test_split_is_never_searched(cli, trained, tmp_path):
    class_folders(tmp_path / "data/test", 10)
    assert (
        "never searched"
        in cli("optimize", trained, "--data", tmp_path / "data", "--out", tmp_path / "m").err
    )


@pytest.mark.parametrize("budget", [0.01, 0.03])
def test_the_budget_holds_on_new_images(budget):
    chance = torch.Generator().manual_seed(0)
    original = 3 * torch.randn(20_000, 5, generator=chance)
    cheap = original + torch.randn(20_000, 5, generator=chance)
    forms = [
        Trial(Stage(Form((n, n)), None, None), logits[:1000], n)
        for n, logits in ((8, original), (1, cheap))
    ]
    plan = plans(forms, Baseline(original[:1000], None, SINGLE_LABEL), budget)[0]
    answered = SINGLE_LABEL.margins(cheap) >= plan.stages[0].margin
    assert (answered & (cheap.argmax(1) != original.argmax(1))).float().mean() <= budget
    assert plan.seconds < 7


def test_only_unsure_images_go_on(trained):
    classifier = Classifier.from_pretrained(trained, dtype="float32", device="cpu")
    head, model = classifier.model.head, classifier.model
    pixels = torch.stack(
        [classifier.preprocessing.fit(picture((20 * n, 50, 220 - 20 * n))) for n in range(12)]
    )
    small, whole = (Stage(Form((n, n)), head.weight, head.bias) for n in (16, 32))
    alone = Cascade(model, classifier.preprocessing, [small], None)(pixels)
    small.margin = SINGLE_LABEL.margins(alone).median().item()
    unsure = (SINGLE_LABEL.margins(alone) < small.margin)[:, None]
    both = Cascade(model, classifier.preprocessing, [small, whole], None)(pixels)
    torch.testing.assert_close(
        both, torch.where(unsure, classifier.logits(pixels), alone), atol=1e-4, rtol=1e-4
    )


@pytest.mark.skipif(not has_int8(Runtime.choose("cpu")), reason="needs VNNI")
@pytest.mark.parametrize("architecture", ["vit", "swin"])
@torch.no_grad()
def test_int8_bears_an_outlier_channel(architecture):
    encoder, x = tiny_model(architecture).encoder, torch.randn(16, 3, 32, 32)
    encoder.blocks[0].norm1.weight[0] *= 300
    encoder.blocks[0].attn.qkv.weight[:, 0] /= 300
    quantization = choose_quantization(encoder, [x])
    assert "blocks.0.attn.qkv" in quantization
    ours, exact = (
        quantized(encoder, quantization, torch.float32)(x).pooler_output,
        encoder(x).pooler_output,
    )
    assert 0 < (ours - exact).norm() / exact.norm() < 0.02


@torch.no_grad()
def test_merging_identical_patches_changes_nothing():
    encoder = tiny_model("vit", num_hidden_layers=4, pooling="class+mean").encoder
    encoder.pos_embed.zero_()
    x = torch.randn(2, 3, 2, 1).repeat_interleave(32, 2).repeat_interleave(64, 3)
    merged, whole = encoder(x, merge=Merging(0.3, encoder.blocks)), encoder(x)
    assert (merged.last_hidden_state.shape[1], whole.last_hidden_state.shape[1]) == (24, 65)
    torch.testing.assert_close(merged.pooler_output, whole.pooler_output, atol=1e-4, rtol=1e-4)


def test_a_saved_plan_answers_as_it_did(trained, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "m")
    plain = Classifier.from_pretrained(folder, device="cpu", dtype="float32")
    head, pixels = plain.model.head, torch.randint(256, (8, 3, 32, 32), dtype=torch.uint8)
    stages = [Stage(Form((16, 16), False, 0.3), -head.weight, head.bias)]
    save_plan(folder, plain.model, stages, {}, {})
    answers = Classifier.from_pretrained(folder, device="cpu", dtype="float32").logits(pixels)
    assert not answers.allclose(plain.logits(pixels), atol=0.1)
    torch.testing.assert_close(
        answers, Cascade(plain.model, plain.preprocessing, stages, None)(pixels)
    )


def test_large_groups_all_take_part(trained, monkeypatch):
    monkeypatch.setattr(run, "MOST_IMAGES", 30)
    examples = [Example(None, (("red", "blue")[n % 2],), "train", f"g{n % 12}") for n in range(600)]
    catalog = Catalog("slides", examples, [], [], None, {})
    search, confirm, _ = run._choose_images(catalog, Classifier.from_pretrained(trained))
    searched, confirmed = ({each.group for each in part} for part in (search, confirm))
    assert (len(search), len(confirm), len(searched), len(confirmed - searched)) == (20, 10, 8, 4)
