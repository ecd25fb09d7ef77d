"""What must hold on a GPU. Each test runs on the CPU too, so that it cannot rot unseen."""

import numpy as np
import pytest
import torch
from helpers import COLOURS, DESIGNS, DEVICES, metrics, picture

from hf_vit import Classifier, finetune
from hf_vit.inference.classifier import METHODS
from hf_vit.inference.runtime import within_memory
from hf_vit.weights.load import load_model

PHOTOS = [picture(colour, 7) for colour in COLOURS.values()]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("design", DESIGNS)
def test_answers_and_maps_match_fp32_on_the_cpu(design, dtype, device, tiny):
    exact = Classifier.from_pretrained(tiny[design], device="cpu", dtype="float32")
    placed = Classifier.from_pretrained(tiny[design], device=device, dtype=dtype)
    assert placed.probabilities(PHOTOS) == pytest.approx(exact.probabilities(PHOTOS), abs=0.02)
    for method in METHODS:
        ours, theirs = (each.explain(PHOTOS[0], 1, method).cells for each in (placed, exact))
        assert np.abs(ours - theirs).max() <= 0.15 * np.abs(theirs).max()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("muon", [False, True])
def test_mixed_precision_learns(muon, dtype, device, tiny, colours, tmp_path):
    options = {"effort": "full", "epochs": 1, "muon": muon, "device": device, "dtype": dtype}
    out = finetune(colours, tmp_path / "m", model=tiny["hybrid"], **options)
    answers = Classifier.from_pretrained(out, device=device).predict(PHOTOS)
    assert [answer[0]["label"] for answer in answers] == list(COLOURS)
    assert metrics(out)["training"].items() >= {"device": device, "precision": dtype}.items()


@pytest.mark.parametrize("design", DESIGNS)
def test_uint8_pixels_reach_the_logits_without_leaving_the_device(design, tiny):
    classifier = Classifier(load_model(tiny[design]), "meta", "bfloat16")
    logits = classifier.logits(classifier.runtime.send(torch.zeros(2, 3, 32, 32).byte()))
    assert (logits.device.type, logits.shape) == ("meta", (2, 3))


def test_a_batch_too_large_for_the_gpu_is_halved():
    def run(rows):
        if len(rows) > 2:
            raise torch.OutOfMemoryError
        return 2 * rows

    assert within_memory(run, torch.arange(7)).tolist() == list(range(0, 14, 2))
