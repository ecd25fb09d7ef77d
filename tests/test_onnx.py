import json
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from helpers import COLOURS, DESIGNS, ROOT, picture, python, save_tiny, tiny_model
from onnxruntime import InferenceSession

from hf_vit import Classifier
from hf_vit.data.preprocess import Preprocessing
from hf_vit.heads.task import MULTI_LABEL
from hf_vit.inference.optimized.cascade import Form, Stage
from hf_vit.inference.optimized.int8 import Quantization
from hf_vit.inference.optimized.stored import Plan, Student, save_plan

PICTURES = [
    *(picture(colour, 3, (40, 36)) for colour in COLOURS.values()),
    *(picture((20 * n, 55, 230 - 20 * n), n, (30 + 9 * n, 90 - 7 * n)) for n in range(12)),
    picture((255, 255, 255)),
]


OLDEST_RUNTIME = Path(sys.prefix, "oldest-runtime")  # which .ci/run installs
ONE_PICTURE = """
import sys, numpy, onnxruntime
image = numpy.arange(6000, dtype="uint8").reshape(40, 50, 3)
[scores, _] = onnxruntime.InferenceSession(sys.argv[1]).run(None, {"image": image})
print(onnxruntime.__version__, *scores)
"""


def run_on_the_oldest_runtime(out):
    if OLDEST_RUNTIME.exists():
        old, new = (
            python("-c", ONE_PICTURE, out / "classifier.onnx", env=env).stdout.split()
            for env in ({"PYTHONPATH": str(OLDEST_RUNTIME)}, {})
        )
        assert old[0].startswith("1.22.")
        assert np.float32(old[1:]) == pytest.approx(np.float32(new[1:]), abs=0.01)


def exported(cli, model, out, *flags):
    done = cli("export", model, "--out", out, *flags)
    assert done.status == 0, done.err
    for file in out.glob("*.onnx"):
        onnx.checker.check_model(file)
        assert str(ROOT).encode() not in file.read_bytes()
    return Classifier.from_pretrained(model, device="cpu", dtype="float32")


def check_classifier(out, classifier, tolerance):
    """Returns the verdicts."""
    session, answers = InferenceSession(out / "classifier.onnx"), classifier.answers(PICTURES)
    assert json.loads(session.get_modelmeta().custom_metadata_map["labels"]) == classifier.labels
    for each, answer in zip(PICTURES, answers, strict=True):
        probabilities, verdict = session.run(None, {"image": np.asarray(each)})
        assert probabilities == pytest.approx(answer.probabilities, abs=tolerance)
        assert verdict.item() == (answer.verdict or "")
    return {answer.verdict for answer in answers}


@pytest.mark.parametrize("design", DESIGNS)
def test_onnx_matches_at_any_batch(design, cli, tiny, tmp_path):
    classifier, x = exported(cli, tiny[design], tmp_path), torch.randn(5, 3, 32, 32)
    [logits] = InferenceSession(tmp_path / "model.onnx").run(None, {"pixel_values": x.numpy()})
    assert logits == pytest.approx(classifier.model(x).logits.numpy(), abs=1e-4)
    assert json.loads((tmp_path / "labels.json").read_text())["labels"] == list(COLOURS)
    check_classifier(tmp_path, classifier, 0.01)


def test_one_file_gives_the_verdict(cli, trained, tmp_path):
    classifier = exported(cli, trained, tmp_path)
    assert {"sure", "unknown"} <= check_classifier(tmp_path, classifier, 0.02)


def test_a_cropping_multi_label_model_in_int8(cli, tmp_path):
    cropping = Preprocessing((32, 32), resize=37, resample="bilinear")
    config = {"problem_type": MULTI_LABEL.problem_type, "hidden_size": 96}
    model = save_tiny("vit", tmp_path / "m", cropping, **config)
    check_classifier(tmp_path / "out", exported(cli, model, tmp_path / "out", "--int8"), 0.03)
    run_on_the_oldest_runtime(tmp_path / "out")
    size = (tmp_path / "out/classifier.onnx").stat().st_size
    assert size < 0.5 * (model / "model.safetensors").stat().st_size


def test_a_cascade_is_exported_whole(cli, tmp_path):
    model = save_tiny("vit", tmp_path / "m", num_hidden_layers=4, hidden_size=64)
    plain = Classifier.from_pretrained(model, device="cpu", dtype="float32")
    head, pupil = plain.model.head, tiny_model("pooled").requires_grad_(False)
    stages = [
        Stage(Form((16, 16), student=True), pupil.head.weight, pupil.head.bias),
        Stage(Form((24, 24), merging=0.3), -head.weight, head.bias),
        Stage(Form((32, 32)), head.weight, head.bias),
    ]
    plan = Plan(stages, Quantization({}), Student(pupil.encoder, Quantization({})))
    cascade = plan.cascade(plain.loaded, plain.runtime)
    pixels = waiting = torch.stack([plain.preprocessing.fit(each) for each in PICTURES])
    for index, stage in enumerate(stages[:2]):  # Each answers some, with a clear gap to the rest.
        margins, order = plain.task.margins(cascade(waiting, index).logits).sort()
        cut = 3 + int(margins[2:-2].diff().argmax())
        stage.margin, waiting = margins[cut - 1 : cut + 1].mean().item(), waiting[order[:cut]]
    save_plan(model, plain.model, plan, {})
    classifier = exported(cli, model, tmp_path / "out")
    check_classifier(tmp_path / "out", classifier, 0.02)
    run_on_the_oldest_runtime(tmp_path / "out")
    inputs = {"pixel_values": plain.preprocessing.normalize(pixels).numpy()}
    [logits] = InferenceSession(tmp_path / "out/model.onnx").run(None, inputs)
    assert logits == pytest.approx(classifier.logits(pixels).numpy(), abs=0.05)
    size = (tmp_path / "out/model.onnx").stat().st_size  # Two stages share their weights.
    assert size < 1.5 * (model / "model.safetensors").stat().st_size


def test_a_released_optimized_form_exports(cli, tmp_path):
    model = shutil.copytree(ROOT / "tests/released/v1/optimized", tmp_path / "m")
    check_classifier(tmp_path / "out", exported(cli, model, tmp_path / "out"), 0.06)


def test_a_missing_extra_is_named(cli, trained, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert ".[onnx]" in cli("export", trained, "--out", tmp_path).err
