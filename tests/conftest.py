import os

for name, value in {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "GRADIO_ANALYTICS_ENABLED": "False",
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "HF_HUB_ETAG_TIMEOUT": "600",  # for the stock loaders; see hf_vit/data/hub_timeouts.py
}.items():
    os.environ[name] = value
if "PYTEST_XDIST_WORKER" in os.environ:  # The workers share the cores.
    os.environ["OMP_NUM_THREADS"] = "1"

import json  # noqa: E402
import shutil  # noqa: E402
from pathlib import Path  # noqa: E402
from types import SimpleNamespace  # noqa: E402

import pytest  # noqa: E402
import torch  # noqa: E402
from helpers import DESIGNS, HOSTILE, class_folders, save_tiny  # noqa: E402

from hf_vit import finetune  # noqa: E402
from hf_vit.cli import main  # noqa: E402
from hf_vit.data.preprocess import Preprocessing  # noqa: E402


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("HF_VIT_DATA"):
        pytest.skip("HF_VIT_DATA does not name the real images")
    return Path(os.environ["HF_VIT_DATA"]).resolve()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A saved classifier of each architecture, with random weights."""
    root = tmp_path_factory.mktemp("tiny")
    return {name: save_tiny(name, root / name) for name in DESIGNS}


@pytest.fixture(scope="session")
def colours(tmp_path_factory):
    """Three classes that any model can learn, with a test split."""
    root = tmp_path_factory.mktemp("colours")
    class_folders(root / "train", 16)
    class_folders(root / "test", 5, seed=1)
    return root


@pytest.fixture(scope="session")
def trained(tiny, colours, tmp_path_factory):
    out = tmp_path_factory.mktemp("trained") / "model"
    return finetune(colours, out, model=tiny["vit"], effort="fast", image_size=32)


@pytest.fixture(scope="module")
def demo(trained, tmp_path_factory):
    """Its address, and its classifiers by name."""
    from hf_vit.demo.serve import launch, load_models

    folder = tmp_path_factory.mktemp("demo") / "swin"
    labels = [HOSTILE, "crane", "crane", *(f"kind {n}" for n in range(6))]
    cropping = Preprocessing((32, 32), resize=32)
    classifiers = load_models([trained, save_tiny("swin", folder, cropping, labels=labels)])
    app = launch(classifiers)
    yield app.local_url, classifiers
    app.close()


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("needs Chromium on the PATH")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=30_000)
    camera = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=camera)


@pytest.fixture
def visit(browser):
    """Opens a page, which must ask no other site for anything, and raise no script error."""
    context, faults = browser.new_context(), []

    def refuse(route):
        faults.append(route.request.url)
        route.abort()

    def open_page(url):
        page = context.new_page()
        page.route(lambda asked: not asked.startswith("http://127.0.0.1:"), refuse)
        page.on("pageerror", faults.append)
        page.goto(url)
        return page

    yield open_page
    context.close()
    assert faults == []


@pytest.fixture
def cli(capsys):
    def run(*words):
        capsys.readouterr()
        try:
            status = main([str(word) for word in words])
        except SystemExit as stop:
            status = stop.code
        out, err = capsys.readouterr()
        facts = json.loads(out) if "--json" in words and out else None
        return SimpleNamespace(status=status, out=out, err=err, json=facts)

    return run
