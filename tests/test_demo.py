import csv
import shutil
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from gradio_client import handle_file
from gradio_client.exceptions import AppError
from helpers import connect, encoded, picture
from PIL import Image
from test_images import png_header

from hf_vit import HfVitError
from hf_vit.demo.serve import examples_for
from hf_vit.demo.service import upload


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


def post(url, data=None, **files):
    return httpx.post(f"{url}classify", data=data, files=files or None, timeout=120, verify=False)


def test_plain_http_gives_each_client_its_own_answer(demo):
    url, classifiers = demo
    photos = [picture((10 * n, 250 - 10 * n, 120), n) for n in range(24)]
    with ThreadPoolExecutor(8) as pool:
        replies = pool.map(lambda photo: post(url, image=encoded(photo)).json(), photos)
    for reply, answer in zip(replies, classifiers["model"].answers(photos), strict=True):
        assert (reply["label"], reply["verdict"]) == (answer.label, answer.verdict)
        assert reply["score"] == reply["top"][0]["score"] == pytest.approx(answer.score, abs=0.01)
    assert post(url, {"model": "swin"}, image=encoded(photos[0])).json()["model"] == "swin"


def test_plain_http_refuses_in_words(demo, monkeypatch):
    url, photo = demo[0], encoded(picture())
    for reply, words in [
        (post(url, image=("bad.jpg", b"words")), "bad.jpg: is not an image"),
        (post(url, photo=photo), "field `image`"),
        (post(url, {"model": "other"}, image=photo), "Choose one of these models"),
    ]:
        assert reply.status_code == 400 and words in reply.json()["error"]
    monkeypatch.setattr("hf_vit.demo.http.MAX_UPLOAD_MB", 0)
    assert post(url, image=photo).status_code == 413


def test_examples_suit_the_model_and_stay_private(demo, trained):
    own, other = demo[1].values()
    assert {each.parent for each in examples_for([own, other], is_private=True)} == {
        trained.with_suffix(".run") / "examples"
    }
    assert examples_for([own], is_private=False) == []
    assert len(examples_for([other], is_private=False)) == 3


@pytest.mark.parametrize("flags", [[], ["--share"]])
def test_only_share_makes_a_public_link(flags, cli, trained, monkeypatch):
    launched = {}

    def note_and_stop(self, **options):
        launched.update(options)
        raise HfVitError("stopped")

    monkeypatch.setenv("GRADIO_TEMP_DIR", "")
    monkeypatch.setattr("gradio.Blocks.launch", note_and_stop)
    cli("demo", trained, *flags)
    assert (launched["share"], launched["server_name"]) == (bool(flags), "127.0.0.1")
