"""The demo's page, in a browser."""

import io
import threading
import time
import zipfile
from pathlib import Path

import numpy as np
import pytest
from gradio.utils import get_upload_folder
from helpers import COLOURS, HOSTILE, encoded, picture, save_slide
from PIL import Image
from playwright.sync_api import expect

GREEN, RED = (encoded(picture(COLOURS[name], size=(300, 200))) for name in ("green", "red"))
HAND_OVER = """(element, [kind, name, bytes]) => {
    const transfer = new DataTransfer();
    transfer.items.add(new File([new Uint8Array(bytes)], name));
    const options = { bubbles: true, cancelable: true };
    element.dispatchEvent(kind === "paste"
        ? new ClipboardEvent(kind, { ...options, clipboardData: transfer })
        : new DragEvent(kind, { ...options, dataTransfer: transfer }));
}"""


@pytest.fixture
def page(visit, demo):
    opened = visit(demo[0])
    expect(opened.locator("#image .examples button").first).to_be_visible()
    return opened


def choose(page, *files, into="#image"):
    listed = [{"name": name, "mimeType": "", "buffer": content} for name, content in files]
    page.locator(f"{into} input[type=file]").set_input_files(listed)


def open_tab(page, name):
    page.get_by_role("tab", name=name).click()


@pytest.fixture
def hold(demo, monkeypatch):
    """The first model's work on slow.png lasts until `release` is set."""
    began, release = threading.Event(), threading.Event()
    classifier = demo[1]["model"]
    explain = classifier.explain

    def held(image, *arguments, **options):
        if image.name == "slow.png":
            began.set()
            release.wait(30)
        return explain(image, *arguments, **options)

    monkeypatch.setattr(classifier, "explain", held)
    yield began, release
    release.set()


def wait_for(page, event):
    deadline = time.monotonic() + 60
    while not event.is_set():
        assert time.monotonic() < deadline
        page.wait_for_timeout(50)


def test_any_class_can_be_explained_and_saved(page):
    view = page.locator("#view")
    choose(page, ("green.png", GREEN))
    expect(view).to_contain_text("model on green.png")
    expect(view).to_contain_text("Evidence for green")
    page.locator("#classes button", has_text="blue").click()
    expect(view).to_contain_text("Evidence for blue")
    page.locator("#opacity input[type=range]").fill("0")
    with page.expect_download() as download:
        page.get_by_text("Save the overlay").click()
    saved = np.asarray(Image.open(download.value.path()).convert("RGB"))
    assert saved.shape == (200, 300, 3)
    assert saved.mean((0, 1)) == pytest.approx(COLOURS["green"], abs=3)

    page.locator("#model").get_by_text("swin").click()
    expect(view).to_contain_text("swin on green.png")
    for name in ("kind 5", "kind 0", HOSTILE):
        page.locator("#target input").click()
        page.get_by_role("option", name=name).click()
        expect(view).to_contain_text(f"Evidence for {name}")
    assert page.title() == "hf-vit"
    page.locator("#image").get_by_text("Clear").click()
    expect(view).to_contain_text("Add an image")
    expect(page.locator("#classes button")).to_have_count(0)


@pytest.mark.parametrize(("tab", "view"), [("Classify", "#view"), ("Compare", "#comparison")])
def test_a_slow_result_does_not_replace_a_later_one(tab, view, page, hold):
    began, release = hold
    choose(page, ("slow.png", RED))
    open_tab(page, tab)
    wait_for(page, began)
    choose(page, ("green.png", GREEN))
    page.wait_for_timeout(1500)
    release.set()
    expect(page.locator(view)).to_contain_text("on green.png")
    page.wait_for_timeout(1000)
    expect(page.locator(view)).not_to_contain_text("slow.png")


def test_look_inside_follows_its_controls(page, demo):
    caption, picture_shown = page.locator("#caption"), page.locator("#inside img")
    page.locator("#model").get_by_text("swin").click()
    choose(page, ("green.png", GREEN))
    open_tab(page, "Look inside")
    expect(caption).to_contain_text("swin on green.png, block 3")
    slider = page.locator("#block input[type=range]")
    for block in "0123210":
        slider.fill(block)
    expect(caption).to_contain_text("block 0")
    expect(slider).to_have_value("0")
    picture_shown.click()
    expect(caption).to_contain_text("green frame")
    box = picture_shown.bounding_box()
    picture_shown.click(position={"x": box["width"] * 0.12, "y": box["height"] / 2})  # hatched
    expect(caption).to_contain_text("Click a patch")
    page.locator("#block").get_by_test_id("reset-button").click()
    expect(caption).not_to_contain_text("block 0")
    choose(page, ("bad.jpg", b"words"))
    expect(caption).to_contain_text("bad.jpg: is not an image")
    expect(picture_shown).to_have_count(0)


def test_every_way_to_give_an_image(page):
    view, preview = page.locator("#view"), page.locator("#preview img")
    photo = picture(COLOURS["blue"])
    for name, kind in (("IMG.HEIC", "HEIF"), ("scan.tif", "TIFF")):
        choose(page, (name, encoded(photo, kind)))
        expect(view).to_contain_text(f"on {name}")
        expect(preview).to_have_js_property("naturalWidth", 40)
    page.locator("#preview").evaluate(HAND_OVER, ["drop", "paper.pdf", list(b"%PDF-1.4")])
    expect(page.locator("#preview")).to_contain_text("paper.pdf: is not an image")
    page.locator("body").evaluate(HAND_OVER, ["paste", "pasted.png", list(encoded(photo))])
    expect(view).to_contain_text("on pasted.png")
    page.get_by_role("button", name="Camera").click()
    expect(page.locator(".camera video")).not_to_have_js_property("videoWidth", 0)
    page.get_by_text("Take the photo").click()
    expect(view).to_contain_text("on camera.jpg")
    page.set_viewport_size({"width": 390, "height": 700})
    page.locator("#image .examples button").first.click()
    expect(view).to_contain_text("on example 1")
    expect(view.locator(".heat")).to_be_in_viewport()


def test_a_batch_names_every_file_and_goes_with_its_inputs(page):
    open_tab(page, "Batch")
    summary, listed = page.locator("#summary"), page.locator("#files .file")
    broken = [(f"broken{n}.jpg", b"words %d" % n) for n in range(12)]
    choose(page, ("IMG_1.png", GREEN), ("IMG_1.png", RED), *broken, into="#files")
    expect(listed).to_have_count(14)
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as more:
        for name, content in {"a.png": encoded(picture()), "a.txt": "", "inner.zip": ""}.items():
            more.writestr(name, content)
    listed.first.evaluate(HAND_OVER, ["drop", "more.zip", list(archive.getvalue())])
    expect(listed).to_have_count(15)
    page.get_by_role("button", name="Classify all").click()
    expect(summary).to_contain_text("Classified 3 images with model")
    for name in ("broken11.jpg", "more.zip/a.txt", "more.zip/inner.zip"):
        expect(summary).to_contain_text(name)
    with page.expect_download() as download:
        page.get_by_text("Download CSV").click()
    table = download.value.path().read_text()
    assert "IMG_1.png (file 1),green" in table and "IMG_1.png (file 2),red" in table
    listed.first.get_by_role("button").click()
    expect(summary).to_be_empty()
    with pytest.raises(Exception, match="Timeout"), page.expect_download(timeout=1000):
        page.get_by_text("Download CSV").click(force=True)


def test_a_map_goes_with_its_inputs_and_expiry_is_explained(page):
    view = page.locator("#map")
    choose(page, ("expiring.png", RED))
    open_tab(page, "Large image")
    expect(page.locator("#preview img")).to_be_visible()
    page.get_by_role("button", name="Map the image").click()
    expect(view).to_contain_text("red 100%")
    page.locator("#model").get_by_text("swin").click()
    expect(view.locator("img")).to_have_count(0)
    for file in Path(get_upload_folder()).glob("*/expiring.png"):
        file.unlink()
    page.get_by_role("button", name="Map the image").click()
    expect(view).to_contain_text("expiring.png has expired")
    choose(page, ("expiring.png", RED))
    expect(view).not_to_contain_text("expired")


def test_a_click_on_a_slides_map_shows_that_tile(page, tmp_path):
    image = Image.new("RGB", (1040, 1040), "white")
    image.paste(picture(COLOURS["red"], size=(80, 80)), (480, 480))
    choose(page, ("case.tiff", save_slide(tmp_path / "case.tiff", image).read_bytes()))
    expect(page.locator("#preview img")).to_be_visible()
    expect(page.locator("#view")).to_contain_text("is a whole slide")
    open_tab(page, "Large image")
    page.get_by_role("button", name="Map the image").click()
    expect(page.locator("#map")).to_contain_text("4 tiles of 40 px")
    page.locator("#tiles img").click()
    expect(page.locator("#tile")).to_contain_text("case.tiff at ")
    expect(page.locator("#tile")).to_contain_text("Evidence for red")
