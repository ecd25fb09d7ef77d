"""Tuning on images that a head alone cannot tell apart, so that each stage has to do its part."""

import numpy as np
import pytest
import torch
from helpers import changed, metrics, save_tiny, weights
from PIL import Image
from safetensors.torch import save_file

from hf_vit import finetune
from hf_vit.train import stages
from hf_vit.train.recipe import resolve

TUNING = {"tuned_share": 1, "lr": 0.01, "epochs": 6, "batch_size": 16, "dtype": "float32"}
TUNING |= {"min_crop": 1, "flips": "none", "colour_jitter": 0, "layer_decay": 1, "device": "cpu"}


@pytest.fixture(scope="module")
def stripes(tmp_path_factory):
    """Upright and level stripes of the same brightness."""
    root, chance = tmp_path_factory.mktemp("stripes"), np.random.default_rng(0)
    for split, count in (("train", 60), ("test", 30)):
        for name in ("level", "upright"):
            (root / split / name).mkdir(parents=True)
            for n in range(count):
                pattern = np.tile([[50], [-50]], (16, 32))
                levels = chance.normal(128, 20, (32, 32)) + (
                    pattern if name == "level" else pattern.T
                )
                Image.fromarray(levels.clip(0, 255).astype(np.uint8)).save(
                    root / split / name / f"{n}.png"
                )
    return root


@pytest.fixture(scope="module")
def blind(tmp_path_factory):
    """A base that sees only the mean of each patch."""
    folder = save_tiny("vit", tmp_path_factory.mktemp("blind") / "base")
    tensors = {name: tensor.clone() for name, tensor in weights(folder).items()}
    filters = tensors["encoder.patch_embed.proj.weight"]
    filters[:] = filters.mean((2, 3), keepdim=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture
def train(stripes, blind, tmp_path):
    return lambda name, **options: finetune(stripes, tmp_path / name, model=blind, **options)


@pytest.mark.parametrize("effort", ["balanced", "full"])
def test_tuning_learns_what_the_head_cannot(effort, train):
    assert metrics(train("head", effort="fast", image_size=32))["accuracy"] < 0.7
    assert metrics(train("tuned", effort=effort, **TUNING))["accuracy"] == 1


def test_tuning_that_does_harm_is_rejected(blind, tiny, colours, tmp_path, monkeypatch):
    def ruin(run):
        for parameter in run.tuned.model.encoder.norm.parameters():
            parameter.detach().zero_()

    monkeypatch.setitem(stages.STAGES, "blend", ruin)
    chosen = "probe,tune,blend,refit,keep-better"
    out = finetune(colours, tmp_path / "m", model=tiny["vit"], stages=chosen, epochs=1)
    assert not changed(tiny["vit"], out) and metrics(out)["accuracy"] == 1


def test_blending_keeps_seven_tenths_of_the_change(train, blind):
    base, quick = weights(blind), TUNING | {"epochs": 1, "change_kept": 0.7}
    whole = weights(train("whole", stages="probe,tune,refit", **quick))
    blended = weights(train("blended", stages="probe,tune,blend,refit", **quick))
    for name in (name for name in base if "head" not in name):
        assert not whole[name].equal(base[name])
        torch.testing.assert_close(blended[name] - base[name], 0.7 * (whole[name] - base[name]))


def test_lower_blocks_learn_more_slowly(train, blind):
    """Adam's first step moves a weight by its learning rate."""
    one_step = {"max_steps": 1, "warmup_steps": 0, "weight_decay": 0, "layer_decay": 0.5}
    one_step["starting_head"] = 0.5  # No gradient passes through a head of zeros.
    base, tuned = weights(blind), weights(train("m", stages="probe,tune", **TUNING | one_step))
    names = ["patch_embed.proj", "blocks.0.mlp.fc1", "blocks.1.mlp.fc1"]
    steps = [(tuned[key] - base[key]).abs().max() for key in (f"encoder.{n}.weight" for n in names)]
    assert steps == pytest.approx([0.0025, 0.005, 0.01], rel=0.02)


def test_typing_a_value_changes_nothing(tiny, colours, tmp_path):
    typed = {"tuned_share": 1, "weight_decay": 0.05, "flips": "auto", "step_limit": 5000}
    assert resolve(None, typed, "vit") == resolve(None, {}, "vit")
    assert resolve(None, {"stages": "probe"}, "vit").stages == ("probe",)
    out = finetune(colours, tmp_path / "m", model=tiny["vit"], report_to="none", **typed)
    assert not changed(tiny["vit"], out) and "frozen" in metrics(out)["training"]["trained"]


def test_the_step_limit_shortens_tuning(train):
    out = train("m", stages="probe,tune", step_limit=3, **TUNING)
    assert metrics(out)["training"]["epochs"] < 0.6
