import copy
import json
import pickle

import pytest
import torch
from helpers import DESIGNS, python, tiny_model
from torch.nn.attention import SDPBackend, sdpa_kernel

from hf_vit.models import ARCHITECTURES, attend, fast
from hf_vit.models.base import Request
from hf_vit.models.config import LAST_BLOCK, Part
from hf_vit.models.layers import Grid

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
@pytest.mark.parametrize(
    "change", ["in place", "through data", "pruned", "loaded", "optimizer", "cast"]
)
def test_no_answer_comes_from_stale_weights(architecture, change):
    model, x = tiny_model(architecture), pixels(2, 3, 48, 32)
    model.requires_grad_(change == "optimizer")
    with torch.no_grad():
        before = model(x).logits
    if change == "optimizer":
        model(x).logits.square().sum().backward()
        torch.optim.AdamW(model.parameters(), 0.05, fused=True).step()
    elif change == "loaded":
        model.load_state_dict({name: 1.3 * t for name, t in model.state_dict().items()})
    elif change == "pruned":
        for name, parameter in model.named_parameters():
            if name.endswith("fc1.weight"):
                parameter.data[1, 1:] = 0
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


@every_architecture
def test_an_owner_packs_frozen_weights_once(architecture):
    model, x, kept = tiny_model(architecture).requires_grad_(False), pixels(2, 3, 48, 32), {}
    with fast.frozen_weights(kept):
        model(x)
        first = {owner: dict(derived) for owner, derived in kept.items()}
        torch.testing.assert_close(model(x).logits, plainly(model, x))
    assert first or not fast._ONEDNN
    assert all(kept[owner][key] is value for owner in first for key, value in first[owner].items())


WITHOUT_PRIVATE_NAMES = """
import json, sys, types, torch, transformers.modeling_utils

class Without(types.ModuleType):
    "torch as the shipped code sees it: every private name is gone."
    def __init__(self, inner):
        self.inner = inner
    def __getattr__(self, name):
        if name.startswith("_") and not name.startswith("__"):
            raise AttributeError(name)
        value = getattr(self.inner, name)
        return Without(value) if isinstance(value, types.ModuleType) else value

import builtins
plain_import = builtins.__import__
def importing(name, scope=None, *rest, **options):
    module = plain_import(name, scope, *rest, **options)
    is_shipped = (scope or {}).get("__name__", "").startswith("transformers_modules")
    return Without(module) if is_shipped and name.startswith("torch") else module
builtins.__import__ = importing
sys.modules["hf_vit"] = None

x = torch.randn(2, 3, 48, 32, generator=torch.Generator().manual_seed(1))
auto = transformers.AutoModelForImageClassification
with torch.no_grad():
    models = [auto.from_pretrained(folder, trust_remote_code=True) for folder in sys.argv[1:]]
    assert isinstance(sys.modules[type(models[0]).__module__].torch, Without)
    print(json.dumps([model(x).logits.tolist() for model in models]))
"""


def test_shipped_code_answers_alike_without_any_private_name(tiny, tmp_path):
    done = python(
        "-c", WITHOUT_PRIVATE_NAMES, *tiny.values(), env={"HF_MODULES_CACHE": str(tmp_path)}
    )
    for design, logits in zip(tiny, json.loads(done.stdout), strict=True):
        expected = plainly(tiny_model(design), pixels(2, 3, 48, 32))
        torch.testing.assert_close(torch.tensor(logits), expected)


@pytest.mark.parametrize(
    "gone", [fast._LINEAR, fast._PACK, "_softmax_backward_data", "_forward_hooks"]
)
@pytest.mark.parametrize("stand_in", [None, "changed"])
def test_each_private_name_can_go_or_change(gone, stand_in, monkeypatch):
    private = fast.private
    is_kernel = gone in (fast._LINEAR, fast._PACK)
    other = (lambda x, *_: 2 * x) if stand_in and is_kernel else None
    for module in (fast, attend):
        monkeypatch.setattr(module, "private", lambda n, *o: other if n == gone else private(n, *o))
    model, x = tiny_model("vit").requires_grad_(False), pixels(2, 3, 32, 32)
    with fast.frozen_weights({}):
        torch.testing.assert_close(model(x).logits, plainly(model, x))
    test_sliced_attention_equals_the_fused_kernel(50, monkeypatch)


@pytest.mark.parametrize(
    ("classes", "problem_type", "labels"),
    [
        (1, None, [2.5, -1.0]),
        (2, "regression", [[2.5, 0.0], [1.0, 3.0]]),
        (3, None, [2, -100]),
        (3, None, [[1.0, 0.0, 1.0], [0.0, 0.0, 1.0]]),
        (1, "multi_label_classification", [[1.0], [0.0]]),
    ],
)
def test_the_loss_follows_transformers(classes, problem_type, labels):
    from transformers.loss.loss_utils import ForSequenceClassificationLoss

    model = tiny_model("vit", labels="abc"[:classes], problem_type=problem_type)
    output = model(pixels(2, 3, 32, 32), labels=torch.tensor(labels))
    expected = ForSequenceClassificationLoss(torch.tensor(labels), output.logits, model.config)
    torch.testing.assert_close(output.loss, expected)


def test_any_read_out_comes_from_one_pass():
    x, own = pixels(2, 3, 32, 32), {"pooling": "class+mean", "extra_pooled_blocks": [0]}
    encoder, parts = tiny_model("vit").encoder, [Part(0, "mean"), Part(LAST_BLOCK, "class")]
    fuller = type(encoder)(type(encoder.config).from_dict(encoder.config.to_dict() | own)).eval()
    fuller.load_state_dict(encoder.state_dict())
    found = encoder.encode(x, Request(parts)).parts
    torch.testing.assert_close(torch.cat([*found.values()], 1), fuller(x).pooler_output[:, 16:48])


def test_registers_are_neither_class_nor_patch_tokens():
    tokens = Grid(1, 2, 8, class_tokens=1, registers=3).split(torch.arange(6)[None])
    assert [each[0].tolist() for each in tokens] == [[0], [1, 2, 3], [4, 5]]
