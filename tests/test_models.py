import copy
import pickle

import pytest
import torch
from helpers import DESIGNS, tiny_model
from torch.nn.attention import SDPBackend, sdpa_kernel

from hf_vit.models import ARCHITECTURES, attend, fast

every_architecture = pytest.mark.parametrize("architecture", DESIGNS)


@pytest.fixture(autouse=True)
def onednn(monkeypatch):
    """Here its path is tested even on a processor where it would not pay."""
    monkeypatch.setattr(
        fast, "_ONEDNN", fast._ONEDNN or "AVX" in torch.backends.cpu.get_cpu_capability()
    )


def pixels(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(1))


def plainly(model, x):
    """The logits with no fast path: fp64 has none."""
    return copy.deepcopy(model).double()(x.double()).logits.detach().float()


@pytest.mark.parametrize(
    ("architecture", "preset", "low", "high"),
    [
        ("vit", "Ti", 5.5, 6),
        ("vit", "S", 21.5, 22.5),
        ("vit", "B", 86, 87),
        ("vit", "L", 304, 307),
        ("vit", "H", 631.5, 632.5),
        ("swin", "T", 27.5, 28.5),
        ("swin", "S", 49.5, 50.5),
        ("swin", "B", 87.5, 88.5),
        ("swin", "L", 196.5, 197.5),
    ],
)
def test_presets_have_the_papers_sizes(architecture, preset, low, high):
    kind = ARCHITECTURES[architecture]
    with torch.device("meta"):
        model = kind(kind.config_class.from_preset(preset, num_labels=1000))
    assert low <= model.num_parameters() / 1e6 <= high


@every_architecture
@pytest.mark.parametrize("size", [(32, 32), (45, 70), (3, 5), (16, 100)])
def test_any_size_gives_real_attentions_and_states(architecture, size):
    model, x = tiny_model(architecture), pixels(2, 3, *size)
    output = model(x, output_attentions=True, output_hidden_states=True)
    grids = model.encoder.grids(*size)
    assert [state.shape[1] for state in output.hidden_states[1:]] == [g.tokens for g in grids]
    assert len(output.attentions) == len(grids)
    for weights in output.attentions:
        torch.testing.assert_close(weights.sum(-1), torch.ones(weights.shape[:-1]))
    with torch.no_grad(), sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        torch.testing.assert_close(model(x).logits, output.logits)
        assert model.encoder(x).last_hidden_state.shape[1] == grids[-1].tokens


@pytest.mark.parametrize(
    ("sharing", "matrices"), [("none", 8), ("headwise", 4), ("key-value", 2), ("layerwise", 1)]
)
def test_linformer_shares_its_projections(sharing, matrices):
    model = tiny_model("linformer", sharing=sharing)
    assert sum(each.weight.numel() for each in model.encoder.projections) == matrices * 5 * 17
    assert model(pixels(1, 3, 64, 96), output_attentions=True).attentions[1].shape == (1, 2, 97, 5)


def test_linformer_with_identity_projections_is_the_vit():
    vit, linformer = tiny_model("vit"), tiny_model("linformer", k=17)
    linformer.load_state_dict(vit.state_dict(), strict=False)
    for projection in linformer.encoder.projections:
        projection.weight.data[:], projection.bias.data[:] = torch.eye(17), 0
    x = pixels(2, 3, 32, 32)
    torch.testing.assert_close(linformer(x).logits, vit(x).logits)


@pytest.mark.parametrize("shift", [True, False])
def test_only_shifted_windows_reach_their_neighbours(shift):
    x = pixels(1, 3, 32, 32).requires_grad_()
    states = tiny_model("swin", shift_windows=shift)(x, output_hidden_states=True).hidden_states
    states[2][0, 3 * 8 + 3].square().sum().backward()  # the first window's inner corner
    assert bool(x.grad[..., 16:, 16:].any()) == shift


def test_a_shrunk_swin_is_one_with_smaller_windows():
    encoder, x = tiny_model("swin").encoder, pixels(1, 3, 24, 24)
    with torch.no_grad():
        sides = [
            each(x, output_attentions=True).attentions[0].shape
            for each in (encoder, encoder.shrunk(0.75), encoder)
        ]
    assert sides == [(4, 1, 16, 16), (4, 1, 9, 9), (4, 1, 16, 16)]


def test_sincos_positions_tell_places_apart():
    model, x = tiny_model("vit", positions="sincos", pooling="mean"), pixels(1, 3, 32, 48)
    assert model.encoder.pos_embed is None
    assert not torch.allclose(model(x).logits, model(x.roll(8, -1)).logits, atol=1e-4)


@pytest.mark.parametrize("field", ["dropout", "attention_dropout", "drop_path_rate"])
def test_dropout_acts_only_in_training(field):
    model, x = tiny_model("vit", **{field: 0.5}), pixels(8, 3, 32, 32)
    torch.testing.assert_close(model(x).logits, tiny_model("vit")(x).logits)
    assert not torch.allclose(model.train()(x).logits, model(x).logits)


@every_architecture
def test_gradients_match_the_plain_path_and_reach_every_weight(architecture):
    model, x = tiny_model(architecture).train(), pixels(3, 3, 40, 32)
    exact = copy.deepcopy(model).double()
    with torch.inference_mode():
        model(x)  # fills the caches
    model.gradient_checkpointing_enable()
    for each, inputs in ((model, x), (exact, x.double())):
        each(inputs, labels=torch.arange(3)).loss.backward()
    for ours, theirs in zip(model.parameters(), exact.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad.float(), atol=1e-5, rtol=1e-3)


@every_architecture
@pytest.mark.parametrize("change", ["in place", "through data", "loaded", "optimizer", "cast"])
def test_caches_follow_the_weights(architecture, change):
    model, x = tiny_model(architecture), pixels(2, 3, 48, 32)
    with torch.no_grad():
        before = model(x).logits
    if change == "optimizer":
        model(x).logits.square().sum().backward()
        torch.optim.AdamW(model.parameters(), 0.05, fused=True).step()
    elif change == "loaded":
        model.load_state_dict({name: 1.3 * t for name, t in model.state_dict().items()})
    elif change == "cast":
        model.bfloat16().float()
    else:
        for parameter in model.parameters():
            (parameter.data if change == "through data" else parameter.detach()).mul_(1.3)
    with torch.no_grad():
        after = model(x).logits
    assert not torch.allclose(before, after, atol=1e-4)
    torch.testing.assert_close(after, plainly(model, x))
    assert pickle.loads(pickle.dumps(model)).state_dict().keys() == model.state_dict().keys()


@every_architecture
def test_a_sliced_batch_equals_the_whole(architecture, monkeypatch):
    model, x = tiny_model(architecture), pixels(5, 3, 32, 32)
    monkeypatch.setattr(fast, "_SLICE_VALUES", 600)
    with torch.no_grad():
        torch.testing.assert_close(model(x).logits, plainly(model, x))


@pytest.mark.parametrize("offset", [0, 200, -200])
def test_softmax_product_survives_extreme_scores(offset):
    scores, value = (pixels(2, 5, 7) + offset).bfloat16(), pixels(2, 7, 3).bfloat16()
    expected = scores.float().softmax(-1) @ value.float()
    torch.testing.assert_close(
        attend.softmax_product(scores, value).float(), expected, atol=0.03, rtol=0
    )


@pytest.mark.parametrize("scores", [1, 50, 500, 10**6])
def test_sliced_attention_equals_the_fused_kernel(scores, monkeypatch):
    monkeypatch.setattr(attend, "_SLICE_SCORES", scores)
    qkv, results = pixels(3, 2, 3, 13, 4).requires_grad_(), []
    for attention in (attend.sliced_attention, torch.nn.functional.scaled_dot_product_attention):
        out = attention(*qkv)
        results.append((out, torch.autograd.grad(out.square().sum(), qkv)))
    torch.testing.assert_close(*results)


def test_hooks_on_linear_layers_still_fire():
    model, seen = tiny_model("vit"), []
    model.encoder.blocks[0].mlp.fc1.register_forward_hook(lambda *call: seen.append(call[2].min()))
    with torch.no_grad():
        model(pixels(1, 3, 32, 32))
    assert seen[0] < -0.2  # below anything that has passed GELU


@every_architecture
def test_models_compile_whole_and_export(architecture):
    model, x = tiny_model(architecture), pixels(2, 3, 48, 32)
    with torch.no_grad():
        expected = model(x).logits
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
        torch.testing.assert_close(compiled(x).logits, expected)
        torch.testing.assert_close(torch.export.export(model, (x,)).module()(x).logits, expected)


@every_architecture
def test_no_tensor_is_left_on_the_cpu(architecture):
    model = tiny_model(architecture).to("meta")
    assert model(torch.empty(2, 3, 48, 40, device="meta")).logits.shape == (2, 3)
