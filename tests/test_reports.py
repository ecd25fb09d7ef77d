import csv
import io
import json
import re
import shutil

import numpy as np
import pytest
from helpers import COLOURS, class_folders, picture, save_tiny
from sklearn import metrics as reference

from hf_vit import finetune
from hf_vit.heads.task import SINGLE_LABEL
from hf_vit.reports.intervals import wilson_interval
from hf_vit.reports.metrics import score


def test_metrics_match_scikit_learn():
    chance = np.random.default_rng(0)
    labels = chance.integers(3, size=300)
    probabilities = chance.dirichlet(np.ones(3), 300) * 0.7 + 0.3 * np.eye(3)[labels]
    ours, said = (
        score(probabilities, np.eye(3, dtype=bool)[labels], list("abc"), SINGLE_LABEL),
        probabilities.argmax(1),
    )
    assert ours["accuracy"] == reference.accuracy_score(labels, said)
    assert ours["confusion_matrix"] == reference.confusion_matrix(labels, said).tolist()
    expected = reference.precision_recall_fscore_support(labels, said, average="macro")[:3]
    assert (ours["precision"], ours["recall"], ours["f1"]) == pytest.approx(expected)
    assert ours["auc"] == pytest.approx(
        reference.roc_auc_score(labels, probabilities, multi_class="ovr")
    )
    tied = score(probabilities.round(1), np.eye(3, dtype=bool)[labels], list("abc"), SINGLE_LABEL)
    assert tied["per_class"][0]["auc"] == pytest.approx(
        reference.roc_auc_score(labels == 0, probabilities.round(1)[:, 0])
    )
    assert wilson_interval(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)


def test_one_answer_for_everything_is_called_out():
    ours = score(
        np.tile([0.9, 0.1], (4, 1)), np.eye(2, dtype=bool)[[0, 0, 1, 1]], ["a", "b"], SINGLE_LABEL
    )
    assert "one class" in ours["warnings"][0] and ours["ece"] == pytest.approx(0.4)


def test_evaluate_leaves_out_training_images(cli, trained, colours, tmp_path):
    data = shutil.copytree(colours / "test", tmp_path / "data")
    shutil.copy(colours / "train/red/0.png", data / "red/renamed.png")
    facts = cli("evaluate", trained, data, "--json", "--out", tmp_path / "out").json
    assert (facts["images"], facts["left_out"]["trained_on"], facts["accuracy"]) == (15, 1, 1)
    assert json.loads((tmp_path / "out/metrics.json").read_text())["images"] == 15
    assert "48 images were left out" in cli("evaluate", trained, colours / "train").err
    assert (
        cli("evaluate", trained, colours / "train", "--keep-trained", "--json").json["images"] == 48
    )


def test_labels_match_by_name_and_numbers_by_id(cli, trained, colours, tmp_path):
    for layout, names in {"names": {"red": "RED"}, "ids": {"green": "1", "red": "2"}}.items():
        for source, name in names.items():
            shutil.copytree(colours / "test" / source, tmp_path / layout / name)
        assert cli("evaluate", trained, tmp_path / layout, "--json").json["accuracy"] == 1
    assert (
        "match none"
        in cli("evaluate", trained, class_folders(tmp_path / "x", 2, 5, ["u", "v"])).err
    )


def test_hostile_labels_stay_text(cli, tiny, tmp_path):
    names = ["<script>alert(1)<", "=1+1", "[x](y) | z"]
    class_folders(tmp_path / "data", 20, names=names)
    picture(COLOURS["blue"], 7).save(tmp_path / "data/=1+1/<b>wrong.png")
    out = finetune(tmp_path / "data", tmp_path / "m", model=tiny["vit"], effort="fast")
    report, card = (tmp_path / "m.run/report.html").read_text(), (out / "README.md").read_text()
    assert "<script" not in report + card and "&lt;script&gt;" in report and "](y)" not in card
    assert "&lt;b&gt;wrong.png" in report.partition("Likely wrong labels")[2]
    assert "http" not in re.sub(r"base64,[\w+/=]+", "", report)
    rows = list(csv.DictReader(io.StringIO(cli("predict", out, tmp_path / "data/=1+1/0.png").out)))
    assert rows[0]["label"] == "'=1+1"


def test_the_report_stays_small_with_1000_classes(cli, tmp_path):
    model = save_tiny("vit", tmp_path / "m", labels=[f"class {n}" for n in range(1000)])
    for n in range(0, 1000, 4):
        (tmp_path / f"data/{n}").mkdir(parents=True)
        picture(seed=n, size=(8, 8)).save(tmp_path / f"data/{n}/0.png")
    cli("evaluate", model, tmp_path / "data", "--out", tmp_path / "out")
    report = (tmp_path / "out/report.html").read_text()
    assert "20 classes with the most mistakes" in report and len(report) < 300_000


def test_the_report_lists_the_worst_classes_and_every_confusion(cli, tmp_path):
    model = save_tiny("vit", tmp_path / "m", labels=[f"class {n}" for n in range(40)])
    for n in range(40):
        (tmp_path / f"data/class {n}").mkdir(parents=True)
        for image in range(3 if n > 36 else 1):
            picture(seed=(n, image)).save(tmp_path / f"data/class {n}/{image}.png")
    facts = cli("evaluate", model, tmp_path / "data", "--out", tmp_path / "out", "--json").json
    report = (tmp_path / "out/report.html").read_text()
    assert report.count(" taken for <b>") == len(facts["confusions"]) > 30
    matrix = report.partition('class="matrix"')[2].partition("</table>")[0]
    missed = [row for row in facts["per_class"] if row["images"] == 3 and not row["recall"]]
    assert missed and all(f'<tr><th title="{row["label"]}">' in matrix for row in missed)
    assert str(model) in report and "Download SVG" in report
