"""No command harms a file of the user's, and what a model was trained on is never forgotten."""

import errno
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import COLOURS, ROOT, class_folders, flags, metrics, picture, write_files
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from transformers import PreTrainedModel

from hf_vit import Classifier
from hf_vit.weights import folder, save
from hf_vit.weights.card import merge_edits


def contents(root):
    return {path: path.read_bytes() for path in Path(root).rglob("*") if path.is_file()}


def one_line(done):
    return done.status == 1 and done.err.splitlines()[-1].startswith("hf-vit: ")


@pytest.fixture
def train(cli, tiny, colours):
    def run(out, *more, data=colours):
        return cli("train", data, *flags(model=tiny["vit"], effort="fast", out=out), *more)

    return run


@pytest.fixture
def model(trained, tmp_path):
    """A copy of the trained model, with its run folder."""
    shutil.copytree(folder.run_folder(trained), tmp_path / "m.run")
    return shutil.copytree(trained, tmp_path / "m")


@pytest.mark.parametrize(
    "mine", ["m/README.md", "m/config.py", "m/base.py", "m.run/examples/0.png", "m.run/report.html"]
)
def test_a_users_file_is_never_replaced(mine, train, tmp_path):
    before = contents(write_files(tmp_path, [(mine, "mine")]))
    done = train(tmp_path / "m", "--overwrite")
    assert one_line(done) and mine in done.err and contents(tmp_path) == before


@pytest.mark.parametrize("has_manifest", [True, False])
def test_retraining_keeps_edits_and_other_files(has_manifest, train, model, tmp_path):
    if not has_manifest:  # as in format version 1
        for manifest in tmp_path.glob(f"*/{folder.MANIFEST}"):
            manifest.unlink()
        for newer in ("data.json", "predictions.csv", "source.json", "suspects.csv"):
            (tmp_path / "m.run" / newer).unlink()
    mine = write_files(tmp_path, ["m.run/examples/mine.png", ("m/notes.txt", "notes")])
    card = (model / "README.md").read_text()
    (model / "README.md").write_text(card.replace("## Use", "My story.\n\n## Use") + "Thanks!\n")
    data = class_folders(tmp_path / "data", 6, names=["sea", "grass"])
    for _ in range(2):
        assert train(model, "--overwrite", data=data).status == 0
        card = (model / "README.md").read_text()
        assert card.count("My story.") == card.count("Thanks!") == 1
        assert "grass; sea" in card and "green" not in card
    assert (mine / "m.run/examples/mine.png").exists() and (model / "notes.txt").exists()
    assert not list(model.glob("*.edited*"))


def test_an_edit_that_cannot_be_carried_over_is_kept_beside(train, model):
    for name, old in (("README.md", "| Image size | 32 |"), ("vit.py", "import torch")):
        (model / name).write_text((model / name).read_text().replace(old, f"{old}  # mine"))
    assert "README.edited.md" in train(model, "--overwrite", "--image-size", 16).err
    assert all("# mine" in (model / n).read_text() for n in ("README.edited.md", "vit.edited.py"))
    assert "| Image size | 16 |" in (model / "README.md").read_text()


def test_edits_follow_their_lines():
    assert merge_edits("a\nb\nc", "a\nB\nc\nd", "0\na\nb\nC") == ("0\na\nB\nC\nd\n", True)
    assert merge_edits("a\nb", "a\nB", "a\nx") == ("a\nx\n", False)


def test_a_second_command_cannot_write_the_same_folder(colours, tiny, tmp_path):
    command = ["train", colours, *flags(model=tiny["vit"], out=tmp_path / "m")]
    with folder.claimed(tmp_path / "m", False):
        done = subprocess.run([sys.executable, "-m", "hf_vit", *command], capture_output=True)
    assert done.returncode == 1 and b"Another hf-vit is writing" in done.stderr
    assert not list(tmp_path.iterdir())


def test_our_own_output_is_never_data(cli, train, tmp_path, monkeypatch):
    monkeypatch.chdir(class_folders(tmp_path / "photos", 6))
    assert train("photos-model", data=".").status == 0
    cli("predict", "photos-model", ".", "--out", "answers.csv")
    cli("explain", "photos-model", "red", "--out", "why")
    cli("explain", "photos-model", "red/0.png", "--out", "blue/why.png")
    for data in (".", shutil.make_archive(str(tmp_path / "all"), "zip")):
        facts = cli("inspect", data, "--json").json
        assert (facts["classes"], facts["images"], facts["warnings"]) == (list(COLOURS), 18, [])


def test_an_input_is_never_an_output(cli, trained, tmp_path):
    photo = write_files(tmp_path, ["in/a.png", ("good.csv", "good")]) / "in/a.png"
    (tmp_path / "link.png").hardlink_to(photo)
    before = contents(tmp_path)
    for command, source, out in [
        ("predict", photo, photo),
        ("predict", photo.parent, tmp_path / "link.png"),
        ("explain", photo, photo),
        ("predict", tmp_path / "typo", tmp_path / "good.csv"),
        ("predict", tmp_path / "good.csv", tmp_path / "new.csv"),
    ]:
        assert one_line(cli(command, trained, source, "--out", out, "--overwrite"))
        assert contents(tmp_path) == before


def test_nothing_that_names_files_goes_into_a_model_folder(cli, model, colours):
    before = contents(model)
    for command, out in [("evaluate", ""), ("evaluate", "new"), ("predict", "a.csv")]:
        done = cli(command, model, colours, "--out", model / out, "--overwrite")
        assert one_line(done) and "safe to publish" in done.err
    assert one_line(cli("export", model, "--out", model, "--overwrite"))
    assert contents(model) == before


def test_converting_in_place_keeps_the_optimized_form(cli, tmp_path):
    model = shutil.copytree(ROOT / "tests/released/v1/optimized", tmp_path / "m")
    before = {file.name: file.read_bytes() for file in model.glob("optimized.*")}
    assert cli("convert", model, "--out", model, "--overwrite").status == 0
    assert {file.name: file.read_bytes() for file in model.glob("optimized.*")} == before


@pytest.mark.parametrize("change", ["converted", "linformer", "renamed", "continued", "stopped"])
def test_the_record_of_training_images_follows_the_model(
    change, cli, train, model, colours, tmp_path, monkeypatch
):
    new, others = tmp_path / "new", class_folders(tmp_path / "others", 6, seed=5)
    if change == "converted":
        cli("convert", model, "--out", new)
    elif change == "linformer":
        cli("convert", model, "--out", new, *flags(to="linformer", data=others, steps=1))
    elif change == "renamed":
        model.rename(new)
    elif change == "continued":
        cli("train", others, *flags(model=model, effort="fast", out=new))
    else:
        with monkeypatch.context() as patch:
            patch.setattr(folder, "_replace", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
            new = model
            assert train(new, "--overwrite", data=others).status == 130
    if change not in ("renamed", "stopped"):
        shutil.rmtree(folder.run_folder(model))
    assert "48 images were left out" in cli("evaluate", new, colours / "train").err


def test_an_absent_record_is_said_to_be(cli, model, colours):
    assert "no whole record" not in cli("evaluate", model, colours).out
    shutil.rmtree(folder.run_folder(model))
    assert "no whole record" in cli("evaluate", model, colours).out


def test_a_version_1_record_is_read(cli, model, colours):
    file = folder.run_folder(model) / "trained.json"
    record = json.loads(file.read_text())
    file.write_text(json.dumps({"model": record["model"], "images": record["images"]}))
    assert "48 images were left out" in cli("evaluate", model, colours / "train").err


def test_what_killed_commands_left_is_removed(train, tmp_path):
    dead = subprocess.Popen([sys.executable, "-c", ""])
    dead.wait()
    left = [f".hf-vit-draft-{dead.pid}-x/new/a", ".m-abcd1234/new/a", f"m.run/work-{'0' * 16}/a"]
    write_files(tmp_path, [*left, ".m-notebook/mine"])
    assert train(tmp_path / "m").status == 0
    assert [name for name in left if (tmp_path / name).exists()] == []
    assert (tmp_path / ".m-notebook/mine").exists()


@pytest.mark.parametrize(
    "error", [OSError(errno.ENOSPC, "No space left"), SafetensorError("I/O error: No space left")]
)
def test_a_full_disk_leaves_the_earlier_model_whole(error, train, model, monkeypatch):
    def fail(self, folder):
        (folder / "model.safetensors").write_bytes(b"half")
        raise error

    before = contents(model)
    monkeypatch.setattr(PreTrainedModel, "save_pretrained", fail)
    done = train(model, "--overwrite")
    assert one_line(done) and "No space left" in done.err and contents(model) == before


@pytest.mark.parametrize(
    "name", ["config.json", "preprocessor_config.json", "model.safetensors", *save.OPTIMIZED_FILES]
)
def test_a_file_cut_short_is_named(name, cli, colours, tmp_path):
    model = shutil.copytree(ROOT / "tests/released/v1/optimized", tmp_path / "m")
    (model / name).write_bytes((model / name).read_bytes()[:-40])
    done = cli("predict", model, colours)
    assert one_line(done) and name in done.err and not done.out


def test_weights_that_are_not_finite_give_no_answer(cli, model, colours):
    tensors = load_file(model / "model.safetensors")
    tensors["encoder.norm.weight"] = torch.full((16,), torch.nan)
    save_file({name: t.clone() for name, t in tensors.items()}, model / "model.safetensors")
    done = cli("predict", model, colours)
    assert one_line(done) and "NaN" in done.err and not done.out


def test_no_memory_is_one_line(cli, trained, colours, monkeypatch):
    monkeypatch.setattr(Classifier, "forward", lambda *_: bytearray(2**60))
    assert "Out of memory" in cli("predict", trained, colours).err


def test_a_thin_strip_trains_and_is_reported(cli, tiny, tmp_path):
    data = class_folders(tmp_path / "data", 8)
    for name, colour in zip(COLOURS, [*COLOURS.values()][::-1], strict=True):
        picture(colour, size=(10_000, 2)).save(data / name / "wide.png")
        picture(colour, size=(2, 10_000)).save(data / name / "tall.png")
    settings = flags(model=tiny["vit"], effort="fast", out=tmp_path / "m")
    assert cli("train", "--balance-classes", data, *settings).status == 0
    assert metrics(tmp_path / "m")["images"] == 30
    assert "wide.png" in (tmp_path / "m.run/report.html").read_text()
