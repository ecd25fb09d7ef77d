"""A run's trial of larger bases and larger pictures."""

import numpy as np
import pytest
from helpers import metrics, save_tiny, weights
from PIL import Image
from safetensors.torch import save_file

from hf_vit import finetune
from hf_vit.train import trial
from hf_vit.weights import load

ONE_STEP = {"effort": "full", "max_steps": 1, "flips": "none", "device": "cpu"}


def tinted(root, side=32, patterns=((25, 0, 0), (0, 25, 0))):
    chance = np.random.default_rng(0)
    for name, pattern in zip("ab", patterns, strict=True):
        (root / name).mkdir(parents=True)
        for number in range(40):
            levels = chance.normal(128, 20, (side, side, 3)) + pattern
            Image.fromarray(levels.clip(0, 255).astype(np.uint8)).save(
                root / name / f"{number}.png"
            )
    return root


def colour_blind(folder):
    tensors = {name: tensor.clone() for name, tensor in weights(save_tiny("vit", folder)).items()}
    filters = tensors["encoder.patch_embed.proj.weight"]
    filters[:] = filters.mean(1, keepdim=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture
def width_chosen(tmp_path, monkeypatch):
    """The small base has a width of 16 and sees no colour. The larger one has 24, and does."""
    data, small = tinted(tmp_path / "data"), colour_blind(tmp_path / "small")
    larger = [tmp_path / "not-downloaded", save_tiny("vit", tmp_path / "larger", hidden_size=24)]
    monkeypatch.setitem(load.DEFAULT_BASES, "vit", str(small))
    monkeypatch.setattr(trial, "LARGER_BASES", {str(folder): "1 MB" for folder in larger})

    def train(**options):
        out = finetune(data, tmp_path / "m", overwrite=True, **ONE_STEP | options)
        return len(weights(out)["encoder.norm.weight"])

    return train


def test_a_larger_base_is_taken_when_it_is_better(width_chosen, capsys):
    assert width_chosen() == 24
    said = capsys.readouterr().err
    assert "(1 MB)" in said and "not-downloaded is not a model folder" in said


@pytest.mark.parametrize(
    "options", [{"model": "vit"}, {"trial": False}, {"effort": "balanced"}, {"minutes": 100}]
)
def test_the_small_base_stays_where_no_trial_is_wanted(options, width_chosen):
    assert width_chosen(**options) == 16


def test_nothing_is_downloaded_when_the_small_base_is_enough(
    width_chosen, tiny, monkeypatch, capsys
):
    monkeypatch.setitem(load.DEFAULT_BASES, "vit", str(tiny["vit"]))
    assert width_chosen() == 16 and "Trying" not in capsys.readouterr().err


def test_a_trial_sees_no_validation_image(width_chosen, monkeypatch):
    splits, features_of = set(), trial.features_of

    def watched(job, encoder, preprocessing, examples):
        splits.update(example.split for example in examples)
        return features_of(job, encoder, preprocessing, examples)

    monkeypatch.setattr(trial, "features_of", watched)
    width_chosen()
    assert splits == {"train"}


@pytest.mark.parametrize(("contrast", "side"), [(6, 48), (0, 32)])
def test_pictures_grow_only_for_detail_that_tells(contrast, side, tiny, tmp_path):
    """A chequer of single pixels, which shrinking wipes out."""
    chequer = contrast * np.where(np.indices((48, 48)).sum(0) % 2, 1, -1)[..., None]
    data = tinted(tmp_path / "data", 48, (chequer, -chequer))
    out = finetune(data, tmp_path / "m", model=tiny["vit"], **ONE_STEP)
    assert metrics(out)["training"]["image_size"] == side
