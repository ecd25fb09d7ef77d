"""Kept features, continuing a model, and what a caller of `finetune` can rely on."""

import json
import random
import shutil
import threading

import numpy as np
import pytest
import torch
from helpers import COLOURS, QUICK, changed, class_folders, metrics, picture, save_tiny, weights

from hf_vit import Cancelled, Classifier, HfVitError, finetune
from hf_vit.data.preprocess import Preprocessing
from hf_vit.features.embedder import Embedder
from hf_vit.train import features


@pytest.fixture
def encoded(monkeypatch):
    """The size of each batch that is encoded."""
    sizes, embed = [], Embedder.embed
    monkeypatch.setattr(Embedder, "embed", lambda *call: sizes.append(len(call[1])) or embed(*call))
    return sizes


@pytest.fixture
def fast(tiny):
    options = {"model": tiny["vit"], "effort": "fast", "device": "cpu", "overwrite": True}
    return lambda data, out, **more: finetune(data, out, **options | more)


def test_only_new_or_changed_images_are_encoded(fast, encoded, colours, tmp_path):
    data = shutil.copytree(colours, tmp_path / "data")
    fast(data, tmp_path / "m")
    assert sum(encoded) == 63
    encoded.clear()
    (data / "train/red/0.png").rename(data / "train/blue/moved.png")
    again = weights(fast(data, tmp_path / "m", balance_classes=True, seed=3))
    assert encoded == []
    fresh = weights(fast(data, tmp_path / "fresh", balance_classes=True, seed=3))
    torch.testing.assert_close(again, fresh, atol=0, rtol=0)
    encoded.clear()
    picture(COLOURS["red"], 100).save(data / "train/red/1.png")
    picture(COLOURS["red"], 101).save(data / "train/red/new.png")
    fast(data, tmp_path / "m")
    assert encoded == [2]


def test_other_weights_sizes_and_precisions_share_nothing(fast, encoded, tiny, colours, tmp_path):
    other = save_tiny("vit", tmp_path / "other", layer_norm_eps=0.1)
    for change in ({}, {"image_size": 16}, {"dtype": "float16"}, {"model": other}):
        encoded.clear()
        fast(colours, tmp_path / "m", **change)
        assert sum(encoded) == 63
    assert len(list(tmp_path.glob("m.run/features/*.f16"))) == 3


def test_a_run_is_cancelled_and_resumed_past_a_torn_row(fast, encoded, tmp_path, monkeypatch):
    data, cancel, steps = class_folders(tmp_path / "data", 100), threading.Event(), []
    monkeypatch.setattr(features, "BATCHES_A_WRITE", 1)
    whole = fast(data, tmp_path / "whole", progress=steps.append)
    assert {("Checking images", 300, 300), ("Reading features", 300, 300)} <= set(steps)
    assert any(step.stage == "Fitting the head" for step in steps)
    encoded.clear()
    with pytest.raises(Cancelled):
        fast(
            data,
            tmp_path / "m",
            cancel=cancel,
            progress=lambda _: len(encoded) == 2 and cancel.set(),
        )
    assert not (tmp_path / "m").exists()
    with next(tmp_path.glob("m.run/features/*.f16")).open("ab") as store:
        store.write(b"half a row")
    torch.testing.assert_close(weights(fast(data, tmp_path / "m")), weights(whole))
    assert encoded == [128, 128, 128, 44]


def test_tuning_can_be_cancelled_and_leaves_the_callers_random_state(tiny, colours, tmp_path):
    def draws():
        return random.random(), np.random.rand(), torch.rand(1).item()

    def seed():
        random.seed(5), np.random.seed(5), torch.manual_seed(5)

    seed()
    expected, cancel = draws(), threading.Event()
    seed()
    stop = {"cancel": cancel, "progress": lambda step: step.stage == "Fine-tuning" and cancel.set()}
    with pytest.raises(Cancelled):
        finetune(colours, tmp_path / "m", model=tiny["vit"], **QUICK, **stop)
    finetune(colours, tmp_path / "m", model=tiny["vit"], **QUICK)
    assert draws() == expected


def test_the_reported_figures_are_those_of_the_saved_files(cli, fast, tmp_path):
    data = tmp_path / "data"
    for split, seed in (("train", 0), ("test", 1)):
        for n in range(40):
            (data / split / "ab"[n % 2]).mkdir(parents=True, exist_ok=True)
            picture((126 + n % 2, 128, 128), (seed, n)).save(
                data / split / "ab"[n % 2] / f"{n}.png"
            )
    reported = metrics(fast(data, tmp_path / "m", dtype="float32"))
    again = cli("evaluate", tmp_path / "m", data, "--dtype", "float32", "--json").json
    assert 0.5 < reported["auc"] < 1
    for name in ("accuracy", "auc", "ece"):
        assert reported[name] == pytest.approx(again[name], abs=0.01)


def test_a_continued_model_keeps_its_size(fast, colours, tmp_path):
    base = save_tiny("vit", tmp_path / "base", Preprocessing((64, 64)))
    first = fast(colours / "train", tmp_path / "first", model=base)
    second = fast(colours / "train", tmp_path / "second", model=first)
    assert (
        metrics(first)["training"]["image_size"] == metrics(second)["training"]["image_size"] == 48
    )
    torch.testing.assert_close(weights(second), weights(first))
    halved = fast(colours, tmp_path / "third", model=first, image_scale=0.5)
    assert metrics(halved)["training"]["image_size"] == 24


@pytest.mark.parametrize("effort", ["fast", "full"])
def test_a_continued_model_keeps_its_classes(effort, fast, trained, tmp_path, capsys):
    data, colours = tmp_path / "data", COLOURS | {"amber": (230, 190, 20)}
    for name, count in {"RED": 2, "amber": 30}.items():
        (data / name).mkdir(parents=True)
        for n in range(count):
            picture(colours[name.lower()], (9, n)).save(data / name / f"{n}.png")
    classifier = Classifier.from_pretrained(
        fast(data, tmp_path / "m", model=trained, effort=effort)
    )
    assert "Keeping the model's 3 classes and adding amber" in capsys.readouterr().err
    answers = classifier.predict([picture(colour, 77) for colour in colours.values()])
    assert [answer[0]["label"] for answer in answers] == classifier.labels == list(colours)
    assert not changed(trained, tmp_path / "m")
    alone = fast(data, tmp_path / "alone", model=trained, keep_classes=False)
    assert Classifier.from_pretrained(alone).labels == ["RED", "amber"]


def test_a_continued_model_is_not_scored_on_what_it_had_learnt(fast, tiny, colours, tmp_path):
    tuned = finetune(colours / "train", tmp_path / "tuned", model=tiny["vit"], **QUICK)
    unseen = 48 - len(json.loads((tmp_path / "tuned.run/trained.json").read_text())["tuned_on"])
    assert 0 < metrics(fast(colours / "train", tmp_path / "m", model=tuned))["images"] == unseen


def test_a_folder_of_one_new_class_adds_it(fast, trained, tmp_path):
    (tmp_path / "data/amber").mkdir(parents=True)
    for n in range(20):
        picture((230, 190, 20), n).save(tmp_path / f"data/amber/{n}.png")
    classifier = Classifier.from_pretrained(fast(tmp_path / "data", tmp_path / "m", model=trained))
    answers = classifier.answers(picture(each, 77) for each in [*COLOURS.values(), (230, 190, 20)])
    assert [answer.label for answer in answers] == [*COLOURS, "amber"]
    with pytest.raises(HfVitError, match="takes the stage probe"):
        finetune(tmp_path / "data", tmp_path / "other", model=trained, stages="tune")


def test_no_run_is_kept_inside_a_model_folder(fast, trained, colours):
    with pytest.raises(HfVitError, match="is a model folder"):
        fast(colours, trained / "deeper/v2")
    assert not (trained / "deeper").exists()
