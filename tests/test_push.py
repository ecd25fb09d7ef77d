import html
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import closing

import pytest
from gradio_client import handle_file
from helpers import COLOURS, ROOT, connect, picture, python
from huggingface_hub import constants
from mock_hub import TOKEN, MockHub

from hf_vit.demo.serve import PRETRAINED
from hf_vit.weights import push
from hf_vit.weights.space import space_files

REPO = "someone/colours"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    server = MockHub()
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
    monkeypatch.setattr(push, "WAITS", (0, 0))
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


def test_a_space_is_pushed_again_unless_it_was_changed(hub, cli, trained):
    command = ("push", trained, REPO, "--space", "someone/app")
    assert cli(*command).status == cli(*command).status == 0
    hub.repos["space", "someone/app"]["files"]["app.py"] += b"# my own change"
    assert "--overwrite" in cli(*command).err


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
