import copy
import json
import shutil

import datasets
import numpy as np
import pytest
import torch
from helpers import (
    COLOURS,
    DESIGNS,
    DEVICES,
    QUICK,
    TINY,
    changed,
    class_folders,
    flags,
    metrics,
    picture,
    stock_checkpoint,
    weights,
)
from PIL import Image

from hf_vit import Classifier, HfVitError, finetune
from hf_vit.data.augment import DRAWS, Augmentation
from hf_vit.train.muon import Muon
from hf_vit.train.recipe import resolve
from hf_vit.train.tune import Supervised
from hf_vit.weights.load import load_model


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("effort", ["fast", "balanced", "full"])
@pytest.mark.parametrize("architecture", DESIGNS)
def test_every_effort_learns(architecture, effort, device, tiny, colours, tmp_path):
    tuning = {} if effort == "fast" else {"epochs": 1}
    out = finetune(
        colours, tmp_path / "m", model=tiny[architecture], effort=effort, device=device, **tuning
    )
    assert (metrics(out)["accuracy"], metrics(out)["evaluated_on"]) == (1, "test split")
    assert (
        Classifier.from_pretrained(out).predict(picture(COLOURS["green"], 99))[0]["label"]
        == "green"
    )
    kept = {each.name for each in (tmp_path / "m.run").glob("[!.]*")}
    tables = {"data.json", "predictions.csv", "source.json", "suspects.csv", "trained.json"}
    assert kept == {"examples", "features", "report.html", *tables}
    if effort != "balanced":
        learnt = {name for name, _ in load_model(out).encoder.named_parameters("encoder")}
        assert changed(tiny[architecture], out) == (learnt if effort == "full" else set())


@pytest.mark.parametrize("architecture", TINY)
def test_a_new_model_takes_its_sizes_from_flags(architecture, cli, colours, tmp_path):
    sizes = flags(**TINY[architecture], image_size=32, epochs=8, batch_size=8, trivial_augment="no")
    new = flags(model=architecture, recipe="scratch", out=tmp_path / "m")
    done = cli("train", colours, *new, *sizes, "--json")
    assert done.json["accuracy"] > 0.9 and "63 files" in done.err
    saved = json.loads((tmp_path / "m/config.json").read_text())
    assert saved.items() >= TINY[architecture].items()


@pytest.mark.parametrize(
    ("architecture", "side", "settings", "early", "late"),
    [
        ("vit", 224, {}, 112, 168),
        ("vit", 224, {"effort": "balanced", "stages": "probe,tune"}, 112, 168),
        ("vit", 224, {"early_scale": 1, "late_scale": 1}, 224, 224),
        ("vit", 96, {}, 96, 96),
        ("swin", 224, {"min_crop": 1, "flips": "none"}, 160, 224),
        ("vt", 224, {}, 224, 224),
        ("linformer", 224, {}, 224, 224),
    ],
)
def test_tuning_starts_on_smaller_pictures(
    architecture, side, settings, early, late, colours, tiny, tmp_path, monkeypatch
):
    seen, loss = [], Supervised.__call__

    def watched(self, model, pixels, rows):
        seen.append((model.training, *pixels.shape[2:]))
        return loss(self, model, pixels, rows)

    monkeypatch.setattr(Supervised, "__call__", watched)
    options = QUICK | {"batch_size": 32, "image_size": side} | settings
    finetune(colours, tmp_path / "m", model=tiny[architecture], **options)
    validation = [(False, side, side)]
    assert seen == [(True, early, early)] * 2 + validation + [(True, late, late)] * 2 + validation


def test_only_the_top_blocks_or_adapters_are_tuned(tiny, colours, tmp_path):
    top = finetune(colours, tmp_path / "top", model=tiny["vit"], tuned_share=0.5, **QUICK)
    assert {name.split(".")[2] for name in changed(tiny["vit"], top)} == {"1", "weight", "bias"}
    lora = finetune(colours, tmp_path / "lora", model=tiny["vit"], lora_rank=2, **QUICK)
    assert weights(lora).keys() == weights(tiny["vit"]).keys()
    name = "encoder.blocks.0.mlp.fc1.weight"
    assert (
        torch.linalg.matrix_rank(weights(lora)[name] - weights(tiny["vit"])[name], atol=1e-6) == 2
    )


def test_several_labels_from_a_dataset(tiny, tmp_path):
    kinds = [(n % 2, n // 2 % 2) for n in range(48)]
    rows = datasets.Dataset.from_dict(
        {
            "image": [
                picture((40 + 170 * red, 40, 40 + 170 * blue), n)
                for n, (red, blue) in enumerate(kinds)
            ],
            "labels": [["red"] * red + ["blue"] * blue for red, blue in kinds],
        }
    )
    out = finetune(
        rows, tmp_path / "m", model=tiny["vit"], mixup=0.2, balance_classes=True, **QUICK
    )
    answers = Classifier.from_pretrained(out).probabilities(
        [picture((210, 40, 210)), picture((40, 40, 40))]
    )
    assert (answers > 0.5).tolist() == [[True, True], [False, False]]


def test_the_bit_depth_is_settled_once_and_saved(tiny, tmp_path):
    for name, level in (("dim", 700), ("bright", 2800)):
        (tmp_path / "data" / name).mkdir(parents=True)
        for n in range(6):
            noise = np.random.default_rng(n).integers(
                level, level + level // 8, (16, 16), np.uint16
            )
            Image.fromarray(noise).save(tmp_path / "data" / name / f"{n}.tif")
    out = finetune(tmp_path / "data", tmp_path / "m", model=tiny["vit"], effort="fast")
    classifier = Classifier.from_pretrained(out)
    assert classifier.preprocessing.scaling.bit_depth == 12
    assert classifier.preprocessing.load(tmp_path / "data/dim/0.tif").max() < 51
    assert metrics(out)["accuracy"] == 1


def test_one_image_a_class_trains_and_says_what_is_missing(tiny, tmp_path):
    out = finetune(class_folders(tmp_path / "data", 1), tmp_path / "m", model=tiny["vit"])
    assert "not calibrated" in metrics(out)["warnings"][0]


def test_accumulation_equals_one_large_batch(tiny, colours, tmp_path):
    options = QUICK | {
        "model": tiny["vit"],
        "optim": "sgd",
        "lr": 0.05,
        "max_grad_norm": 0,
        "max_steps": 2,
        "warmup_steps": 0,
    }
    large = finetune(colours, tmp_path / "a", **options | {"batch_size": 16})
    small = finetune(
        colours, tmp_path / "b", **options | {"batch_size": 4}, gradient_accumulation_steps=4
    )
    assert changed(tiny["vit"], large)
    torch.testing.assert_close(weights(large), weights(small), atol=1e-4, rtol=1e-3)


def test_a_loss_that_is_not_finite_is_called_out(tiny, colours, tmp_path):
    wild = QUICK | {"model": tiny["vit"], "lr": 1e30}
    with pytest.raises(HfVitError, match="not finite"):
        finetune(colours, tmp_path / "full", **wild)
    kept = finetune(colours, tmp_path / "kept", **wild | {"stages": "probe,tune,keep-better"})
    assert "not finite" in metrics(kept)["warnings"][0] and not changed(tiny["vit"], kept)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--learning-rat", "1"], "Did you mean learning_rate?"),
        (["--effort", "quick"], "effort cannot be 'quick'"),
        (["--epochs", "many"], "num_train_epochs cannot be"),
        (["--min-crop", "2"], "less than or equal to 1"),
        (["--depth", "3"], "fixed by the pretrained weights"),
        (["--window-size", "3"], "not a setting of a vit"),
        (["--effort", "fast", "--epochs", "3"], "no effect with --effort fast"),
        (["--stages", "tune,probe"], "in that order"),
        (["--stages", "probe,blend"], "needs the stage"),
        (["--push-to-hub"], "Use --push"),
        (["--lr", "-1"], "learning_rate must be"),
    ],
)
def test_wrong_options_are_one_line(words, message, cli, tiny, colours, tmp_path):
    done = cli("train", colours, "--model", tiny["vit"], "--out", tmp_path / "m", *words)
    assert done.status == 1 and message in done.err and done.err.count("\n") == 1


def test_an_existing_model_is_never_overwritten_unasked(cli, trained, colours):
    assert "already exists" in cli("train", colours, "--out", trained).err


def test_a_recipe_as_people_type_it(tmp_path):
    text = "\ufeffLearning-Rate: 2e-5\r\n\r\nsave_strategy: no\r\n"
    text += "Effort: Full\r\nswin:\r\n  epochs: 7\r\n  flips: none\r\n"
    (recipe := tmp_path / "mine.yaml").write_text(text)
    options = resolve(recipe, {"lr": "3e-5"}, "swin")
    assert (options.effort, options.flips) == ("full", "none")
    assert options.trainer == {"learning_rate": 3e-5, "save_strategy": "no", "num_train_epochs": 7}
    for text, cause in [
        ("lr: 1\nlearning_rate: 2", "twice"),
        ("a: &a [1]\nb: *a", "aliases"),
        ("[" * 5000, "levels"),
    ]:
        recipe.write_text(text)
        with pytest.raises(HfVitError, match=cause):
            resolve(recipe, {})


@pytest.mark.parametrize(("flips", "views"), [("none", 1), ("mirror", 2), ("all", 8)])
def test_flips_and_turns(flips, views):
    batch = torch.arange(48, dtype=torch.uint8).view(1, 3, 4, 4).expand(200, -1, -1, -1)
    draws = torch.rand(200, DRAWS, generator=torch.Generator().manual_seed(0))
    assert len(Augmentation(flips=flips)(batch, draws, (4, 4)).round().unique(dim=0)) == views


def test_muon_steps_as_pytorchs_does_and_leaves_the_rest_to_adamw():
    torch.manual_seed(0)
    ours, x = torch.nn.Linear(6, 10), torch.randn(20, 6)
    theirs, start = copy.deepcopy(ours), ours.weight.detach().clone()
    groups = [{"params": [p], "orthogonal": p.ndim == 2} for p in ours.parameters()]
    settings = {"lr": 0.01, "weight_decay": 0.1}
    optimizers = [
        Muon(groups, torch.bfloat16, **settings),
        torch.optim.Muon([theirs.weight], adjust_lr_fn="match_rms_adamw", **settings),
        torch.optim.AdamW([theirs.bias], **settings),
    ]
    for _ in range(3):
        (ours(x).square().sum() + theirs(x).square().sum()).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert (ours.weight - theirs.weight).norm() < 0.05 * (theirs.weight - start).norm()
    torch.testing.assert_close(ours.bias, theirs.bias, atol=1e-4, rtol=0)


def test_a_resnets_new_modules_are_always_tuned(cli, colours, tmp_path):
    stock_checkpoint("resnet", tmp_path / "resnet")
    command = ["train", colours, "--model", tmp_path / "resnet", "--out"]
    assert "new modules random" in cli(*command, tmp_path / "lora", "--lora-rank", 2).err
    assert "Accuracy" in str(cli(*command, tmp_path / "balanced", "--json").json["curves"][1])
    assert cli(*command, tmp_path / "full", "--effort", "full", "--epochs", 1).status == 0
    assert not load_model(tmp_path / "full").model.config.partly_new


def test_workers_decode_from_a_zip_what_is_not_kept(tiny, colours, tmp_path, monkeypatch):
    archive = shutil.make_archive(tmp_path / "all", "zip", colours)
    kept = finetune(archive, tmp_path / "kept", model=tiny["vit"], **QUICK)
    monkeypatch.setattr("hf_vit.data.cached.CACHE_BYTES", 10_000)
    read = finetune(archive, tmp_path / "b", model=tiny["vit"], dataloader_num_workers=2, **QUICK)
    torch.testing.assert_close(weights(read), weights(kept))


def test_efforts_and_presets_keep_their_meaning_beside_a_recipe():
    assert resolve("fast", {}, "vit") == resolve(None, {"effort": "fast"}, "vit")
    assert resolve("scratch", {"preset": "S"}, "vit").config == {"drop_path_rate": 0.1}
