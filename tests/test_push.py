import html
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
import tomllib
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
import tifffile
from gradio_client import handle_file
from helpers import COLOURS, ROOT, connect, picture, python, save_tiny
from huggingface_hub import constants
from mock_hub import TOKEN, MockHub

from hf_vit import Classifier
from hf_vit.data.preprocess import Preprocessing
from hf_vit.data.scaling import Scaling
from hf_vit.demo.serve import PRETRAINED
from hf_vit.weights import card
from hf_vit.weights import hub as asking
from hf_vit.weights.space import space_files

REPO = "someone/colours"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    server = MockHub()
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
    monkeypatch.setattr(asking, "WAITS", (0, 0))
    for name, value in {
        "HF_ENDPOINT": server.url,
        "HF_TOKEN": TOKEN,
        "HF_HOME": tmp_path / "home",
    }.items():
        monkeypatch.setenv(name, str(value))
    yield server
    server.shutdown()
    server.server_close()


def test_only_the_model_leaves_and_its_card_runs(hub, cli, trained, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "model")
    for stray in ("training_args.bin", "secret.py", "photo.jpg"):
        (folder / stray).write_text("private")
    assert cli("push", folder, "colours", "--json").json == {"model": f"{hub.url}/{REPO}"}
    repo = hub.repos["model", REPO]
    assert (repo["private"], repo["commits"]) == (True, 1)
    assert repo["files"].keys() - {".gitattributes"} == {
        file.name for file in trained.glob("[!.]*")
    }
    assert not any(
        str(tmp_path).encode() in c or TOKEN.encode() in c for c in repo["files"].values()
    )
    snippet = re.search(r"```python\n(.*?)```", repo["files"]["README.md"].decode(), re.S)[1]
    picture(COLOURS["red"]).save(tmp_path / "photo.jpg")
    script = f"import sys; sys.modules['hf_vit'] = None\n{snippet}"
    script += "from transformers import AutoModel\n"
    script += f"AutoModel.from_pretrained('{REPO}', trust_remote_code=True)"
    assert python("-c", script, cwd=tmp_path).stdout.startswith("[{'label': 'red'")


def test_a_timeout_of_years_still_downloads(hub, cli, trained):
    cli("push", trained, REPO)
    years = dict.fromkeys(["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"], "1500000000")
    script = f"from hf_vit import Classifier; print(Classifier.from_pretrained('{REPO}').labels)"
    assert python("-c", script, env=years).stdout.strip() == str(sorted(COLOURS))


def test_the_pushed_space_serves_the_model(hub, cli, trained, colours, tmp_path):
    assert "HF_TOKEN" in cli("push", trained, REPO, "--space", "someone/app").err
    for name, content in hub.repos["space", "someone/app"]["files"].items():
        (tmp_path / "space" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "space" / name).write_bytes(content)
    with closing(socket.create_server(("127.0.0.1", 0))) as probe:
        port = probe.getsockname()[1]
    env = os.environ | {"GRADIO_SERVER_PORT": str(port)}
    with subprocess.Popen(
        [sys.executable, "app.py"],
        cwd=tmp_path / "space",
        env=env,
        stdout=subprocess.PIPE,
        text=True,
    ) as app:
        try:
            client = connect(re.search(r"http\S+", app.stdout.readline())[0])
            assert (
                client.predict(handle_file(colours / "test/red/0.png"), api_name="/classify")[0][
                    "label"
                ]
                == "red"
            )
        finally:
            app.terminate()
    assert (tmp_path / "space/hf_vit/demo/__pycache__").exists() or sys.dont_write_bytecode


def test_the_checked_in_space_is_what_push_writes():
    files = space_files(list(PRETRAINED))
    assert files["app.py"].decode() == (ROOT / "space/app.py").read_text()
    assert files["requirements.txt"].decode() == (ROOT / "space/requirements.txt").read_text()


def test_public_or_occupied_repositories_are_refused(hub, cli, trained, tiny):
    assert cli("push", trained, REPO).status == cli("push", trained, REPO).status == 0
    assert "--overwrite" in cli("push", tiny["swin"], REPO).err
    assert cli("push", tiny["swin"], REPO, "--overwrite").status == 0
    assert "metrics.json" not in hub.repos["model", REPO]["files"]
    assert cli("push", trained, "open", "--public").status == 0
    assert "is public" in cli("push", trained, "open").err
    assert "only under someone" in cli("push", trained, "stranger/model").err


@pytest.mark.parametrize(
    ("kind", "editable"),
    [([], ["app.py", "requirements.txt"]), (["--static"], ["index.html", "page.js"])],
)
def test_a_space_is_pushed_again_unless_it_was_changed(kind, editable, hub, cli, trained):
    command = ("push", trained, REPO, "--space", "someone/app", *kind)
    assert cli(*command).status == 0
    files = hub.repos["space", "someone/app"]["files"]
    files["config.json"] = b"my own"
    assert cli(*command).status == 0 and files["config.json"] == b"my own"
    for name in (*editable, "README.md"):
        pushed, files[name] = files[name], b"my own change"
        assert "--overwrite" in cli(*command).err and files[name] == b"my own change"
        files[name] = pushed


@pytest.mark.parametrize(("has_xet", "told"), [(False, "Storage limit reached"), (True, "403")])
def test_a_failed_upload_of_weights_is_explained(has_xet, told, hub, cli, trained, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", not has_xet)
    hub.upload_fault = ({"error": "Storage limit reached"}, 403)
    done = cli("push", trained, REPO)
    assert done.status == 1 and told in done.err and not hub.repos


@pytest.mark.parametrize("fault", [429, 500, "drop"])
def test_passing_trouble_is_retried_and_lasting_trouble_explained(fault, hub, cli, trained):
    hub.commit_faults = [fault] * 3
    done = cli("push", trained, REPO)
    assert done.status == 1 and f"To try again: hf-vit push {trained} {REPO}" in done.err
    hub.commit_faults = [fault]
    assert cli("push", trained, REPO).status == 0


@pytest.mark.parametrize(
    ("token", "repo", "cause"),
    [
        ("", REPO, "needs a token"),
        ("hf_wrong", REPO, "401"),
        (TOKEN, "a/b/c", "no repository name"),
    ],
)
def test_train_checks_before_it_starts(
    token, repo, cause, hub, cli, colours, tmp_path, monkeypatch
):
    monkeypatch.setenv("HF_TOKEN", token)
    assert cause in cli("train", colours, "--push", repo, "--out", tmp_path / "m").err
    assert not (tmp_path / "m.run").exists()


@pytest.mark.parametrize(
    ("faults", "told", "not_told"),
    [
        (
            {"card_faults": [({"errors": [{"message": "bad licence"}]}, 400)]},
            "bad licence",
            "login",
        ),
        ({"card_faults": [(b"<html>Bad gateway</html>", 502)] * 3}, "To try again", "<html>"),
        (
            {"commit_faults": [{"content": b"<html>Down</html>", "status": 502}] * 3},
            "502",
            "<html>",
        ),
        (
            {"commit_faults": [{"content": {"error": "Storage limit reached"}, "status": 403}]},
            "Storage limit reached",
            "login",
        ),
    ],
)
def test_a_refusal_is_explained_and_leaves_no_repository(faults, told, not_told, hub, cli, trained):
    vars(hub).update(faults)
    done = cli("push", trained, REPO)
    assert done.status == 1 and told in done.err and not_told not in done.err and not hub.repos


def test_a_repository_that_was_there_outlives_a_refusal(hub, cli, trained):
    hub.repos["model", REPO] = {"private": True, "files": {".gitattributes": b""}, "commits": 0}
    hub.commit_faults = [400]
    assert cli("push", trained, REPO).status == 1 and hub.repos


@pytest.mark.parametrize("header", [{"Retry_After": 41}, {"RateLimit": '"api";r=0;t=40'}])
def test_the_hubs_own_wait_is_followed(header, hub, cli, trained, monkeypatch):
    waits = []
    monkeypatch.setattr(asking, "time", SimpleNamespace(sleep=waits.append))
    hub.commit_faults = [{"content": {}, "status": 429, **header}]
    assert (cli("push", trained, REPO).status, waits) == (0, [41])


@pytest.mark.parametrize(
    ("name", "permission", "may"),
    [
        ("someone", "repo.write", True),
        ("someone", "repo.content.read", False),
        ("someone/other", "repo.write", False),
    ],
)
def test_a_fine_grained_token_is_checked_first(name, permission, may, hub, cli, tmp_path):
    scope = {"entity": {"name": name}, "permissions": [permission, "discussion.write"]}
    hub.token = {"role": "fineGrained", "fineGrained": {"global": [], "scoped": [scope]}}
    done = cli(
        "train", tmp_path / "nothing", "--push", REPO, "--model", tmp_path, "--out", tmp_path / "m"
    )
    assert ("may not write" not in done.err) == may


def test_a_free_account_gets_a_static_space(hub, cli, trained):
    hub.is_paid, command = False, ("push", trained, REPO, "--space", "someone/app")
    done = cli(*command)
    assert done.status == 0 and "require a PRO subscription" in done.err
    space = hub.repos["space", "someone/app"]
    assert (space["sdk"], space["private"]) == ("static", True)
    assert {"index.html", "classifier.onnx"} < space["files"].keys()
    space["private"] = False
    assert "hands the model to every visitor" in cli(*command, "--public").err
    hub.repos["model", REPO] |= {"private": False, "gated": "manual"}
    assert f"{REPO} is gated" in cli(*command, "--public").err
    assert space["commits"] == 1


def test_a_model_of_deep_images_gets_no_static_space(hub, cli, tmp_path):
    folder = save_tiny("vit", tmp_path / "m", Preprocessing((32, 32), scaling=Scaling(12)))
    done = cli("push", folder, REPO, "--space", "someone/app", "--static")
    assert "needs a Gradio Space" in done.err and list(hub.repos) == [("model", REPO)]


@pytest.mark.parametrize(
    ("scaling", "shape"),
    [
        (Scaling(12), (36, 40)),
        (Scaling(12), (36, 40, 3)),
        (Scaling(12, ((100, 900), (0, 3000), (50, 4000)), (4, 1, 2)), (5, 36, 40)),
        (Scaling(12, None, (2, 1)), (2, 36, 40)),
    ],
)
def test_the_cards_snippet_is_right_for_deep_images(scaling, shape, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = save_tiny("vit", tmp_path / "m", Preprocessing((32, 32), scaling=scaling))
    values = np.random.default_rng(0).integers(4096, size=shape, dtype=np.uint16)
    tifffile.imwrite(
        "photo.tif",
        values,
        photometric="rgb" if shape[-1] == 3 else "minisblack",
        metadata={"axes": {2: "YX", 3: "YXS" if shape[-1] == 3 else "CYX"}[len(shape)]},
    )
    snippet = re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.S)[1]
    printed = []
    exec(snippet.replace(card.MODEL_PLACEHOLDER, "m"), {"print": printed.append})
    wanted = Classifier.from_pretrained(folder, dtype="float32").predict("photo.tif")
    assert printed[0] == [
        each | {"score": pytest.approx(each["score"], abs=0.005)} for each in wanted
    ]


def test_the_card_names_the_versions_that_the_package_needs(trained):
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    named = re.findall(r"`(\w+>=[\d.]+)`", (trained / "README.md").read_text())
    assert len(named) == 3 and set(named) < set(needed)


def test_a_failed_push_leaves_the_trained_model(hub, cli, tiny, colours, tmp_path):
    hub.commit_faults = [500] * 3
    done = cli(
        "train",
        colours,
        "--model",
        tiny["vit"],
        "--effort",
        "fast",
        "--push",
        REPO,
        "--out",
        tmp_path / "m",
    )
    assert cli(*done.err.rpartition("To try again: hf-vit")[2].split()).status == 0
    assert "model.safetensors" in hub.repos["model", REPO]["files"]


def test_cached_models_work_offline_and_others_get_one_line(hub, cli, trained, colours):
    script = f"""
from huggingface_hub import constants
from hf_vit.cli import main
for constants.HF_HUB_OFFLINE in (False, True):
    for model in ("{REPO}", "someone/unknown"):
        print("status", main(["predict", model, r"{colours / "test/red/0.png"}"]))
"""
    cli("push", trained, REPO)
    done = python("-c", script)
    assert re.findall(r"status (\d)", done.stdout) == ["0", "1", "0", "1"]
    unknown, offline = done.stderr.splitlines()
    assert "is not on the Hub" in unknown and "cannot be reached" in offline


def test_a_gated_model_says_so(cli, hub, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(
        constants,
        "HUGGINGFACE_CO_URL_TEMPLATE",
        hub.url + "/{repo_id}/resolve/{revision}/{filename}",
    )
    hub.repos["model", "lab/gated"] = {
        "private": False,
        "gated": True,
        "files": {"config.json": b"{}"},
    }
    done = cli("convert", "lab/gated", "--out", tmp_path / "m")
    assert done.status == 1 and "is gated" in done.err and "hf auth login" in done.err


@pytest.mark.parametrize(
    ("fields", "shown", "may_be_public"),
    [
        ("license: cc-by-nc-nd-4.0", "cc-by-nc-nd-4.0](https://huggingface.co/lab/base)", False),
        (
            "license: other\nlicense_name: lab-terms\nlicense_link: TERMS (1).md",
            "lab-terms](https://huggingface.co/lab/base/blob/main/TERMS%20%281%29.md)",
            True,
        ),
    ],
)
def test_the_bases_licence_passes_on(
    fields, shown, may_be_public, cli, hub, tiny, colours, tmp_path
):
    base = shutil.copytree(tiny["vit"], tmp_path / "base")
    (base / "README.md").write_text(f"---\nbase_model: lab/base\n{fields}\n---\n")
    train = ("train", colours, "--model", base, "--effort", "fast", "--out")
    assert cli(*train, tmp_path / "m").status == 0
    card = (tmp_path / "m/README.md").read_text()
    assert shown in html.unescape(card) and fields.splitlines()[0] in card
    pushed = cli("push", tmp_path / "m", REPO, "--public")
    assert (pushed.status == 0) == bool(hub.repos) == may_be_public
    if not may_be_public:
        assert "does not allow sharing" in pushed.err
        assert cli(*train, tmp_path / "n", "--push", REPO, "--public").status == 1
        assert not (tmp_path / "n").exists() and cli("push", tmp_path / "m", REPO).status == 0
