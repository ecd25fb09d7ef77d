from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers import COLOURS, DESIGNS, encoded, picture, save_tiny, tiny_model
from PIL import Image

from hf_vit import Classifier, HfVitError, finetune
from hf_vit.data.preprocess import Preprocessing
from hf_vit.inference.explain import attention
from hf_vit.inference.explain.explainer import METHODS
from hf_vit.inference.explain.linearized import Linearized
from hf_vit.models import attend

every_architecture = pytest.mark.parametrize("architecture", DESIGNS)


@every_architecture
@pytest.mark.parametrize("method", METHODS)
def test_maps_fit_the_upright_picture_and_its_crop(architecture, method, tmp_path):
    folder = save_tiny(architecture, tmp_path / "m", Preprocessing((32, 32), resize=32))
    exif = Image.Exif()
    exif[0x0112] = 6
    photo = encoded(picture(size=(900, 300)), "JPEG", exif=exif)
    explanation = Classifier.from_pretrained(folder).explain(photo, method=method)
    heatmap = explanation.heatmap
    assert heatmap.shape == (900, 300) and explanation.overlay().size == (300, 900)
    assert heatmap.min() == heatmap[:300].max() == heatmap[600:].max() < heatmap[300:600].mean()


@every_architecture
def test_evidence_lies_on_its_own_class(architecture, tiny, colours, tmp_path):
    out = finetune(colours, tmp_path / "m", model=tiny[architecture], effort="fast", image_size=32)
    both = picture(COLOURS["red"], size=(120, 50))
    both.paste(picture(COLOURS["blue"], size=(60, 50)))
    classifier = Classifier.from_pretrained(out)
    blue, red = (classifier.explain(both, label).heatmap for label in ("blue", 2))
    assert blue[:, :60].mean() > blue[:, 60:].mean() and red[:, :60].mean() < red[:, 60:].mean()


@every_architecture
def test_linearized_contributions_add_up_to_the_score(architecture):
    model = tiny_model(architecture).requires_grad_(False)
    for name, parameter in model.named_parameters():
        if name.endswith(".bias"):
            parameter.zero_()
    x = torch.randn(1, 3, 32, 32)
    with Linearized():
        output = model(x, output_hidden_states=True, gradients_from=0)
    torch.testing.assert_close(output.logits, model(x).logits)
    [gradient] = torch.autograd.grad(output.logits[0, 1], output.hidden_states[1])
    assert (gradient * output.hidden_states[1]).sum().item() == pytest.approx(
        output.logits[0, 1].item(), abs=1e-4
    )


@pytest.mark.parametrize("unknown", [torch.nn.Mish(), torch.nn.Sigmoid(), torch.nn.RMSNorm(16)])
def test_an_unknown_non_linearity_is_refused(unknown, tiny):
    classifier = Classifier.from_pretrained(tiny["vit"], dtype="float32", device="cpu")
    classifier.model.encoder.blocks[1].norm2 = unknown
    with pytest.raises(HfVitError, match="cannot be traced through"):
        classifier.explain(picture())
    assert classifier.explain(picture(), method="rollout").cells.shape == (4, 4)


def test_rollout_is_the_product_of_the_attention_matrices():
    model, x = tiny_model("vit"), torch.randn(1, 3, 32, 32)
    first, second = (
        (each[0].mean(0) + torch.eye(17)) / 2
        for each in model(x, output_attentions=True).attentions
    )
    torch.testing.assert_close(attention.rollout(model, x)[1], (second @ first)[0].detach())


@every_architecture
def test_rollout_loses_no_attention(architecture):
    assert attention.rollout(tiny_model(architecture), torch.randn(1, 3, 32, 64))[
        1
    ].sum() == pytest.approx(1)


@pytest.mark.parametrize(("block", "rows", "columns"), [(0, (0, 4), (4, 8)), (1, (0, 2), (2, 6))])
def test_a_swin_patch_looks_only_within_its_window(block, rows, columns, tiny):
    classifier = Classifier.from_pretrained(tiny["swin"])
    cells = classifier.explain(
        picture(size=(80, 160)), method="attention", block=block, head=0, point=(45, 25)
    ).cells
    window = np.zeros((8, 8), bool)
    window[slice(*rows), slice(*columns)] = True
    assert ((cells > 0) == window).all()


def test_explaining_is_safe_in_threads_and_leaves_nothing(trained):
    with torch.inference_mode():
        classifier = Classifier.from_pretrained(trained)
    jobs = [(picture(seed=n), n % 3) for n in range(12)]
    expected = [classifier.explain(*job).heatmap for job in jobs]

    def explain(job):
        with torch.inference_mode() if job[1] else torch.no_grad():
            classifier.probabilities(job[0])
            return classifier.explain(*job).heatmap

    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_allclose(list(pool.map(explain, jobs)), expected, atol=1e-5)
    assert all(parameter.grad is None for parameter in classifier.model.parameters())
    assert not any(
        each._forward_hooks or each._backward_hooks for each in classifier.model.modules()
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"label": "pink"}, "no class 'pink'"),
        ({"label": 3}, "no class 3"),
        ({"method": "magic"}, "Unknown method"),
        ({"method": "attention", "block": 2}, "no block 2"),
        ({"method": "attention", "head": 2}, "no head 2"),
        ({"method": "attention", "point": (500, 1)}, "outside"),
    ],
)
def test_wrong_arguments_are_named(options, cause, trained):
    with pytest.raises(HfVitError, match=cause):
        Classifier.from_pretrained(trained).explain(picture(), **options)


def test_the_command_writes_one_overlay_for_each_image(cli, trained, colours, tmp_path):
    same_names = [colours / "test" / name / "0.png" for name in ("red", "blue")]
    assert cli("explain", trained, *same_names, "--out", tmp_path / "maps").status == 0
    assert [Image.open(file).size for file in (tmp_path / "maps").iterdir()] == [(40, 36)] * 2
    assert (
        "is an input"
        in cli("explain", trained, same_names[0], "--out", same_names[0], "--overwrite").err
    )


@pytest.mark.parametrize("design", ["vit", "swin", "linformer"])
@pytest.mark.parametrize("short", [1, 10**6])
def test_every_way_to_attend_gives_the_same_evidence(design, short, tiny, monkeypatch):
    monkeypatch.setattr(attend, "CPU_HAS_BF16", True)
    monkeypatch.setattr(attend, "_SHORT", short)
    exact, ours = (
        Classifier.from_pretrained(tiny[design], device="cpu", dtype=dtype)
        .explain(picture(), 1)
        .cells
        for dtype in ("float32", "bfloat16")
    )
    assert np.abs(ours - exact).max() <= 0.1 * np.abs(exact).max()
