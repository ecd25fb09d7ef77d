"""Whole slides: finding tissue, the scale, the outputs, and training on annotations and on bags."""

import csv
import json
import re
import shutil
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import COLOURS, encoded, metrics, picture, save_slide
from PIL import Image, ImageDraw
from sklearn.metrics import roc_auc_score

from hf_vit import Classifier, HfVitError, answer_bag, classify_tiles, finetune, load_image
from hf_vit.data.files import File, list_files
from hf_vit.data.own import is_own_table
from hf_vit.data.slides.formats import are_slides
from hf_vit.data.slides.reading import Slide
from hf_vit.data.slides.tiling import cut, tile_side
from hf_vit.heads.bag_probe import select_bag_head
from hf_vit.heads.task import SINGLE_LABEL, Targets
from hf_vit.inference import maps, slide_job
from hf_vit.inference.explain.overlays import rgb

SIDE, SIZE = 64, 1024
STAINS = {"pink": (215, 110, 170), "purple": (110, 60, 165)}


def tissue(stain, seed=0, side=SIDE):
    return picture(STAINS[stain], seed, (side, side))


def mosaic(stains, seed=0, ground="white"):
    """Tiles in a block that is six wide, from the third tile of the grid on."""
    image = Image.new("RGB", (SIZE, SIZE), ground)
    for place, stain in enumerate(stains):
        row, column = divmod(place, 6)
        image.paste(tissue(stain, (seed, place)), ((2 + column) * SIDE, (2 + row) * SIDE))
    return image


def rows(file):
    return list(csv.DictReader(file.read_text().splitlines()))


def tiling_of(file, side=SIDE):
    return cut(Slide(File(file.name, str(file))), side, side)


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("stains")
    for stain in STAINS:
        (root / "tiles" / stain).mkdir(parents=True)
        for n in range(40):
            tissue(stain, 1000 + n).save(root / "tiles" / stain / f"{n}.png")
    return finetune(root / "tiles", root / "m", model=tiny["vit"], effort="fast", mpp=0.5)


@pytest.fixture
def slide(tmp_path):
    image = mosaic(["pink"] * 18 + ["purple"] * 6)
    return save_slide(tmp_path / "slides/case.tiff", image, 0.5, description="Patient Doe")


def test_a_slide_gives_a_table_a_summary_a_map_and_outlines(cli, model, slide, tmp_path):
    done = cli("predict", model, slide, "--out", tmp_path / "out/tiles.csv", "--json")
    tiles = rows(tmp_path / "out/tiles.csv")
    assert list(tiles[0])[:7] == ["file", "label", "confidence", "left", "top", "right", "bottom"]
    assert [row["label"] for row in tiles] == ["pink"] * 18 + ["purple"] * 6
    assert [tiles[0][edge] for edge in ("left", "top", "right")] == ["128", "128", "192"]
    [summary] = rows(tmp_path / "out/tiles-summary.csv")
    unknown = float(summary["unknown to the model"])
    assert unknown < 0.1 and float(summary["pink"]) == pytest.approx(0.75, abs=unknown + 0.001)
    assert float(summary["tissue_mm2"]) == pytest.approx(24 * 0.032**2, abs=1e-3)
    assert done.json["slides"][0]["tiles"] == 24
    outlines = json.loads((tmp_path / "out/tiles-case.geojson").read_text())["features"]
    assert outlines[0]["geometry"]["coordinates"] == [
        [[128, 128], [192, 128], [192, 192], [128, 192], [128, 128]]
    ]
    assert {each["properties"]["objectType"] for each in outlines} == {"tile"}
    assert {"name": "pink", "color": [230, 159, 0]} in (
        each["properties"]["classification"] for each in outlines
    )
    written = list((tmp_path / "out").iterdir())
    assert len(written) == 4 and not any(b"Doe" in file.read_bytes() for file in written)


def test_shares_are_of_the_area_and_colours_are_the_legends(model, tmp_path):
    image = tissue("pink", side=260).crop((0, 0, 260, 100))
    image.save(tmp_path / "flat.png")
    tiles = classify_tiles(Classifier.from_pretrained(model), tmp_path / "flat.png")
    assert tiles.boxes[-1].tolist() == [196, 36, 260, 100]
    sure = [each._replace(verdict="sure") for each in tiles.answers]
    two = replace(tiles, winners=(tiles.boxes[:, 0] >= 192).astype(int), answers=sure)
    assert two.shares() == pytest.approx({"pink": 192 / 260, "purple": 68 / 260})
    drawn, named = np.array(maps.overlay(two).getpixel((30, 30))), rgb(maps.legend(two)[0][0])
    assert drawn / drawn.sum() == pytest.approx(np.array(named) / sum(named), abs=0.01)
    ten = replace(two, winners=np.arange(10), classes=["crane", "crane", *"abcdefgh"])
    assert all(len(set(column)) == 10 for column in zip(*maps.legend(ten), strict=True))


def test_unfamiliar_tissue_is_counted_apart(model, tmp_path):
    image = mosaic(["pink"] * 6)
    image.paste(picture(COLOURS["green"], size=(6 * SIDE, SIDE)), (2 * SIDE, 3 * SIDE))
    tiles = classify_tiles(Classifier.from_pretrained(model), save_slide(tmp_path / "a.tif", image))
    assert tiles.shares()["unknown to the model"] == pytest.approx(0.5, abs=0.09)


def test_blank_tiles_of_a_flat_image_are_background(cli, model, tmp_path):
    mosaic(["pink"] * 3).save(tmp_path / "flat.png")
    command = ["predict", model, tmp_path / "flat.png", "--tile", "--json"]
    assert len(cli(*command).json["predictions"]) == 3
    assert len(cli(*command, "--keep-blank").json["predictions"]) == 16**2


def test_a_blank_tile_amid_tissue_is_not_classified(tmp_path):
    image = mosaic(["purple"] * 18).resize((SIZE * 7 // 2,) * 2)
    image.paste("white", (3 * 224, 3 * 224, 4 * 224, 4 * 224))
    shifted = image.crop((3, 3, *image.size))
    tiling = tiling_of(save_slide(tmp_path / "a.tif", shifted, compression="jpeg"), 224)
    assert len(tiling.boxes) == 17 and [672, 672] not in tiling.boxes[:, :2].tolist()


@pytest.mark.parametrize("ground", ["white", (232, 228, 236), (205, 205, 200)])
@pytest.mark.parametrize("strength", [1, 0.25])
def test_pale_stain_is_found_and_pens_and_borders_are_not(ground, strength, tmp_path):
    glass = Image.new("RGB", (SIZE, SIZE), ground)
    image = Image.blend(glass, mosaic(["pink", "purple"] * 6, ground=ground), strength)
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 0, SIZE, 70), "black")
    draw.rectangle((960, 0, SIZE, SIZE), (40, 38, 42))
    pens = [(30, 130, 90), (30, 60, 190), (200, 30, 40), (20, 20, 25), (130, 50, 160)]
    for place, colour in enumerate(pens):
        draw.line((60, 420 + 110 * place, 800, 470 + 110 * place), colour, 60)
    draw.line((540, 100, 540, 300), pens[0], 58)  # It touches the tissue.
    tiling = tiling_of(save_slide(tmp_path / "a.tif", image, compression="jpeg"))
    wanted = [[x * SIDE, y * SIDE] for y in (2, 3) for x in range(2, 8)]
    assert tiling.boxes[:, :2].tolist() == wanted


@pytest.mark.parametrize(
    ("training", "own", "given", "side", "says"),
    [
        (0.5, 0.25, None, 448, "match"),
        (0.5, 0.499, None, 224, "match"),
        (0.5, 0.25, 1.0, 448, "match"),
        (0.5, None, 0.25, 448, "match"),
        (None, 0.25, 1.0, 896, "match"),
        (0.5, None, None, 224, "model's 0.5 microns per pixel are assumed"),
        (None, 0.25, None, 224, "picture's 0.25 microns per pixel are assumed"),
        (None, None, None, 224, "assumed"),
    ],
)
def test_tiles_match_the_training_scale(training, own, given, side, says):
    found = tile_side(224, training, own, given)
    assert found.pixels == side and says in found.reason


def test_a_finer_scan_gets_larger_tiles_and_a_default_resolution_is_no_scale(model, tmp_path):
    classifier, image = Classifier.from_pretrained(model), mosaic(["purple"] * 6)
    finer = save_slide(tmp_path / "a.tif", image.resize((2 * SIZE,) * 2, 0), 0.25)
    assert classify_tiles(classifier, finer).boxes[0].tolist() == [256, 256, 384, 384]
    assert classify_tiles(classifier, save_slide(tmp_path / "b.tif", image)).side.mpp is None


def test_a_slide_is_never_squeezed_into_one_picture(slide):
    for source in (slide, slide.read_bytes()):
        with pytest.raises(HfVitError, match="is a whole slide"):
            load_image(source)


def test_an_mrxs_slides_own_folder_is_not_listed(tmp_path):
    (tmp_path / "case").mkdir()
    for name in ("case.mrxs", "case/Data0001.dat"):
        (tmp_path / name).write_bytes(encoded(picture(), "JPEG"))
    assert [file.name for file in list_files(tmp_path).images] == ["case.mrxs"]


def test_each_fault_is_one_line(cli, model, slide, tmp_path, monkeypatch):
    def line(file):
        done = cli("predict", model, file, "--out", tmp_path / "t.csv")
        assert done.status == 1 and len(done.err.splitlines()) == 1
        return done.err

    (cut_short := tmp_path / "cut.svs").write_bytes(slide.read_bytes()[:100_000])
    assert "cut short" in line(cut_short)
    assert "has no tissue" in line(save_slide(tmp_path / "blank.tif", mosaic([])))
    monkeypatch.setitem(sys.modules, "openslide", None)
    assert ".[slides]" in line(slide)
    assert not (tmp_path / "t.csv").exists()


def test_a_run_goes_on_past_a_bad_slide_and_resumes(cli, model, slide, tmp_path, monkeypatch):
    (slide.parent / "bad.svs").write_bytes(b"II*\0")
    save_slide(slide.parent / "last.tif", mosaic(["purple"] * 2))
    begun = []

    def stopping_once(classifier, file, *options, **more):
        begun.append(file.name.rpartition("/")[2])
        if len(begun) == 3:
            raise KeyboardInterrupt
        return classify_tiles(classifier, file, *options, **more)

    monkeypatch.setattr(slide_job, "classify_tiles", stopping_once)
    command = ["predict", model, slide.parent, "--out", tmp_path / "out/t.csv"]
    assert cli(*command).status == 130 and not list((tmp_path / "out").glob("t*"))
    done = cli(*command)
    assert begun == ["bad.svs", "case.tiff", "last.tif", "bad.svs", "last.tif"]
    assert done.status == 1 and "bad.svs: is damaged" in done.err
    assert len(rows(tmp_path / "out/t.csv")) == 26 and len(list((tmp_path / "out").iterdir())) == 6


def test_thumbnails_and_our_own_output_do_not_displace_slides(cli, model, slide):
    for name in ("a.csv", "b.csv"):
        assert cli("predict", model, slide.parent, "--out", slide.with_name(name)).status == 0
    assert rows(slide.with_name("b-summary.csv"))[0]["map"] == "b-case.png"
    assert is_own_table(
        [name for name, cell in rows(slide.with_name("a-summary.csv"))[0].items() if cell]
    )
    beside = [File(f"{n}{end}", "") for n in range(50) for end in (".jpg", ".png", ".svs")]
    assert are_slides(beside) and not are_slides(beside[:3] + beside[::3])


def square(left, top, right, bottom):
    corners = [(left, top), (right, top), (right, bottom), (left, bottom), (left, top)]
    return [[x * SIDE, y * SIDE] for x, y in corners]


def annotation(classification, *rings, kind="annotation"):
    properties = {"objectType": kind, "classification": classification}
    return {"geometry": {"type": "Polygon", "coordinates": rings}, "properties": properties}


def test_annotations_train_a_tile_classifier(cli, tiny, slide, tmp_path):
    features = [
        annotation({"names": ["Tumor", "Dense"]}, square(2, 5, 8, 6)),
        annotation({"name": "Stroma"}, square(0, 0, 9, 6), square(2, 2, 3, 3)),
        annotation({"name": "Ignore*"}, square(3, 2, 4, 3)),
        annotation({"name": "Cell"}, square(4, 2, 5, 3), kind="detection"),
        annotation(None, square(5, 2, 6, 3)),
    ]
    for n in range(4):
        image = mosaic(["pink"] * 18 + ["purple"] * 6, n + 1)
        file = save_slide(tmp_path / f"drawn/s{n}.tif", image, 0.5)
        content = {"type": "FeatureCollection", "features": features} if n else features
        file.with_suffix(".geojson").write_text(json.dumps(content))
    found = cli("inspect", tmp_path / "drawn", "--tile", SIDE, "--json").json
    assert {name: sum(row.values()) for name, row in found["counts"].items()} == {
        "Stroma": 4 * 16,
        "Tumor: Dense": 4 * 6,
    }
    assert (found["groups"], found["warnings"]) == (4, [])
    options = {"model": tiny["vit"], "tile": SIDE, "effort": "full", "epochs": 1}
    out = finetune(tmp_path / "drawn", tmp_path / "m", **options)
    tiles = classify_tiles(Classifier.from_pretrained(out), slide)
    assert [each.label for each in tiles.answers] == ["Stroma"] * 18 + ["Tumor: Dense"] * 6
    (tmp_path / "drawn/s0.geojson").write_text("{")
    assert "s0.geojson is not GeoJSON" in cli("inspect", tmp_path / "drawn").err


def stains_of(is_tumour):
    return ["pink"] * 9 + ["purple" if is_tumour else "pink"] * 2 + ["pink"]


@pytest.fixture(scope="module")
def cohort(tiny, tmp_path_factory):
    """Two slides for each of 12 patients, and a model that learnt from their labels."""
    root = tmp_path_factory.mktemp("cohort")
    table = [("slide", "patient", "diagnosis")]
    for n in range(24):
        save_slide(root / f"slides/s{n}.tif", mosaic(stains_of(n // 2 % 2), n), 0.5)
        table.append((f"s{n}", f"Doe-{n // 2}", "tumour" if n // 2 % 2 else "normal"))
    (root / "slides/labels.csv").write_text("\n".join(map(",".join, table)))
    return root / "slides", finetune(root / "slides", root / "m", model=tiny["vit"], tile=SIDE)


def test_one_label_a_slide_is_enough_and_the_map_shows_the_tiles_that_decided(
    cli, cohort, tmp_path
):
    slides, model = cohort
    figures = metrics(model)
    assert (figures["unit"], figures["images"], figures["accuracy"]) == ("bags", 24, 1)
    assert figures["by_group"]["groups"] == 12
    assert figures["pooling_losses"].keys() == {"mean", "max", "attention"}
    folds = {
        (row["group"], row["fold"]) for row in rows(model.with_suffix(".run") / "predictions.csv")
    }
    assert len(folds) == 12
    assert not any(b"Doe" in file.read_bytes() for file in model.iterdir())

    for name, is_tumour in (("a", True), ("b", False)):
        save_slide(tmp_path / f"new/{name}.tif", mosaic(stains_of(is_tumour), 99), 0.5)
    cli("convert", model, "--out", tmp_path / "copy")
    cli("predict", tmp_path / "copy", tmp_path / "new", "--out", tmp_path / "t.csv")
    assert [row["label"] for row in rows(tmp_path / "t-summary.csv")] == ["tumour", "normal"]
    evidence = [float(row["evidence"]) for row in rows(tmp_path / "t.csv")[:12]]
    assert np.argmax(evidence) in (9, 10)
    assert "left out, because the model was trained" in cli("evaluate", model, slides).err


def test_a_patient_gets_one_answer_and_is_known_however_gathered(cli, cohort, tmp_path):
    slides, model = cohort
    for n, (patient, is_tumour) in enumerate([("a", False), ("a", True), ("b", False)]):
        save_slide(tmp_path / f"{patient}/{n}.tif", mosaic(stains_of(is_tumour), 50 + n), 0.5)
    answers = cli("predict", model, tmp_path, "--bags", "--probabilities", "--json").json
    first, second = answers["predictions"]
    assert first["file"].endswith("a") and first["tumour"] > second["tumour"]
    for otherwise in (["--bags"], ["--tile", 128]):
        assert "Nothing is left" in cli("evaluate", model, slides, *otherwise).err


def test_the_cards_snippet_pools_as_we_do(cohort):
    model, tiles = cohort[1], [tissue("pink", n) for n in range(5)] + [tissue("purple")]
    [code] = re.findall(r"```python\n(.*?)```", (model / "README.md").read_text(), re.S)
    exec(code.replace("path/to/this/model", str(model)), names := {"tiles": tiles})
    ours = answer_bag(Classifier.from_pretrained(model, device="cpu", dtype="float32"), tiles)
    assert names["probabilities"].numpy() == pytest.approx(ours.answer.probabilities, abs=1e-3)


def test_a_folder_of_tiles_for_each_patient_trains_the_same_way(cli, tiny, tmp_path):
    for n in range(16):
        split, name = "train" if n < 12 else "test", "tumour" if n % 2 else "normal"
        (folder := tmp_path / "bags" / split / name / f"p{n}").mkdir(parents=True)
        for place, stain in enumerate(stains_of(n % 2)):
            tissue(stain, (n, place)).save(folder / f"{place}.png")
    out = finetune(tmp_path / "bags", tmp_path / "m", model=tiny["vit"], bags=True)
    assert (metrics(out)["images"], metrics(out)["accuracy"], metrics(out)["warnings"]) == (
        4,
        1,
        [],
    )
    answers = cli("predict", out, tmp_path / "bags/test", "--json").json["predictions"]
    assert [row["label"] for row in answers] == ["normal"] * 2 + ["tumour"] * 2
    assert cli("evaluate", out, tmp_path / "bags", "--json").json["images"] == 4
    assert (
        "not of bags"
        in cli("optimize", out, "--data", tmp_path / "bags", "--out", tmp_path / "o").err
    )
    for folder in (tmp_path / "bags/train").glob("*/p*"):
        for tile in folder.iterdir():
            shutil.move(tile, folder.parent / f"{folder.name}{tile.name}".encode().hex())
    assert (
        "just one bag" in cli("inspect", tmp_path / "bags/train", "--bags", "--group", "none").err
    )


def test_rare_tiles_are_found_where_a_mean_would_drown_them():
    def bags(count):
        tiles, labels = torch.randn(count, 200, 8), torch.arange(count) % 2
        tiles[labels == 1, :3, 0] += 5
        return tiles, labels

    torch.manual_seed(0)
    (tiles, labels), (new, truth) = bags(120), bags(200)
    targets = Targets(SINGLE_LABEL, labels, torch.ones(120), 2)
    chosen = select_bag_head(tiles.flatten(0, 1), [200] * 120, targets, torch.arange(120) // 2 % 5)
    assert chosen.fitted.pooling.kind != "mean"
    assert roc_auc_score(truth, chosen.fitted(list(new)).softmax(1)[:, 1]) > 0.97
    assert roc_auc_score(truth, new[..., 0].mean(1)) < 0.85


def test_random_labels_score_as_chance():
    torch.manual_seed(0)
    targets = Targets(SINGLE_LABEL, torch.arange(80) % 2, torch.ones(80), 2)
    chosen = select_bag_head(torch.randn(800, 64), [10] * 80, targets, torch.arange(80) // 2 % 5)
    assert targets.take(chosen.held_out).accuracy(chosen.logits) < 0.65


@pytest.mark.parametrize(
    ("name", "mpp", "share"),
    [("cmu-1-small-region", 0.499, 0.42), ("tcga-cr-7395-01a-01-ts1", None, 0.64)],
)
def test_real_slides(name, mpp, share, real_data):
    slide = Slide(File(name, str(real_data / f"slides/{name}.svs")))
    assert slide.mpp == mpp
    assert cut(slide, 224, 224).tissue.mean() == pytest.approx(share, abs=0.04)
