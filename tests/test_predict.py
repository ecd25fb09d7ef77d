import csv
import io
import re
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import (
    COLOURS,
    ROOT,
    encoded,
    picture,
    python,
    save_tiny,
    stock_checkpoint,
    write_files,
)
from PIL import Image
from transformers import AutoModel, pipeline

from hf_vit import Classifier, HfVitError, load_image


def rows(text):
    return list(csv.DictReader(io.StringIO(text)))


def test_paths_bytes_and_images_give_one_answer(trained, colours):
    classifier, file = Classifier.from_pretrained(trained), colours / "test/red/0.png"
    answers = classifier.probabilities([file, str(file), file.read_bytes(), Image.open(file)])
    assert answers.shape == (4, 3) and np.allclose(answers, answers[0]) and answers[0].argmax() == 2
    assert classifier.labels == ["blue", "green", "red"]
    assert classifier.probabilities([]).shape == (0, 3)
    assert classifier.predict([file], top_k=1) == [
        [{"label": "red", "score": pytest.approx(answers[0, 2])}]
    ]


def test_a_bad_file_is_named_and_stops_nothing(cli, trained, tmp_path):
    write_files(tmp_path, ["a.jpg", ("b.jpg", b""), "c.jpg", (".DS_Store", "x")])
    (tmp_path / "cut.zip").write_bytes(b"PK")
    done = cli("predict", trained, tmp_path / "cut.zip", tmp_path, tmp_path / "gone.jpg")
    assert "cut.zip: is not a whole zip" in done.err
    assert [row["file"] for row in rows(done.out)] == [
        str(tmp_path / "a.jpg"),
        str(tmp_path / "c.jpg"),
    ]
    assert done.status == 1 and "b.jpg: is empty" in done.err and "gone.jpg" in done.err
    with pytest.raises(HfVitError, match=r"b\.jpg"):
        Classifier.from_pretrained(trained).probabilities([tmp_path / "b.jpg"])


def test_a_kaggle_submission(cli, trained, tmp_path):
    files = [
        (f"{n}.png", encoded(picture(COLOURS[name]))) for n, name in ((10, "red"), (2, "blue"))
    ]
    command = [
        "predict",
        trained,
        write_files(tmp_path / "test", files),
        "--out",
        tmp_path / "s.csv",
    ]
    assert "no class 'pink'" in cli(*command, "--kaggle", "pink").err
    assert cli(*command, "--kaggle", "Red").status == 0
    written = rows((tmp_path / "s.csv").read_text())
    assert [(row["id"], float(row["label"]) > 0.5) for row in written] == [
        ("2", False),
        ("10", True),
    ]
    assert "already exists" in cli(*command).err


@pytest.mark.parametrize("noise", [0, 0.3])
def test_an_answer_does_not_depend_on_its_batch(noise, tiny):
    """Kernels may round differently at each batch size. Here they are made to."""
    classifier = Classifier.from_pretrained(tiny["vit"], device="cpu", dtype="bfloat16")
    photos, passes = [picture(seed=n) for n in range(12)], []

    def round_by_batch(module, inputs, output):
        passes.append(len(output))
        return output + noise * (len(output) > 1) * torch.randn_like(output)

    classifier.model.encoder.norm.register_forward_hook(round_by_batch)
    together = classifier.probabilities(photos)
    assert (passes.count(1) == 12) if noise else (passes.count(1) in (1, 12))
    alone = np.concatenate([classifier.probabilities(photo) for photo in photos])
    assert together == pytest.approx(alone, abs=0.002)


@pytest.mark.parametrize("method", ["evidence", "rollout"])
@pytest.mark.parametrize("folder", ["optimized", "vit"])
def test_an_explanation_has_the_answer_that_predict_gives(folder, method):
    classifier = Classifier.from_pretrained(ROOT / "tests/released/v1" / folder, dtype="bfloat16")
    for photo in (picture(colour, n) for colour in COLOURS.values() for n in range(3)):
        [answer], explanation = classifier.answers(photo), classifier.explain(photo, method=method)
        assert explanation.label == answer.label
        assert explanation.probabilities == pytest.approx(answer.probabilities, abs=1e-6)
        assert np.array_equal(
            explanation.cells, classifier.explain(photo, answer.label, method).cells
        )


def test_every_real_format_gives_one_answer(cli, trained, real_data):
    listed = cli("predict", trained, real_data / "formats", "--json", "--dtype", "float32").json[
        "predictions"
    ]
    images = (load_image(row["file"]) for row in listed)
    answers = Classifier.from_pretrained(trained, dtype="float32").probabilities(images)
    assert len(listed) == 195
    assert [row["confidence"] for row in listed] == pytest.approx(answers.max(1), abs=0.01)


def test_help_and_inspect_need_no_torch(colours):
    script = "import sys; sys.modules['torch'] = None; from hf_vit.cli import run; run()"
    assert "--effort" in python("-c", script, "train", "--help").stdout
    assert "63 images" in python("-c", script, "inspect", colours).stdout


def test_a_lone_logit_is_read_as_pipeline_reads_it(tmp_path):
    stock_checkpoint("vit", tmp_path, num_labels=1)
    [theirs] = pipeline("image-classification", str(tmp_path), device="cpu")(picture())
    [ours] = Classifier.from_pretrained(tmp_path, dtype="float32").predict(picture())
    assert ours["score"] == pytest.approx(theirs["score"], abs=1e-3) and ours["score"] < 0.99


def test_a_compiled_classifier_answers_alike(trained, monkeypatch):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()  # Other tests use up the number of times that it will compile.
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    plain, compiled = (Classifier.from_pretrained(trained, compile=c) for c in (False, True))
    assert compiled.probabilities(picture()) == pytest.approx(
        plain.probabilities(picture()), abs=0.02
    )
    assert len(graphs) == 1


@pytest.fixture
def photos(tmp_path):
    names = {"010": "red", "2": "blue", "-a7": "green"}
    return write_files(
        tmp_path / "in", [(f"{n}.png", encoded(picture(COLOURS[c]))) for n, c in names.items()]
    )


def test_runners_up_and_all_probabilities(cli, trained, photos):
    [row] = rows(cli("predict", trained, photos / "010.png", "--top-k", 2, "--probabilities").out)
    assert list(row)[-5:] == ["label_2", "confidence_2", *COLOURS]
    ranked = sorted(COLOURS, key=lambda name: -float(row[name]))
    assert [row["label"], row["label_2"]] == ranked[:2] and row["confidence_2"] == row[ranked[1]]
    assert sum(float(row[name]) for name in COLOURS) == pytest.approx(1, abs=1e-5)


def test_sorting_copies_and_replaces_nothing(cli, trained, photos, tmp_path):
    write_files(photos, [("more/010.png", encoded(picture(COLOURS["red"], 1)))])
    before, command = sorted(photos.rglob("*.png")), ["predict", trained, photos, "--sort-into"]
    assert cli(*command, photos / "sorted").status == 0
    assert "already exists" in cli(*command, photos / "sorted").err
    assert len(rows(cli(*command, photos / "sorted", "--overwrite").out)) == 4
    copies = {file.relative_to(photos / "sorted").as_posix() for file in photos.glob("sorted/*/*")}
    assert copies == {"red/010.png", "red/010 (2).png", "blue/2.png", "green/-a7.png"}
    assert all(file.exists() for file in before)
    assert (photos / "sorted/blue/2.png").read_bytes() == (photos / "2.png").read_bytes()
    hostile = save_tiny("vit", tmp_path / "hostile", labels=["../../up", "../../out"])
    cli("predict", hostile, photos / "2.png", "--sort-into", tmp_path / "safe")
    assert len(list(tmp_path.glob("safe/*/2.png"))) == 1


@pytest.mark.parametrize(
    ("sample", "more", "expected"),
    [
        ("Id,Kind\n2,x\n-a7,x\n010,x", [], "Id,Kind 2,blue -a7,green 010,red"),
        ("kind;image\n;010.png\n;2.png", [], "kind,image red,010.png blue,2.png"),
        ("id,Red,blue\n10,0,0\n2,0,0", [], "id,Red,blue 10,1,0 2,0,1"),
        ("id,target\n2,0.5\n010,0.5", ["--kaggle", "red"], "id,target 2,0 010,1"),
    ],
)
def test_a_submission_follows_the_sample(sample, more, expected, cli, trained, photos, tmp_path):
    (tmp_path / "sample.csv").write_text(sample)
    done = cli("predict", trained, photos, "--like", tmp_path / "sample.csv", *more)
    rounded = re.sub(r"\d\.\d+(e-\d+)?", lambda number: str(round(float(number[0]))), done.out)
    assert (done.status, rounded.split()) == (0, expected.split())


@pytest.mark.parametrize(
    ("sample", "cause"),
    [
        ("id,label\n3,x", "no input is called"),
        ("id,red,pink\n2,0,0", "pink"),
        ("id,p\n2,0.5", "--kaggle"),
    ],
)
def test_a_sample_that_cannot_be_followed_is_refused(sample, cause, cli, trained, photos, tmp_path):
    (tmp_path / "sample.csv").write_text(sample)
    done = cli("predict", trained, photos, "--like", tmp_path / "sample.csv")
    assert done.status == 1 and cause in done.err and not done.out


@pytest.mark.parametrize("has_head", [True, False])
def test_embeddings_are_the_pooled_output(has_head, cli, trained, photos, tmp_path):
    model = trained
    if not has_head:
        stock_checkpoint("dinov2", model := tmp_path / "stock", AutoModel)
    write_files(photos, [("3.png", b"")])
    done = cli("embed", model, photos, "--out", tmp_path / "e.parquet", "--dtype", "float32")
    table = pd.read_parquet(tmp_path / "e.parquet")
    assert (done.status, list(table), len(table)) == (1, ["file", "embedding"], 3)
    classifier = Classifier.from_pretrained(model, dtype="float32")
    pixels = torch.stack([classifier.preprocessing.load(file) for file in table.file])
    pooled = AutoModel.from_pretrained(model)(
        classifier.preprocessing.normalize(pixels)
    ).pooler_output
    for ours in (np.stack(table.embedding), classifier.embed(list(table.file))):
        assert ours == pytest.approx(pooled.detach().numpy(), abs=1e-4)


def test_an_explanation_shows_itself_in_a_notebook(tmp_path):
    model = save_tiny("vit", tmp_path / "m", labels=["<b>", "<i>"])
    explanation = Classifier.from_pretrained(model).explain(picture(), 0)
    assert "&lt;b&gt;" in explanation._repr_html_() and "data:image/" in explanation._repr_html_()
    assert Image.open(io.BytesIO(explanation._repr_png_())).size == (40, 36)
