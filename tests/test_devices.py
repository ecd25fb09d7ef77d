"""What must hold on a GPU. Each test runs on the CPU too, so that it cannot rot unseen."""

import numpy as np
import pytest
import torch
from helpers import COLOURS, DESIGNS, DEVICES, changed, metrics, picture

from hf_vit import Classifier, finetune
from hf_vit.data.augment import DRAWS, Augmentation
from hf_vit.features.runtime import within_memory
from hf_vit.heads.linear_probe import LogisticProbe
from hf_vit.heads.task import MULTI_LABEL, SINGLE_LABEL, Targets
from hf_vit.inference.explain.explainer import METHODS
from hf_vit.train.tune import Supervised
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
    assert {"encoder.blocks.0.attn.qkv.weight", "encoder.cls_token"} <= changed(tiny["hybrid"], out)


@pytest.mark.parametrize("device", ["meta", *DEVICES])
@pytest.mark.parametrize("labels", [torch.arange(9) % 3, torch.eye(3).bool().repeat(3, 1)])
def test_a_head_is_fitted_on_the_device(labels, device):
    task = MULTI_LABEL if labels.ndim == 2 else SINGLE_LABEL
    probe = LogisticProbe(torch.randn(9, 4), Targets(task, labels, torch.ones(9), 3), device)
    weights, shares = torch.randn(2, 3, 5, requires_grad=True), torch.rand(2, 9)
    loss, gradient = probe.loss_and_gradient(weights.detach().to(device), probe.chunks(shares))
    assert loss.device.type == gradient.device.type == device
    if device != "meta":
        truth = probe.targets.truth().float()
        fits = zip(probe.inputs @ weights.mT, shares, strict=True)
        mean = sum(task.loss(logits, truth, share) for logits, share in fits)
        wanted = mean * labels.numel()
        ours = loss.cpu(), gradient.cpu()
        torch.testing.assert_close(ours, (wanted, *torch.autograd.grad(wanted, weights)))


@pytest.mark.parametrize("design", DESIGNS)
def test_a_training_step_stays_on_the_device(design, tiny):
    loaded = load_model(tiny[design])
    model, pixels = loaded.model.to("meta").train(), torch.zeros(2, 3, 32, 32, device="meta").byte()
    pixels = Augmentation(0.5, "all", 0.2)(pixels, torch.rand(2, DRAWS), (24, 24))
    objective = Supervised(Targets(SINGLE_LABEL, torch.arange(2), torch.ones(2), 3), 0.1, 0.2)
    objective(model, loaded.preprocessing.normalize(pixels), torch.arange(2))[0].backward()
    assert {each.grad.device.type for each in model.parameters()} == {"meta"}


@pytest.mark.parametrize("design", DESIGNS)
def test_uint8_pixels_reach_the_logits_without_leaving_the_device(design, tiny):
    classifier = Classifier(load_model(tiny[design]), "meta", "bfloat16")
    logits = classifier.logits(classifier.runtime.send(torch.zeros(2, 3, 32, 32).byte()))
    assert (logits.device.type, logits.shape) == ("meta", (2, 3))


@pytest.mark.parametrize("design", DESIGNS)
def test_autocast_leaves_the_residual_stream_in_fp32(design, tiny):
    with torch.autocast("cpu", torch.float16):
        output = load_model(tiny[design]).model(
            torch.randn(1, 3, 32, 32), output_hidden_states=True
        )
    assert {each.dtype for each in output.hidden_states} == {torch.float32}


def test_a_batch_too_large_for_the_gpu_is_halved():
    def run(rows):
        if len(rows) > 2:
            raise torch.OutOfMemoryError
        return 2 * rows

    assert within_memory(run, torch.arange(7)).tolist() == list(range(0, 14, 2))
