"""Figures that come true: near-copies, groups, intervals, and the tables of a run."""

import csv
import json
import shutil
from collections import defaultdict

import numpy as np
import pytest
import torch
from helpers import COLOURS, class_folders, metrics, picture
from PIL import Image
from sklearn.metrics import roc_auc_score

from hf_vit import finetune
from hf_vit.features import neighbours
from hf_vit.features.near_copies import NearCopies
from hf_vit.heads.cross_fitting import cross_fitted
from hf_vit.heads.task import SINGLE_LABEL, Targets
from hf_vit.reports.intervals import auc_interval, share_interval, wilson_interval
from hf_vit.reports.thresholds import operating_points


def rows_of(file):
    return list(csv.DictReader(file.open(encoding="utf-8")))


def shot(scene, frame):
    """A scene of coloured squares, with a little noise that differs from frame to frame."""
    squares = np.random.default_rng(scene).integers(0, 255, (4, 4, 3))
    noise = np.random.default_rng([scene, frame]).integers(-3, 4, (32, 32, 3))
    levels = squares.repeat(8, 0).repeat(8, 1) + noise
    return Image.fromarray(levels.clip(0, 255).astype(np.uint8))


def save_bursts(root, scenes, frames):
    """Labels are arbitrary, and names tell nothing. Gives each file name's scene."""
    scene_of = {}
    for scene in scenes:
        (folder := root / "ab"[scene % 2]).mkdir(parents=True, exist_ok=True)
        for frame in frames:
            name = np.random.default_rng([1, scene, frame]).bytes(8).hex() + ".png"
            shot(scene, frame).save(folder / name)
            scene_of[name] = scene
    return scene_of


@pytest.fixture
def fast(tiny, tmp_path):
    options = {"model": tiny["vit"], "effort": "fast", "image_size": 32, "dtype": "float32"}
    return lambda data, **more: finetune(data, tmp_path / "m", **options | more)


def test_bursts_with_arbitrary_labels_score_no_better_than_chance(fast, tmp_path, capsys):
    scene_of = save_bursts(tmp_path / "data", range(40), range(5))
    facts = metrics(fast(tmp_path / "data", folds=4))
    low, high = facts["accuracy_interval"]
    assert low < 0.5 < high and facts["independent_units"] <= 40
    assert facts["near_copies"]["images"] == 200 and "Near-copies: 200" in capsys.readouterr().err
    folds = defaultdict(set)
    for row in rows_of(tmp_path / "m.run/predictions.csv"):
        folds[scene_of[row["file"].rpartition("/")[2]]].add(row["fold"])
    assert len(folds) == 40 and {len(each) for each in folds.values()} == {1}
    assert [fold["fold"] for fold in facts["folds"]] == [0, 1, 2, 3]
    assert sum(fold["images"] for fold in facts["folds"]) == 200
    assert "<img" in (tmp_path / "m.run/report.html").read_text().partition("<h2>Near-copies")[2]


def test_copies_across_the_users_splits_are_told_everywhere(fast, cli, tmp_path):
    save_bursts(tmp_path / "data/train", range(40), range(3))
    save_bursts(tmp_path / "data/test", range(30, 60), [9])
    out = fast(tmp_path / "data")
    overlap = metrics(out)["across_splits"]
    # So small a random model also confuses a few scenes that differ.
    assert 10 <= overlap["near_copies"] == 30 - overlap["without_them"]["images"] < 20
    assert (
        f"{overlap['images']} of these images have a near-copy" in (out / "README.md").read_text()
    )
    assert "Without them, the accuracy is" in (tmp_path / "m.run/report.html").read_text()
    later = cli("evaluate", out, tmp_path / "data/test", "--json").json
    assert 10 <= later["across_splits"]["near_copies"] < 20
    shutil.rmtree(tmp_path / "m.run/features")
    assert "not looked for" in cli("evaluate", out, tmp_path / "data/test").out


def test_a_chain_of_copies_is_told(fast, tmp_path):
    ends = [np.array(shot(scene, 0), float) for scene in (0, 1)]
    for frame, share in enumerate(np.linspace(0, 1, 120)):  # a slow pan
        (folder := tmp_path / "data/train" / "ab"[frame // 60]).mkdir(parents=True, exist_ok=True)
        Image.fromarray((ends[0] * share + ends[1] * (1 - share)).astype(np.uint8)).save(
            folder / f"{frame}.png"
        )
    assert "may be too high" in metrics(fast(tmp_path / "data"))["warnings"][0]


def test_a_test_split_that_cannot_be_scored_is_told(fast, trained, colours, tmp_path):
    class_folders(tmp_path / "data/train", 8, seed=5)
    shutil.copytree(colours / "train", tmp_path / "data/test")
    [warning] = metrics(fast(tmp_path / "data", model=trained))["warnings"]
    assert "No image of the test split could be scored, because the model was trained" in warning


def test_patients_get_a_result_each_and_are_never_published(fast, tmp_path):
    for number in range(12):
        name = list(COLOURS)[number % 3]
        (folder := tmp_path / "data" / name / f"patient_{number:02}").mkdir(parents=True)
        for tile in range(4):
            picture(COLOURS[name], (number, tile)).save(folder / f"{tile}.png")
    out = fast(tmp_path / "data")
    pooled = metrics(out)["by_group"]
    assert (pooled["groups"], pooled["accuracy"]) == (12, 1)
    groups = rows_of(tmp_path / "m.run/groups.csv")
    assert [row["images"] for row in groups] == ["4"] * 12
    assert not any(b"patient_" in file.read_bytes() for file in out.iterdir())
    predictions = rows_of(tmp_path / "m.run/predictions.csv")
    assert list(predictions[0]) == [*"file label predicted split fold group".split(), *COLOURS]
    assert len({(row["group"], row["fold"]) for row in predictions}) == 12
    assert all(float(row[row["label"]]) > 0.5 for row in predictions)


def test_every_swapped_label_leads_the_suspects(fast, tmp_path):
    data = tmp_path / "data"
    class_folders(data / "train", 60), class_folders(data / "test", 10, seed=1)
    swapped = [("train", n) for n in range(14)] + [("test", 0)]
    for split, n in swapped:
        source, target = (("red", "blue"), ("blue", "green"), ("green", "red"))[n % 3]
        shutil.move(
            data / split / source / f"{n}.png", data / split / target / f"was-{source}{n}.png"
        )
    out = fast(data)
    suspects = rows_of(tmp_path / "m.run/suspects.csv")
    assert list(suspects[0]) == ["file", "label", "suggested", "reason", "score"]
    assert all(f"was-{row['suggested']}" in row["file"] for row in suspects[: len(swapped)])
    scores = [float(row["score"]) for row in suspects]
    assert len(scores) >= len(swapped) and scores == sorted(scores, reverse=True)
    assert json.loads((out / "metrics.json").read_text())["audit"]["checked"] == 210


def test_near_copies_are_found_among_more_images_than_a_cell_holds(monkeypatch):
    monkeypatch.setattr(neighbours, "CELL_SIZE", 256)
    sizes, product = [], neighbours.product
    monkeypatch.setattr(neighbours, "product", lambda a, b: sizes.append(len(b)) or product(a, b))
    chance = torch.Generator().manual_seed(0)
    scenes = torch.randn(1500, 64, generator=chance)
    features = torch.cat([scenes, scenes[:500] + 0.05 * torch.randn(500, 64, generator=chance)])
    views = neighbours.directions(features)
    pairs = NearCopies(views, [0] * 2000).pairs(neighbours.nearest(views))
    assert (abs(pairs[:, 0] - pairs[:, 1]) == 1500).all() and len(pairs) > 0.97 * 1000
    assert max(sizes) <= 256


@pytest.mark.parametrize(
    ("groups", "largest", "mean", "concentration"),
    [(10, 60, 0.5, 0.5), (12, 30, 0.8, 2), (30, 40, 0.9, 1), (100, 8, 0.7, 5)],
)
def test_the_interval_covers_the_truth_with_groups(groups, largest, mean, concentration):
    chance, covered, covered_by_image = np.random.default_rng(0), 0, 0
    for _ in range(200):
        units = np.repeat(np.arange(groups), chance.integers(2, largest, groups))
        rates = chance.beta(mean * concentration, (1 - mean) * concentration, groups)
        hits = chance.random(len(units)) < rates[units]
        low, high = share_interval(hits, units)
        covered += low <= mean <= high
        low, high = wilson_interval(hits.sum(), len(hits))
        covered_by_image += low <= mean <= high
    assert covered >= 0.92 * 200 > covered_by_image


def test_the_auc_interval_covers_the_truth_with_groups():
    chance, units = np.random.default_rng(0), np.repeat(np.arange(30), 10)
    truth, covered, widths = units % 2 == 0, 0, []
    true_auc = 0.6915  # of two normal distributions of variance 2 whose means lie 1 apart
    for _ in range(200):
        scores = truth + chance.normal(size=30)[units] + chance.normal(size=300)
        low, high = auc_interval(scores, truth, units)
        assert low <= roc_auc_score(truth, scores) <= high
        covered += low <= true_auc <= high
        widths.append(high - low)
    assert covered >= 0.92 * 200 and np.mean(widths) < 0.35


def test_choosing_among_guessers_does_not_flatter_the_score():
    chance, labels = torch.Generator().manual_seed(0), torch.arange(100) % 2
    targets, chosen, honest = Targets(SINGLE_LABEL, labels, torch.ones(100), 2), [], []
    for _ in range(40):
        guessers = list(0.1 * torch.randn(16, 100, 2, generator=chance))
        guessers.sort(key=lambda each: torch.nn.functional.cross_entropy(each, labels))
        chosen.append(targets.accuracy(guessers[0]))
        honest.append(targets.accuracy(cross_fitted(guessers, targets, torch.arange(100) // 20)))
    assert np.mean(chosen) > 0.55 and np.mean(honest) == pytest.approx(0.5, abs=0.025)


def test_operating_points():
    scores = np.array([0.1] * 8 + [0.4, 0.7] + [0.3, 0.5, 0.8, 0.9])
    points = operating_points(scores, np.arange(14) >= 10, np.arange(14), 0.9)
    assert (points["sensitivity_at_specificity"], points["threshold_at_specificity"]) == (0.75, 0.5)
    assert points["best_f1_threshold"] == pytest.approx(0.2)
    assert points["roc"][0] == [0, 0] and points["roc"][-1] == [1, 1]
