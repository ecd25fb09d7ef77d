import csv
import io
import shutil

import numpy as np
import pytest
from helpers import COLOURS, QUICK, ROOT, class_folders, metrics, picture, weights
from PIL import Image
from safetensors.torch import save_file

from hf_vit import Classifier, finetune
from hf_vit.heads.task import MULTI_LABEL, SINGLE_LABEL
from hf_vit.heads.verdicts import are_sure, probability_floor

NOISE = np.random.default_rng(0).integers(0, 256, (224, 224, 3), np.uint8)
EMPTY = [
    Image.new("RGB", (224, 224), "white"),
    Image.new("RGB", (224, 224)),
    Image.fromarray(NOISE),
]


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("verdicts")
    data = class_folders(root / "data", 40)
    return finetune(data, root / "m", model=tiny["vit"], effort="fast", image_size=32)


def test_familiar_images_are_sure_and_others_unknown(cli, model, tmp_path):
    classifier = Classifier.from_pretrained(model)
    familiar = [picture(colour, 500 + n) for colour in COLOURS.values() for n in range(20)]
    assert [each.verdict for each in classifier.answers(familiar)].count("sure") >= 57
    answers = classifier.answers([*EMPTY, picture((230, 220, 30))])
    assert all(each.verdict == "unknown" and each.label in COLOURS for each in answers)
    EMPTY[0].save(tmp_path / "blank.png")
    [row] = csv.DictReader(io.StringIO(cli("predict", model, tmp_path / "blank.png").out))
    assert row["verdict"] == "unknown"


def test_an_older_folder_gives_no_verdict(cli):
    folder = ROOT / "tests/released/v1"
    assert Classifier.from_pretrained(folder / "vit").answers(EMPTY)[0].verdict is None
    [row] = csv.DictReader(io.StringIO(cli("predict", folder / "vit", folder / "input.png").out))
    assert row["verdict"] == "" and row["label"]


def test_statistics_of_other_weights_give_no_verdict(model, tmp_path):
    copy = shutil.copytree(model, tmp_path / "m")
    tensors = weights(model)
    save_file(tensors | {"head.weight": -tensors["head.weight"]}, copy / "model.safetensors")
    assert Classifier.from_pretrained(copy).answers(EMPTY)[0].verdict is None


def test_conformal_sets_hold_the_true_class():
    chance = np.random.default_rng(0)
    probabilities = chance.dirichlet([0.2] * 4, 6000)
    truth = chance.multinomial(1, probabilities).astype(bool)
    floor = probability_floor(probabilities[:1000], truth[:1000], SINGLE_LABEL)
    assert (probabilities[1000:][truth[1000:]] >= floor).mean() == pytest.approx(0.95, abs=0.02)
    sure, right = (
        are_sure(probabilities, floor, SINGLE_LABEL),
        truth.argmax(1) == probabilities.argmax(1),
    )
    assert right[sure].mean() > 0.92 > 0.7 > right[~sure].mean()


def test_an_accurate_model_is_still_unsure_of_a_close_call():
    held_out, truth = np.tile([0.99, 0.01], (100, 1)), np.tile([True, False], (100, 1))
    floor = probability_floor(held_out, truth, SINGLE_LABEL)
    answers = np.array([[0.52, 0.48], [0.1, 0.9]])
    assert are_sure(answers, floor, SINGLE_LABEL).tolist() == [False, True]


def test_unknown_images_are_not_sorted_into_a_class(cli, model, tmp_path):
    EMPTY[0].save(tmp_path / "blank.png")
    cli("predict", model, tmp_path / "blank.png", "--sort-into", tmp_path / "sorted")
    assert (tmp_path / "sorted/unknown to the model/blank.png").exists()


def test_a_tuned_model_sets_its_limit_on_images_that_it_was_not_tuned_on(tiny, tmp_path):
    class_folders(tmp_path / "data/train", 20)
    for name, colour in COLOURS.items():  # darker than any training image
        (tmp_path / "data/val" / name).mkdir(parents=True)
        for n in range(4):
            picture(np.array(colour) - 40, n).save(tmp_path / f"data/val/{name}/{n}.png")
    out = finetune(tmp_path / "data", tmp_path / "m", model=tiny["vit"], **QUICK)
    assert metrics(out)["verdicts"]["unknown"]["images"] == 0


def test_one_doubtful_label_makes_a_multi_label_answer_unsure():
    probabilities = np.array([[0.99, 0.95, 0.02], [0.99, 0.6, 0.02]])
    assert are_sure(probabilities, 0.2, MULTI_LABEL).tolist() == [True, False]


def test_a_real_model_knows_unrelated_photos(real_data, tmp_path):
    out = finetune(real_data / "lung", tmp_path / "m", effort="fast", image_size=98)
    photos = sorted((real_data / "pet_masks/images").iterdir())[:30]
    answers = Classifier.from_pretrained(out).answers([*EMPTY, *photos])
    assert {each.verdict for each in answers} == {"unknown"}
