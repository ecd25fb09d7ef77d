"""`hf-vit teach`: the table of corrections, the routes, and the page in a browser."""

import csv
import json
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch
from fastapi.testclient import TestClient
from helpers import COLOURS, HOSTILE, class_folders, encoded, metrics, picture
from playwright.sync_api import expect

from hf_vit import Classifier, HfVitError, finetune
from hf_vit.data.checking import digest_of
from hf_vit.data.files import File
from hf_vit.demo.teach.server import build_app, opened
from hf_vit.heads.active import most_useful
from hf_vit.weights.space import space_files

YELLOW = (220, 210, 40)


@pytest.fixture
def photos(tmp_path):
    """One red picture lies among the blue."""
    root = class_folders(tmp_path / "photos", 12)
    picture(COLOURS["red"], 99).save(root / "blue/stray.png")
    return root


@pytest.fixture
def model(photos, tiny, tmp_path):
    return finetune(photos, tmp_path / "m", model=tiny["vit"], effort="fast", image_size=32)


@contextmanager
def teaching(folder, *arguments, **options):
    with opened(folder, *arguments, **options) as lesson:
        yield TestClient(build_app(lesson), "http://127.0.0.1:1")


def digest(file):
    return digest_of(File(file.name, str(file))).hex()


def label(client, labels, bulk=False):
    answer = client.post("/label", json={"labels": labels, "bulk": bulk})
    assert answer.status_code == 200, answer.text


def add(client, colour, name="", seeds=range(6)):
    files = [("images", (f"{n}.png", encoded(picture(colour, (7, n))))) for n in seeds]
    return client.post("/add", files=files, data={"label": name}).json()


def counts(client):
    return dict(client.get("/summary").json()["classes"])


def trained_counts(model):
    saved = json.loads((model.with_suffix(".run") / "data.json").read_text())
    return {name: sum(row.values()) for name, row in saved["counts"].items()}


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_a_correction_raises_the_accuracy_and_can_be_undone(model, photos):
    before = contents(photos)
    with teaching(model) as client:
        first = client.get("/review").json()[0]
        assert (first["file"], first["label"], first["suggested"]) == (
            "blue/stray.png",
            "blue",
            "red",
        )
        assert [each["label"] for each in first["nearest"]] == ["red"] * 3
        assert client.get("/summary").json()["accuracy"]["value"] == pytest.approx(36 / 37)
        label(client, {first["digest"]: "RED"})
        summary = client.get("/summary").json()
        assert (summary["accuracy"]["value"], summary["is_saved"]) == (1, False)
        assert dict(summary["classes"]) == {"blue": 12, "green": 12, "red": 13}
        assert first["digest"] not in [each["digest"] for each in client.get("/review").json()]
        client.post("/undo")
        assert client.get("/review").json()[0]["digest"] == first["digest"]
        assert client.get("/summary").json()["is_saved"]
    assert contents(photos) == before


def test_leaving_out_mistakes_is_told_beside_the_figure(model, photos):
    told = "left out 1 image. If those count as mistakes, the accuracy is 97.3%."
    with teaching(model) as client:
        label(client, {digest(photos / "blue/stray.png"): None})
        assert told in client.get("/summary").json()["accuracy"]["review"]
        assert told in client.post("/save").json()["text"]
    assert told in (model / "README.md").read_text()


def test_later_runs_use_the_table_until_the_data_says_otherwise(model, photos, tiny):
    def retrained():
        finetune(photos, model, model=tiny["vit"], effort="fast", image_size=32, overwrite=True)
        return trained_counts(model)

    with teaching(model) as client:
        label(client, {digest(photos / "blue/stray.png"): "red"})
        label(client, {digest(photos / "green/0.png"): None})
        add(client, YELLOW, "-ve")
    wanted = {"-ve": 6, "blue": 12, "green": 11, "red": 13}
    assert retrained() == wanted
    table = model.with_suffix(".run") / "corrections.csv"
    rows = list(csv.reader(table.read_text().splitlines()))
    assert rows[-1][4] == "'-ve"
    with table.open("w", encoding="utf-16", newline="") as as_excel_saves_it:
        csv.writer(as_excel_saves_it, delimiter=";").writerows([*rows, []])
    (photos / "blue/stray.png").rename(photos / "blue/renamed.png")
    assert retrained() == wanted
    (photos / "blue/renamed.png").rename(photos / "green/renamed.png")
    assert retrained() == wanted | {"green": 12, "red": 12}


def test_a_taught_class_follows_data_that_has_moved(model, photos, tmp_path):
    with teaching(model) as client:
        add(client, YELLOW, "yellow")
    with teaching(model, str(photos.rename(tmp_path / "moved"))) as client:
        assert counts(client)["yellow"] == 6


def test_identical_files_end_with_one_label(model, photos):
    shutil.copy(photos / "red/0.png", photos / "blue/twin.png")
    with teaching(model) as client:
        label(client, {digest(photos / "red/0.png"): "red"})
        client.post("/save")
    assert trained_counts(model) == {"blue": 13, "green": 12, "red": 13}


def test_a_mistake_that_moves_to_a_class_of_its_own_still_counts(model, photos):
    with teaching(model) as client:
        label(client, {digest(photos / "blue/stray.png"): "odd"})
        assert "97.3%" in client.get("/summary").json()["accuracy"]["review"]


def test_a_tables_blanks_are_offered_and_patients_stay_whole(tiny, tmp_path):
    table = ["file,label,patient"]
    for folder in ("data", "more/p0", "more/new"):
        (tmp_path / folder).mkdir(parents=True)
        picture(YELLOW, len(folder)).save(tmp_path / folder / "loose.png")
    for n in range(26):
        name = ("red", "blue")[n // 2 % 2]
        picture(COLOURS[name], n).save(tmp_path / f"data/{n}.png")
        table.append(f"{n}.png,{name if n < 25 else ''},p{n // 2}")
    (tmp_path / "data/labels.csv").write_text("\n".join(table))
    out = finetune(tmp_path / "data", tmp_path / "m", model=tiny["vit"], effort="fast")
    with teaching(out, None, [tmp_path / "more"]) as client:
        label(client, {each["digest"]: "red" for each in client.get("/unlabelled").json()})
    rows = csv.DictReader((tmp_path / "m.run/corrections.csv").read_text().splitlines())
    assert sorted(row["group"] for row in rows) == ["added", "new", "p0", "p12"]


def test_added_images_stay_out_of_another_data_set(model, tiny, tmp_path):
    with teaching(model) as client:
        add(client, YELLOW, "yellow")
    other = class_folders(tmp_path / "other", 6, seed=5, names=("sky", "grass"))
    finetune(other, model, model=tiny["vit"], effort="fast", image_size=32, overwrite=True)
    assert Classifier.from_pretrained(model).labels == ["grass", "sky"]


def test_a_new_class_keeps_the_ids_and_goes_when_it_is_undone(model):
    with teaching(model) as client:
        assert add(client, YELLOW, "amber") == {"added": 6, "skipped": []}
        assert "already, as amber" in add(client, YELLOW, "red", [0])["skipped"][0]
        assert client.post("/save").status_code == 200
        saved = Classifier.from_pretrained(model)
        assert saved.labels == [*COLOURS, "amber"]
        assert saved.answers(picture(YELLOW))[0].label == "amber"
        client.post("/undo")
        client.post("/save")
        assert client.get("/summary").json()["unlabelled"] == 6
    assert Classifier.from_pretrained(model).labels == list(COLOURS)


def test_a_model_is_taught_from_nothing(tiny, tmp_path):
    out = tmp_path / "new"
    with teaching(out, model=str(tiny["vit"])) as client:
        assert add(client, COLOURS["blue"], seeds=range(20, 23))["added"] == 3
        assert len(client.get("/unlabelled").json()) == 3
        add(client, COLOURS["red"], "red")
        assert "two classes" in client.post("/save").json()["error"]
        add(client, COLOURS["blue"], "blue")
        assert {each["suggested"] for each in client.get("/unlabelled").json()} == {"blue"}
        assert "Accuracy 100.0%" in client.post("/save").json()["text"]
    assert Classifier.from_pretrained(out).answers(picture(COLOURS["red"]))[0].label == "red"
    with teaching(out) as client:
        assert counts(client) == {"blue": 6, "red": 6}


def test_suggestions_accepted_in_bulk_do_not_flatter_the_figures(tiny, tmp_path):
    """The classes cannot be told apart, so only a leak could score well."""
    for name, first in (("a", 0), ("b", 100), ("../loose", 200)):
        (folder := tmp_path / "noise" / name).mkdir(parents=True)
        for seed in range(first, first + (120 if first == 200 else 10)):
            picture(seed=seed).save(folder / f"{seed}.png")
    out = finetune(tmp_path / "noise", tmp_path / "m", model=tiny["vit"], effort="fast")
    weights = (out / "model.safetensors").read_bytes()
    with teaching(out, None, [tmp_path / "loose"]) as client:
        client.post("/save")
        shown, printed = client.get("/summary").json()["accuracy"], metrics(out)["accuracy"]
        while cards := client.get("/unlabelled").json():
            label(client, {each["digest"]: each["suggested"] for each in cards}, bulk=True)
        summary = client.get("/summary").json()
        assert (summary["accepted"], summary["accuracy"]["images"]) == (120, 20)
        assert summary["accuracy"]["value"] == pytest.approx(shown["value"], abs=0.1)
        client.post("/save")
    assert (metrics(out)["images"], metrics(out)["accuracy"]) == (20, printed)
    assert metrics(out)["training"]["suggestions_accepted"] == 120
    assert (out / "model.safetensors").read_bytes() != weights


def test_a_tuned_encoder_is_scored_only_on_what_it_has_not_seen(photos, tiny, tmp_path):
    out = finetune(photos, tmp_path / "t", model=tiny["vit"], effort="full", epochs=1)
    with teaching(out) as client:
        assert client.get("/summary").json()["accuracy"]["images"] <= metrics(out)["images"] < 10
        assert client.get("/review").json()[0]["file"] == "blue/stray.png"


def test_doubtful_images_that_no_label_stands_for_come_first():
    chance = torch.Generator().manual_seed(0)
    clusters = 5 * torch.eye(4, 16).repeat_interleave(10, 0)
    images = clusters + 0.1 * torch.randn(40, 16, generator=chance)
    doubts = torch.tensor([1, 1, 1, 0.01]).repeat_interleave(10)
    assert {row // 10 for row in most_useful(images, doubts, images[:1], 2)} == {1, 2}


def test_other_sites_and_bad_input_are_refused(model, photos):
    with teaching(model) as client:
        assert client.get("/review", headers={"host": "other.example"}).status_code == 403
        assert client.post("/undo", headers={"origin": "http://other.example"}).status_code == 403
        for name in ("", "a;b", "x" * 201):
            answer = client.post("/label", json={"labels": {digest(photos / "red/0.png"): name}})
            assert answer.status_code == 400
        assert client.get("/picture/00ff").status_code == 400
        refused = client.post("/add", files={"images": ("../a.pdf", b"%PDF")}).json()
        assert refused["skipped"] == ["../a.pdf is not an image in a supported format"]
        assert client.get("/summary").json()["changes"] == 0
        with pytest.raises(HfVitError, match="Another hf-vit"):
            finetune(photos, model, effort="fast", overwrite=True)
    assert not any("teach" in name for name in space_files(["me/model"]))


def test_what_cannot_be_opened_names_the_way_out(cli, model, photos, tiny, tmp_path):
    assert "photos-model --data" in cli("teach", photos).err
    assert "for a new folder" in cli("teach", model, "--model", "swin").err
    other = class_folders(tmp_path / "other", 3, names=("sky", "grass"))
    assert "none of the model's classes" in cli("teach", model, "--data", other).err
    untrained = shutil.copytree(tiny["vit"], tmp_path / "untrained")
    assert "Name it with --data" in cli("teach", untrained).err
    assert "saving would replace it" in cli("teach", untrained, "--data", photos).err
    photos.rename(tmp_path / "moved")
    assert "is gone" in cli("teach", model).err


@contextmanager
def running(folder):
    command = [sys.executable, "-m", "hf_vit", "teach", folder]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield re.search(r"http://127\.0\.0\.1:\d+/", process.stdout.readline())[0]
        finally:
            process.kill()


def test_a_correction_survives_a_kill_and_changes_the_saved_model(visit, model):
    def score_of_red():
        return Classifier.from_pretrained(model).probabilities(picture(COLOURS["red"], 99))[0, 2]

    before = score_of_red()
    with running(model) as address:
        page = visit(address)
        card = page.locator("#review .card").first
        expect(card).to_contain_text("blue/stray.png")
        expect(card.locator(".overlay")).to_have_js_property("naturalWidth", 40)
        expect(page.locator("#accuracy")).to_contain_text("97.3%")
        page.keyboard.press("a")
        expect(page.locator("#accuracy")).to_contain_text("Accuracy 100.0%")
        page.close()
    with running(model) as address:
        page = visit(address)
        expect(page.locator("#accuracy")).to_contain_text("Accuracy 100.0%")
        page.get_by_role("tab", name="Add").click()
        page.locator("#class").fill(HOSTILE)
        page.locator("#camera").click()
        page.wait_for_function("() => document.querySelector('video').videoWidth > 0")
        page.locator(".take").click()
        page.locator(".close").click()
        expect(page.locator("#classes")).to_contain_text(f"{HOSTILE} 1")
        page.locator("#undo").click()
        expect(page.locator("#unlabelled .card")).to_contain_text("camera.jpg")
        page.locator("#save").click()
        expect(page.locator("#message")).to_contain_text("Saved")
        assert page.title() == "m"
    assert trained_counts(model) == {"blue": 12, "green": 12, "red": 13}
    assert score_of_red() > max(before, 0.9)
