import pytest
import torch
from helpers import flags, metrics, tiny_model

from hf_vit import finetune
from hf_vit.data.preprocess import Preprocessing
from hf_vit.train.distill import untrained_linformer
from hf_vit.weights.load import DEFAULT_BASES, Loaded, load_model
from hf_vit.weights.save import save_model


def test_distillation_brings_a_linformer_closer_to_its_vit(cli, tiny, colours, tmp_path):
    teacher = load_model(tiny["vit"])
    for block in teacher.encoder.blocks:
        block.attn.qkv.weight.data *= 10  # Even attention would lose nothing to pooling.
    save_model(teacher, tmp_path / "vit")
    pixels = torch.stack([teacher.preprocessing.load(file) for file in colours.glob("test/*/*")])
    pixels, distances = teacher.preprocessing.normalize(pixels), []
    both = pixels, torch.nn.functional.interpolate(pixels, scale_factor=2, mode="bicubic")
    for steps in (0, 40):
        command = flags(to="linformer", data=colours, k=2, steps=steps, out=tmp_path / str(steps))
        assert cli("convert", tmp_path / "vit", *command).status == 0
        student = load_model(tmp_path / str(steps))
        distances.append(
            torch.stack([(student.encoder(x)[0] - teacher.encoder(x)[0]).norm() for x in both])
        )
    assert student.model.config.k == 2 and (distances[1] < 0.95 * distances[0]).all()


@pytest.mark.parametrize("side", [32, 56, 112, 128])
def test_a_new_linformer_counts_each_token_once_in_a_third_of_the_keys(side):
    vit = Loaded(tiny_model("vit"), Preprocessing((side, side)))
    for projection in untrained_linformer(vit).encoder.projections:
        counted = projection.bias[0].exp() @ projection.weight[0, 0]
        torch.testing.assert_close(counted, torch.ones(1 + (side // 8) ** 2))
        assert 3 * projection.bias.shape[1] <= len(counted)


def test_a_conversion_starts_as_its_vit_at_the_models_own_size(cli, tiny, colours, tmp_path):
    cli("convert", tiny["vit"], *flags(to="linformer", data=colours, steps=0, out=tmp_path / "m"))
    teacher, student = load_model(tiny["vit"]), load_model(tmp_path / "m")
    pixels = torch.randn(2, 3, *teacher.preprocessing.size)
    ours, theirs = (each.model(pixels).logits for each in (student, teacher))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def test_train_turns_the_default_vit_into_a_linformer(tiny, colours, tmp_path, monkeypatch):
    monkeypatch.setitem(DEFAULT_BASES, "linformer", str(tiny["vit"]))
    out = finetune(colours, tmp_path / "m", model="linformer", effort="fast", distill_steps=3)
    assert (load_model(out).model.config.k, metrics(out)["accuracy"]) == (5, 1)


def test_only_a_vit_converts(cli, tiny, colours, tmp_path):
    done = cli("convert", tiny["swin"], *flags(to="linformer", data=colours, out=tmp_path))
    assert "Only a ViT" in done.err
