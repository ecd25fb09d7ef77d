"""The static Space in a browser. It needs `npm install --prefix .venv onnxruntime-web`."""

import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from helpers import COLOURS, HOSTILE, class_folders, picture
from playwright.sync_api import expect

from hf_vit import Classifier, finetune
from hf_vit.demo.static import browser_model
from hf_vit.weights.load import load_model
from hf_vit.weights.space import static_files

RUNTIME = Path(sys.prefix, "node_modules/onnxruntime-web/dist")


@pytest.mark.skipif(not RUNTIME.exists(), reason="needs onnxruntime-web")
def test_the_page_answers_as_predict_does(visit, tiny, tmp_path):
    class_folders(tmp_path / "data", 16, names=("blue", "green", HOSTILE))
    model = finetune(tmp_path / "data", tmp_path / "m", model=tiny["vit"], effort="fast")
    classifier = Classifier.from_pretrained(model, device="cpu", dtype="float32")
    for name, content in (static_files("a/b") | browser_model(load_model(model))).items():
        (tmp_path / name).write_bytes(content)
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        page = visit("about:blank")
        page.route(
            "https://cdn.jsdelivr.net/npm/onnxruntime-web@*/dist/*",
            lambda route: route.fulfill(path=RUNTIME / route.request.url.rpartition("/")[2]),
        )
        page.goto(f"http://127.0.0.1:{server.server_port}")
        expect(page.get_by_role("status")).to_have_text("Ready.")
        server.shutdown()
    for number, colour in enumerate([COLOURS["red"], (255, 255, 255)]):
        picture(colour, 5).save(file := tmp_path / f"{number}.png")
        [answer] = classifier.answers(file)
        page.get_by_label("Photo", exact=True).set_input_files(file)
        expect(page.locator("#verdict")).to_contain_text(answer.verdict.capitalize())
        expect(page.locator("li span").first).to_have_text(answer.label)
        shown = float(page.locator("li b").first.inner_text().rstrip("%"))
        assert shown == pytest.approx(100 * answer.score, abs=1)
    page.get_by_role("button", name="Show why").click()
    expect(page.get_by_role("status")).to_contain_text("Orange marks")
    page.get_by_label("Photo", exact=True).set_input_files(tmp_path / "labels.json")
    expect(page.get_by_role("status")).to_contain_text("cannot read that file")
    assert page.title() == "hf-vit"
