"""What a run decides for itself: flips, the pictures' size, its pace and the head's start."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from helpers import COLOURS, changed, class_folders, metrics, picture, save_tiny
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

from hf_vit import Classifier, HfVitError, finetune
from hf_vit.data.preprocess import Preprocessing
from hf_vit.heads.class_names import probe_from_names
from hf_vit.heads.task import SINGLE_LABEL, Targets
from hf_vit.train import clock
from hf_vit.train.recipe import resolve
from hf_vit.train.tune import Supervised
from hf_vit.weights.load import load_model
from hf_vit.weights.text_tower import name_directions

ONE_STEP = {"stages": "probe,tune", "max_steps": 1}
RAMP = np.linspace(-40, 40, 32)[None, :, None].repeat(32, 0)  # brighter to the right
RED, GREEN = np.array([40, 0, 0]), np.array([0, 40, 0])


def patterned(root, **patterns):
    chance = np.random.default_rng(0)
    for name, pattern in patterns.items():
        (root / name).mkdir(parents=True)
        for number in range(30):
            levels = chance.normal(128, 25, (32, 32, 3)) + pattern
            Image.fromarray(levels.clip(0, 255).astype(np.uint8)).save(
                root / name / f"{number}.png"
            )
    return root


@pytest.mark.parametrize(
    ("first", "second", "flips"),
    [
        (RAMP, -RAMP, "none"),  # arrows
        (RAMP.swapaxes(0, 1) + RED, RAMP.swapaxes(0, 1) + GREEN, "mirror"),  # a sky above both
        (RAMP + RED, RAMP + GREEN, "all"),  # light from one side tells no class
        (RED, GREEN, "all"),
    ],
)
def test_no_flip_turns_one_class_into_another(first, second, flips, tiny, tmp_path):
    data = patterned(tmp_path / "data", first=first, second=second)
    out = finetune(data, tmp_path / "m", model=tiny["vit"], **ONE_STEP)
    assert metrics(out)["training"]["flips"] == flips


@pytest.mark.parametrize(
    ("images_side", "options", "side"),
    [
        (20, {}, 56),  # the fewest cells
        (70, {}, 72),
        (300, {}, 128),
        (20, {"image_size": 96}, 96),
        (20, {"stages": "probe", "max_steps": None}, 128),
    ],
)
def test_small_images_are_not_enlarged_for_tuning(images_side, options, side, tmp_path):
    for (name, colour), number in itertools.product(COLOURS.items(), range(14)):
        (tmp_path / "data" / name).mkdir(parents=True, exist_ok=True)
        image = picture(colour, number, (images_side, images_side // 2))
        image.save(tmp_path / "data" / name / f"{number}.png")
    base = save_tiny("vit", tmp_path / "base", Preprocessing((128, 128)))
    out = finetune(
        tmp_path / "data", tmp_path / "m", model=base, device="cpu", **ONE_STEP | options
    )
    assert Classifier.from_pretrained(out).preprocessing.size == (side, side)


def test_a_range_is_settled_by_the_first_heads_errors(tiny, colours, tmp_path):
    hopeless = patterned(tmp_path / "data", a=0, b=0, c=0, d=0)
    for data, rate in ((colours, 1e-5), (hopeless, 3e-5)):
        out = finetune(
            data, tmp_path / "m", model=tiny["vit"], lr=[1e-5, 3e-5], overwrite=True, **ONE_STEP
        )
        assert metrics(out)["training"]["learning_rate"] == rate
    halfway = resolve(None, {"min_crop": "[0.2, 0.4]", "layer_decay": 0.5}, "vit").at(0.5)
    assert (halfway.min_crop, halfway.layer_decay) == (0.3, 0.5)
    with pytest.raises(HfVitError, match="min_crop cannot be"):
        resolve(None, {"min_crop": [0.5, 2]}, "vit")


@pytest.fixture
def slow_steps(monkeypatch):
    """The run's clock stands still, but for two seconds at each step of tuning."""
    now, loss = SimpleNamespace(seconds=0.0), Supervised.__call__

    def slow(self, model, pixels, rows):
        now.seconds += 2 * model.training
        return loss(self, model, pixels, rows)

    monkeypatch.setattr(Supervised, "__call__", slow)
    monkeypatch.setattr(clock, "time", SimpleNamespace(monotonic=lambda: now.seconds))
    monkeypatch.setattr("hf_vit.train.sizing._seconds_an_image", lambda *_: 0.05)
    return now


def test_tuning_fills_the_minutes_and_ends_its_schedule(
    slow_steps, tiny, colours, tmp_path, monkeypatch
):
    rates, step = [], torch.optim.AdamW.step

    def watched(self, *arguments):
        rates.append(self.param_groups[0]["lr"])
        return step(self, *arguments)

    monkeypatch.setattr(torch.optim.AdamW, "step", watched)
    finetune(colours, tmp_path / "m", model=tiny["vit"], stages="probe,tune", minutes=1.5)
    assert 0.85 * 90 <= slow_steps.seconds + clock.OVERHEAD_SECONDS <= 90
    assert rates[-1] < 0.02 * max(rates)


def test_tuning_winds_down_once_it_no_longer_pays(tiny, colours, tmp_path):
    frozen = {"model": tiny["vit"], "stages": "probe,tune", "lr": 0, "device": "cpu"}
    for length, epochs in (({"usual_epochs": 4}, 6), ({"epochs": 9}, 9)):
        out = finetune(colours, tmp_path / "m", overwrite=True, **frozen, **length)
        assert metrics(out)["training"]["epochs"] == epochs
    improving = [{"epoch": n, "eval_loss": 1 / n, "eval_accuracy": 0.5} for n in range(1, 9)]
    assert clock.Pace(patience=2).share_by_gains(improving, 8.5, 10) == 0


def test_too_few_minutes_skip_tuning_or_are_refused(slow_steps, tiny, colours, tmp_path):
    options = {"model": tiny["vit"], "stages": "probe,tune"}
    assert not changed(tiny["vit"], finetune(colours, tmp_path / "m", minutes=0.2, **options))
    with pytest.raises(HfVitError, match=r"Give at least --minutes 0\.3"):
        finetune(colours, tmp_path / "n", minutes=0.1, **options)


@pytest.mark.parametrize("family", ["Siglip", "CLIP"])
@torch.no_grad()
def test_names_point_where_the_stock_model_looks(family, tmp_path, capsys):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    kind = getattr(transformers, f"{family}Model")
    torch.manual_seed(0)
    stock = kind(
        kind.config_class(
            vision_config=sizes | {"image_size": 32, "patch_size": 8, "intermediate_size": 8},
            text_config=sizes | {"intermediate_size": 8, "eos_token_id": 1},
        )
    ).eval()
    words = {word: number for number, word in enumerate(["pad", ".", "?", *COLOURS])}
    backend = Tokenizer(models.WordLevel(words, "?"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="pad")
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    for part in (stock, tokenizer, processor):
        part.save_pretrained(tmp_path / "base")
    base, x = load_model(tmp_path / "base"), torch.randn(1, 3, 32, 32)
    ours = base.encoder(x).pooler_output @ name_directions(base, list(COLOURS), torch.float32).T
    prompts = [f"this is a photo of {name}." for name in COLOURS]
    ids = torch.tensor(tokenizer(prompts, padding="max_length", max_length=64).input_ids)
    output = stock(input_ids=ids, pixel_values=x)
    cosines = output.image_embeds @ output.text_embeds.T
    torch.testing.assert_close(ours / ours.norm(), cosines / cosines.norm(), atol=1e-4, rtol=0)

    with torch.enable_grad():
        data = class_folders(tmp_path / "data", 3)
        out = finetune(data, tmp_path / "m", model=tmp_path / "base")
    assert "class names" in capsys.readouterr().err
    assert Classifier.from_pretrained(out).labels == list(COLOURS)


@pytest.mark.parametrize("names_mean_something", [True, False])
def test_names_are_trusted_as_far_as_the_images_agree(names_mean_something):
    torch.manual_seed(0)
    classes, centres = 10, torch.randn(10, 64)
    labels, new_labels = torch.arange(classes), torch.arange(1000) % classes
    features, new = (
        centres[each] + 1.5 * torch.randn(len(each), 64) for each in (labels, new_labels)
    )
    directions = centres if names_mean_something else torch.randn(10, 64)
    targets = Targets(SINGLE_LABEL, labels, torch.ones(classes), classes)
    head = probe_from_names(directions, features, targets, torch.full((classes,), -1), "cpu").fit()

    def accuracy(logits):
        return (logits.argmax(1) == new_labels).float().mean()

    from_images_alone = accuracy(-torch.cdist(new, features))
    least_gain = 0.15 if names_mean_something else -0.1
    assert accuracy(head(new)) > from_images_alone + least_gain
