import json
import shutil

import numpy as np
import pytest
import torch
from helpers import (
    COLOURS,
    DESIGNS,
    changed,
    class_folders,
    metrics,
    picture,
    save_tiny,
    tiny_model,
)
from transformers import AutoModelForImageClassification

from hf_vit import Classifier, finetune
from hf_vit.data.catalog import load_catalog
from hf_vit.data.examples import Example
from hf_vit.data.preprocess import Preprocessing
from hf_vit.features.runtime import Runtime
from hf_vit.heads.task import SINGLE_LABEL
from hf_vit.inference.optimized.cascade import Cascade, Encoders, Form, Stage
from hf_vit.inference.optimized.int8 import Int8Mlp, Quantization, quantized, usable_weight_bits
from hf_vit.inference.optimized.merging import Merging
from hf_vit.inference.optimized.stored import Plan, Student, save_plan
from hf_vit.optimize import forms, images, run, student
from hf_vit.optimize.budget import Reference, images_needed, spendable, upper_bound
from hf_vit.optimize.quantization import choose_quantization
from hf_vit.optimize.search import Trial, at_tolerances, fastest_chain, images_worth
from hf_vit.weights.load import load_model
from hf_vit.weights.record import Record

BITS = usable_weight_bits(Runtime.choose("cpu"))


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    return class_folders(tmp_path_factory.mktemp("many"), 50, seed=2)


@pytest.fixture
def by_pixels(monkeypatch):
    """A tiny model's real time is all overhead. This one follows the pixels, and never int8."""
    real = forms.timed

    def timed(classifier, encode, pixels):
        form = getattr(encode, "keywords", {}).get("form", Form(pixels.shape[-2:]))
        share = (1 + form.int8 + form.merging) / (1 + 3 * form.student)
        return real(classifier, encode, pixels)[0], 1e-7 * form.size[0] ** 2 * share

    monkeypatch.setattr(forms, "timed", timed)
    monkeypatch.setattr(run, "timed", timed)


@pytest.fixture
def optimized(cli, tmp_path, by_pixels):
    def optimize(model, data, *flags, out="m"):
        done = cli("optimize", model, "--data", data, "--out", tmp_path / out, "--json", *flags)
        assert done.status == 0, done.err
        return tmp_path / out, done.json

    return optimize


def test_the_result_has_its_own_figures_and_verdicts(cli, optimized, trained, many, colours):
    out, facts = optimized(trained, many, "--max-drop", 10)
    assert facts["form"] == "16 px" and facts["drop"] <= facts["drop_upper_bound"] <= 10
    own = metrics(out)
    assert (own["evaluated_on"], own["original"]) == ("confirmation", metrics(trained))
    assert f"On {own['images']} images (confirmation)" in (out / "README.md").read_text()
    assert cli("evaluate", out, colours, "--json").json["accuracy"] == 1
    assert cli("evaluate", out, many, "--json").json["images"] == 150 - facts["search_images"]
    classifier = Classifier.from_pretrained(out)
    answers = classifier.answers([picture(COLOURS["red"], 1), picture((255, 255, 255))])
    assert [answer.verdict for answer in answers] == ["sure", "unknown"]
    [before] = Classifier.from_pretrained(trained).answers(picture(COLOURS["red"], 1))
    assert answers[0].score == pytest.approx(before.score, abs=0.03)
    assert classifier.explain(picture()).heatmap.shape == (36, 40)
    ours, original = (AutoModelForImageClassification.from_pretrained(m) for m in (out, trained))
    torch.testing.assert_close(ours.state_dict(), original.state_dict())
    plan = json.loads((out / "optimized.json").read_text())
    (out / "optimized.json").write_text(json.dumps(plan | {"format_version": 9}))
    assert "Upgrade" in cli("predict", out, colours).err


def test_too_few_images_keep_the_exact_model(optimized, trained, many, colours):
    earlier = optimized(trained, many, "--max-drop", 10, out="earlier")[0]
    with (earlier / "README.md").open("a") as card:
        card.write("\nMy own note.\n")
    out, facts = optimized(earlier, colours)
    assert "too few images" in facts["declined"] and not list(out.glob("optimized.*"))
    assert metrics(out) == metrics(trained) and Classifier.from_pretrained(out).gives_verdicts
    card = (out / "README.md").read_text()
    assert "My own note." in card and "## Optimized" not in card


def test_images_that_the_encoder_was_tuned_on_confirm_nothing(optimized, tiny, many, tmp_path):
    model = finetune(many, tmp_path / "t", model=tiny["vit"], stages="probe,tune", epochs=1)
    facts = optimized(model, many, "--max-drop", 4)[1]
    assert "not tuned on" in facts["declined"] and facts["confirmation_images"] < 30
    for records in tmp_path.glob("*.run"):
        shutil.rmtree(records)
    assert optimized(model, many, "--max-drop", 10, out="a")[1]["confirmation_images"] == 0
    assert "declined" not in optimized(model, many, "--max-drop", 10, "--unseen", out="b")[1]


def test_a_student_is_an_ordinary_model(cli, optimized, trained, many, monkeypatch, tmp_path):
    other_colours = Preprocessing((32, 32), mean=(0.2, 0.5, 0.9), std=(0.5, 0.3, 0.7))
    base = save_tiny("vit", tmp_path / "small", other_colours, num_hidden_layers=1)
    for name, value in {"SMALL_BASE": str(base), "SMALL_BASE_WEIGHTS": 1, "MOST_EPOCHS": 2}.items():
        monkeypatch.setattr(student, name, value)
    monkeypatch.setattr(student, "FEWEST_IMAGES", 30)
    monkeypatch.setattr(run, "SEARCH_IMAGES", 30)
    original, pixels = load_model(trained), torch.randint(256, (2, 3, 32, 32))
    torch.testing.assert_close(
        student.small_base(original)(original.preprocessing.normalize(pixels)).pooler_output,
        load_model(base).encoder(other_colours.normalize(pixels)).pooler_output,
    )
    out, facts = optimized(trained, many, "--max-drop", 10)
    assert facts["is_student"] and not list(out.glob("optimized.*"))
    model = AutoModelForImageClassification.from_pretrained(out)
    assert model.config.num_hidden_layers == 1 and model.config.id2label[2] == "red"
    assert not model.encoder.cls_token.equal(load_model(base).encoder.cls_token)
    classifier = Classifier.from_pretrained(out)
    answers = classifier.answers([picture(colour, 9) for colour in COLOURS.values()])
    assert [each.label for each in answers] == list(COLOURS) and answers[0].verdict
    assert classifier.preprocessing.size == (16, 16)
    left_out = cli("evaluate", out, many, "--json").json["left_out"]["trained_on"]
    assert left_out == facts["student_images"] + facts["search_images"]
    assert "its original" in cli("optimize", out, "--data", many, "--out", tmp_path / "x").err
    own = shutil.copytree(trained, tmp_path / "own")
    with (own / "README.md").open("a") as card:
        card.write("\nMy own note.\n")
    facts = optimized(own, many, "--max-drop", 10, "--overwrite", "--unseen", out="own")[1]
    assert facts["form"] == "student 16 px" and not changed(trained, own)
    assert (own / "README.md").read_text().count("My own note.") == 1
    assert Classifier.from_pretrained(own).answers(picture(COLOURS["red"]))[0].label == "red"


@pytest.mark.parametrize("design", DESIGNS)
def test_every_design_can_be_optimized(design, optimized, tiny, colours):
    out, facts = optimized(tiny[design], colours, "--max-drop", 60)
    assert len(facts["tried"]) > 1 and facts["drop_upper_bound"] <= 60
    assert Classifier.from_pretrained(out).probabilities(picture()).shape == (1, 3)


def test_without_labels_it_measures_agreement(optimized, trained, many, tmp_path):
    (tmp_path / "photos").mkdir()
    for n, file in enumerate(sorted(many.rglob("*.png"))):
        shutil.copy(file, tmp_path / "photos" / f"{n}.png")
    out, facts = optimized(trained, tmp_path / "photos", "--max-drop", 10)
    assert (facts["measure"], facts["score"]["after"]) == ("agreement", 1)
    assert "accuracy" not in metrics(out) and "Accuracy" not in (out / "README.md").read_text()


def test_a_test_split_is_never_searched(cli, trained, tmp_path):
    class_folders(tmp_path / "data/test", 10)
    assert (
        "never searched"
        in cli("optimize", trained, "--data", tmp_path / "data", "--out", tmp_path / "m").err
    )


def test_the_bound_is_clopper_and_pearsons():
    assert images_needed(0.01) == 299 and upper_bound(0, 299) < 0.01 < upper_bound(0, 298)
    assert upper_bound(spendable(0.01, 750), 750) == pytest.approx(0.01, abs=2e-4)


@pytest.mark.parametrize("calibration", [None, 1.0])
def test_the_budget_holds_on_new_images(calibration):
    chance, budget, drops, passed_on = torch.Generator().manual_seed(0), 0.01, [], []
    original = 4 * torch.randn(60_000, 5, generator=chance)
    truth = original.softmax(1).multinomial(1, generator=chance)[:, 0]
    truth = truth if calibration else original.argmax(1)
    cheap = original + torch.randn(original.shape, generator=chance)
    everything = Reference(SINGLE_LABEL, original, torch.zeros_like(original), calibration)
    for rows in torch.arange(20_000).split(1000):
        search, confirm = rows[:250], rows[250:]
        exact, form = (Trial(None, z[search], s, None) for z, s in ((original, 8), (cheap, 1)))
        chain = fastest_chain(exact, [form], everything.take(search), spendable(budget, 750))
        results = at_tolerances(chain, [cheap[confirm]], everything.take(confirm), 750)
        [margin] = [each for each in results if each.upper_bound <= budget][-1].margins
        goes_on = SINGLE_LABEL.margins(cheap) < margin
        answers = torch.where(goes_on, original.argmax(1), cheap.argmax(1))
        drops.append(
            (original.argmax(1) == truth).float().mean() - (answers == truth).float().mean()
        )
        passed_on.append(goes_on.float().mean())
    assert sum(drop > budget for drop in drops) <= 1 and np.mean(passed_on) < 0.6


def test_copies_of_an_image_count_once():
    logits = torch.randn(200, 3, generator=torch.Generator().manual_seed(0)).repeat(4, 1)
    reference = Reference(SINGLE_LABEL, logits, torch.zeros_like(logits))
    assert images_worth(logits, reference, np.arange(800) % 200) == pytest.approx(200, abs=2)
    assert images_worth(logits, reference, np.arange(800)) == pytest.approx(800, abs=2)


def test_what_the_head_learnt_by_heart_is_taken_off(trained):
    """With random labels, a head is right only on the images that it was fitted on."""
    classifier, count = Classifier.from_pretrained(trained, device="cpu"), 90
    chance = torch.Generator().manual_seed(0)
    features, labels = torch.randn(count, 200, generator=chance), torch.arange(count) % 3
    classifier.model.head = torch.nn.Linear(200, 3, bias=False).requires_grad_(False)
    classifier.model.head.weight[:] = (features.pinverse() @ (9 * torch.eye(3)[labels])).T
    names = classifier.labels
    examples = [Example(None, (names[n],), digest=bytes([row])) for row, n in enumerate(labels)]
    ids, record = {name: n for n, name in enumerate(names)}, Record({e.digest for e in examples})
    reference = images.answered(classifier, examples, features, ids, record).reference
    for logits, accuracy in ((reference.actual, 1), (reference.corrected(reference.actual), 0.33)):
        assert (logits.argmax(1) == labels).float().mean() == pytest.approx(accuracy, abs=0.17)
    unrelated = torch.randn(count, 3, generator=chance)
    assert (reference.corrected(unrelated) - unrelated).abs().mean() < 0.3


def test_large_groups_all_take_part_and_stay_whole(trained, many):
    classifier = Classifier.from_pretrained(trained)
    examples, ids = images.usable_images(load_catalog(many), classifier)
    for n, example in enumerate(examples):
        example.group = f"g{n % 12}"
    _, features = images.original_features(classifier, None, examples, len(examples))
    shares = images.shared_out(
        images.answered(classifier, examples, features, ids, Record()), 30, 45
    )
    groups = [{example.group for example in part.examples} for part in shares]
    assert sum(map(len, groups)) == len(set.union(*groups)) == 12 and len(groups[2]) == 5
    assert (len(shares.search.examples), len(shares.confirm.examples)) == (30, 45)


def test_only_unsure_images_go_on(trained):
    classifier = Classifier.from_pretrained(trained, dtype="float32", device="cpu")
    head, parts = classifier.model.head, (classifier.preprocessing, SINGLE_LABEL)
    pixels = torch.stack(
        [classifier.preprocessing.fit(picture((20 * n, 50, 220 - 20 * n))) for n in range(12)]
    )
    small, whole = (Stage(Form((n, n)), head.weight, head.bias) for n in (16, 32))
    own = Encoders(classifier.model.encoder)
    alone = Cascade(*parts, own, stages=[small])(pixels).logits
    small.margin = SINGLE_LABEL.margins(alone).median().item()
    unsure = (SINGLE_LABEL.margins(alone) < small.margin)[:, None]
    both = Cascade(*parts, own, stages=[small, whole])(pixels).logits
    torch.testing.assert_close(
        both, torch.where(unsure, classifier.logits(pixels), alone), atol=1e-4, rtol=1e-4
    )


@pytest.mark.skipif(not BITS, reason="needs AVX2")
@pytest.mark.parametrize("architecture", ["vit", "swin"])
@torch.no_grad()
def test_int8_bears_an_outlier_channel(architecture):
    encoder, x = tiny_model(architecture).encoder, torch.randn(16, 3, 32, 32)
    encoder.blocks[0].norm1.weight[0] *= 300
    encoder.blocks[0].attn.qkv.weight[:, 0] /= 300
    quantization = choose_quantization(encoder, [x], BITS)
    assert "blocks.0.attn.qkv" in quantization.layers
    int8 = quantized(encoder, quantization, torch.float32)
    assert any(isinstance(each, Int8Mlp) for each in int8.modules())
    ours, exact = int8(x).pooler_output, encoder(x).pooler_output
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
    loaded, pixels = load_model(folder), torch.randint(256, (8, 3, 32, 32), dtype=torch.uint8)
    head, pupil = loaded.model.head.requires_grad_(False), tiny_model("pooled")
    quantization = choose_quantization(pupil.encoder, [torch.randn(8, 3, 16, 16)], 7)
    stages = [
        Stage(
            Form((16, 16), True, student=True), pupil.head.weight.data, pupil.head.bias.data, 0.2
        ),
        Stage(Form((24, 24), False, 0.3), -head.weight, head.bias),
    ]
    plan = Plan(stages, Quantization({}, 7), Student(pupil.encoder, quantization))
    save_plan(folder, loaded.model, plan, {})
    classifier = Classifier.from_pretrained(folder, device="cpu", dtype="float32")
    answers = classifier.logits(pixels)
    assert not answers.allclose(
        loaded.model(loaded.preprocessing.normalize(pixels)).logits, atol=0.1
    )
    torch.testing.assert_close(answers, plan.cascade(loaded, classifier.runtime)(pixels).logits)
