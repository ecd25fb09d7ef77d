import csv
import shutil
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
from gradio_client import handle_file
from gradio_client.exceptions import AppError
from helpers import COLOURS, connect, encoded, picture, save_tiny
from PIL import Image
from test_images import png_header

from hf_vit import HfVitError
from hf_vit.demo.serve import launch, load_models
from hf_vit.demo.service import upload

HOSTILE = "<img src=x onerror=document.title=1>"


@pytest.fixture(scope="module")
def demo(trained, tmp_path_factory):
    swin = save_tiny(
        "swin", tmp_path_factory.mktemp("demo") / "swin", labels=[HOSTILE, "crane", "crane"]
    )
    classifiers = load_models([trained, swin])
    app = launch(classifiers)
    yield app.local_url, classifiers
    app.close()


@pytest.fixture(scope="module")
def client(demo):
    return connect(demo[0])


def test_every_endpoint_answers(demo, client, colours, tmp_path):
    red = handle_file(colours / "test/red/0.png")
    assert demo[0].startswith("http://127.0.0.1:")
    names = {"/classify", "/explain", "/attention", "/compare", "/batch", "/tiles"}
    assert client.view_api(return_format="dict")["named_endpoints"].keys() == names
    top, overlay = client.predict(red, label="blue", api_name="/explain")
    assert top[0]["label"] == "red" and Image.open(overlay).size == (40, 36)
    assert Image.open(client.predict(red, "swin", 1, 0, 5, 5, api_name="/attention")).size == (
        40,
        36,
    )
    assert [row["model"] for row in client.predict(red, api_name="/compare")] == ["model", "swin"]
    assert client.predict(red, api_name="/tiles")[1] == {"red": 1}
    (tmp_path / "notes.txt").write_text("words")
    uploads = [
        shutil.make_archive(tmp_path / "all", "zip", colours / "test"),
        tmp_path / "notes.txt",
    ]
    table, skipped = client.predict([handle_file(each) for each in uploads], api_name="/batch")
    with open(table) as stream:
        assert [row["file"].split("/")[1] == row["label"] for row in csv.DictReader(stream)] == [
            True
        ] * 15
    assert [each["file"] for each in skipped] == ["notes.txt"]


def test_eight_clients_each_get_their_own_answers(demo, tmp_path):
    def visit(visitor):
        client = connect(demo[0])
        files = [tmp_path / f"{visitor}-{n}.png" for n in range(25)]
        for n, file in enumerate(files):
            picture((30 * visitor, 10 * n, 120), n).save(file)
        jobs = [client.submit(handle_file(file), api_name="/classify") for file in files]
        expected = [demo[1]["model"].predict(file)[0]["score"] for file in files]
        return [job.result()[0]["score"] for job in jobs] == pytest.approx(expected, abs=1e-6)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(visit, range(8)))


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"words", "not an image"),
        (encoded(picture(size=(200, 200)), "JPEG")[:3000], "truncated"),
        (png_header(50_000, 50_000), "limit"),
    ],
    ids=["text", "truncated", "huge"],
)
def test_a_bad_upload_gets_a_plain_message(data, reason, client, colours, tmp_path):
    (tmp_path / "bad.jpg").write_bytes(data)
    with pytest.raises(AppError, match=f"^bad.jpg: .*{reason}"):
        client.predict(handle_file(tmp_path / "bad.jpg"), api_name="/classify")
    assert (
        client.predict(handle_file(colours / "test/blue/0.png"), api_name="/classify")[0]["label"]
        == "blue"
    )


def test_visitors_reach_no_other_model_or_file(demo, client, tiny, colours):
    photo = colours / "test/red/0.png"
    with pytest.raises(AppError, match="choices"):
        client.predict(handle_file(photo), str(tiny["vit"]), api_name="/classify")
    with pytest.raises(urllib.error.HTTPError, match="403"):
        urllib.request.urlopen(f"{demo[0]}gradio_api/file={photo}")
    with pytest.raises(HfVitError, match="Upload the image"):
        upload(str(photo))


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium on the PATH")
def test_in_a_browser(demo, colours, tmp_path, monkeypatch):
    from playwright.sync_api import expect, sync_playwright

    classifier, calls, outside = demo[1]["model"], [], []
    explain = classifier.explain
    monkeypatch.setattr(classifier, "explain", lambda *a, **k: calls.append(k) or explain(*a, **k))
    picture(COLOURS["green"], size=(300, 200)).save(tmp_path / "green.png")
    (tmp_path / "bad.jpg").write_text("words")
    expect.set_options(timeout=20_000)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.route(
            lambda url: not url.startswith(demo[0]),
            lambda r: (outside.append(r.request.url), r.abort()),
        )
        page.goto(demo[0])
        page.locator("#image input[type=file]").set_input_files(tmp_path / "bad.jpg")
        expect(page.locator("#view")).to_contain_text("bad.jpg: is not an image")
        page.locator("#image").get_by_role("button", name="Remove Image").click()
        page.locator("#image input[type=file]").set_input_files(tmp_path / "green.png")
        expect(page.locator("#view")).to_contain_text("Evidence for green")
        page.locator("#classes button", has_text="blue").click()
        expect(page.locator("#view")).to_contain_text("Evidence for blue")
        runs = len(calls)
        page.locator("#opacity input[type=range]").fill("0.2")
        expect(page.locator("#view .heat")).to_have_css("opacity", "0.2")
        assert len(calls) == runs

        page.get_by_role("tab", name="Look inside").click()
        page.locator("#inside img").click()
        expect(page.get_by_text("green frame")).to_be_visible()
        assert calls[-1]["point"] == pytest.approx((150, 100), abs=3)

        page.get_by_role("tab", name="Compare").click()
        expect(page.locator("#comparison figure")).to_have_count(2)
        page.get_by_role("tab", name="Batch").click()
        page.locator("#files input[type=file]").set_input_files(
            sorted((colours / "test/red").iterdir())
        )
        expect(page.locator("#files .file")).to_have_count(5)
        page.get_by_role("button", name="Classify all").click()
        expect(page.locator("#summary")).to_contain_text("Classified 5 images")
        with page.expect_download() as download:
            page.get_by_text("Download CSV").click()
        assert download.value.path().read_text().count(",red,") == 5

        page.get_by_role("tab", name="Classify").click()
        page.locator("#model").get_by_text("swin").click()
        page.locator("#classes button", has_text="onerror").click()
        expect(page.locator("#view")).to_contain_text(f"Evidence for {HOSTILE}")
        assert page.title() == "hf-vit" and outside == []
