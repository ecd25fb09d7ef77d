"""Every feature through every interface, on an input and on ten times it: breadth.py [WORD ...]

Words choose among the columns and rows, as in `breadth.py Swin "1,000 classes" predict`.
The models are small, so that whatever surrounds them shows. Each run has a fork whose libraries
are imported already; the last table has the whole processes.
"""

import json
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from common import header, in_fork, row, whole_process
from synthetic import make_checkpoint, make_images

from hf_vit import cli

os.environ.update(cli.ENVIRONMENT)  # for the peers too

import breadth_peers as peers
import numpy as np
import onnxruntime
from breadth_peers import SLIDE_TILE, Told
from PIL import Image
from slides import save_mosaic

from hf_vit import Classifier, finetune
from hf_vit.demo.serve import launch, load_models
from hf_vit.demo.teach.cards import Cards
from hf_vit.demo.teach.server import opened

VIT = {"hidden_size": 192, "num_hidden_layers": 4, "num_attention_heads": 3}
STOCK = {
    "ViT": ("vit", VIT | {"intermediate_size": 768}),
    "Linformer": ("vit", VIT | {"intermediate_size": 768}),
    "Swin": ("swin", {"embed_dim": 32, "depths": [2, 2, 2], "num_heads": [1, 2, 4]}),
    "VT": (
        "resnet",
        {"hidden_sizes": [32, 64, 128, 256], "depths": [1] * 4, "layer_type": "basic"},
    ),
}
# Images and classes of the small input and of the large, the images' size, and the model's.
INPUTS = {
    "384 px": ((16, 2), (160, 2), (500, 400), 384),
    "1,000 classes": ((400, 100), (4000, 1000), (32, 32), 32),
    "12 MP": ((8, 2), (80, 2), (4000, 3000), 224),
}
COLUMNS = [(name, "384 px") for name in STOCK] + [("ViT", name) for name in list(INPUTS)[1:]]
# Within this ratio, noise could decide. Both sides then run again, and the better times count.
CLOSE = 1.2
# The others do not depend on the architecture, and run for the ViT alone.
BY_ARCHITECTURE = ("train full", "predict, Python", "explain, Python", "convert", "export")
ENDPOINTS = ("classify", "explain", "attention", "compare", "batch", "tiles")


class Case(NamedTuple):
    folder: Path
    few: list[Path]  # for what works on one image at a time
    stock: Path
    side: int
    work: Path
    architecture: str

    @property
    def epochs(self) -> int:
        """For tuning and its peer."""
        return 6 if self.architecture == "VT" else 3

    @property
    def table(self) -> Path:
        return self.folder.with_suffix(".csv")

    @property
    def files(self) -> list[str]:
        return sorted(map(str, self.folder.glob("*/*")))

    @property
    def slide(self) -> Path:
        return self.work / "slide.tif"

    def out(self) -> str:
        return tempfile.mkdtemp(dir=self.work)


def command(*words: object) -> None:
    if cli.main([*map(str, words)]):
        raise RuntimeError(f"Failed: {words}")


def convert(case: Case, out: Any = None) -> None:
    distil = ("--to", "linformer", "--data", case.table, "--steps", len(case.few))
    command(
        "convert",
        case.stock,
        "--out",
        out or case.out(),
        *distil * (case.architecture == "Linformer"),
    )


def prepare(case: Case) -> None:
    convert(case, case.work / "base")
    finetune(case.table, case.work / "model", model=case.work / "base", effort="fast", mpp=0.5)
    # Ten or a hundred tiles of tissue, in a quarter of a slide.
    Image.open(case.few[0]).resize((SLIDE_TILE, SLIDE_TILE)).save(tile := case.work / "tile.png")
    places = list(np.ndindex(len(case.few), 10))
    save_mosaic(
        case.slide, dict.fromkeys(places, tile), 20 * SLIDE_TILE, 2 * len(case.few) * SLIDE_TILE
    )


def train(case: Case, effort: str, in_python: bool = False) -> Told:
    """At the peer's size. `balanced` is made to tune, as its peer does."""
    options: dict[str, Any] = {"effort": effort, "image_size": case.side}
    options |= {} if effort == "fast" else {"epochs": case.epochs}
    options |= {"stages": "probe,tune,blend,refit,keep-better"} if effort == "balanced" else {}
    base, out = case.work / "base", Path(case.out())
    if in_python:
        finetune(case.table, out, model=base, **options)
    else:
        flags = [f"--{name}={value}" for name, value in options.items()]
        command("train", case.table, "--model", base, *flags, "--out", out)
    return Told(accuracy=json.loads((out / "metrics.json").read_text())["accuracy"])


def run_onnx(case: Case) -> Told:
    command("export", case.work / "model", "--out", out := case.out())
    session = onnxruntime.InferenceSession(f"{out}/classifier.onnx")
    return peers.timed(
        lambda f: session.run(None, {"image": np.asarray(Image.open(f))}), case.files
    )


def teach(case: Case) -> None:
    """Its first page, and one correction."""
    with opened(case.work / "model") as lesson:
        Cards(lesson).review()
        example = next(iter(lesson.state.labelled.values()))
        lesson.label({example.digest: "class1"})
        lesson.fit()
        lesson.undo()


def explain(case: Case) -> None:
    classifier = Classifier.from_pretrained(case.work / "model")
    for file in case.few:
        classifier.explain(file).overlay()


def demo_url(case: Case) -> str:
    return launch(load_models([case.work / "model"])).local_url


def on_model(name: str, words: Callable[[Case], list[Any]]) -> Callable[[Case], None]:
    return lambda case: command(name, case.work / "model", *words(case))


def in_python(method: str) -> Callable[[Case], Any]:
    return lambda case: getattr(Classifier.from_pretrained(case.work / "model"), method)(case.files)


# Each row's function, and its peer's.
ROWS: dict[str, tuple[Callable[[Case], Any], Callable[..., Any] | None]] = {
    "inspect": (lambda case: command("inspect", case.folder), peers.inspect),
    "train fast": (partial(train, effort="fast"), peers.probe),
    "train fast, Python": (partial(train, effort="fast", in_python=True), peers.probe),
    "train balanced": (partial(train, effort="balanced"), peers.tune),
    "train full": (partial(train, effort="full"), peers.tune),
    "predict, CLI": (on_model("predict", lambda case: [case.folder]), peers.predict),
    "predict, Python": (in_python("predict"), peers.predict),
    "predict, pipeline": (lambda case: peers.predict(case, case.work / "model"), peers.predict),
    "evaluate": (
        on_model("evaluate", lambda case: [case.folder, "--keep-trained", "--out", case.out()]),
        peers.predict,
    ),
    "predict, slide": (
        on_model("predict", lambda c: [c.slide, "--tile", SLIDE_TILE, "--out", f"{c.out()}/t.csv"]),
        peers.tiles,
    ),
    "embed, CLI": (
        on_model("embed", lambda case: [case.folder, "--out", f"{case.out()}/e.parquet"]),
        peers.embed,
    ),
    "embed, Python": (in_python("embed"), peers.embed),
    "explain, CLI": (
        on_model("explain", lambda case: [*case.few, "--out", case.out()]),
        peers.explain_to_files,
    ),
    "explain, Python": (explain, peers.explain),
    "convert": (convert, None),
    "optimize": (
        on_model(
            "optimize",
            lambda c: ["--data", c.table, "--max-drop", 25, "--minutes", 0.5, "--out", c.out()],
        ),
        None,
    ),
    "export": (on_model("export", lambda case: ["--out", case.out()]), peers.export),
    "classifier.onnx": (run_onnx, peers.run_onnx),
    "teach": (teach, None),
    "demo, plain HTTP": (
        lambda case: peers.posts(demo_url(case), case),
        partial(peers.demo, name="classify"),
    ),
    **{
        f"demo /{name}": (
            lambda case, name=name: peers.requests(demo_url(case), case, name),
            partial(peers.demo, name=name) if name in ("classify", "explain", "batch") else None,
        )
        for name in ENDPOINTS
    },
}


class Measured(NamedTuple):
    seconds: float
    gigabytes: float
    accuracy: float | None

    def __str__(self) -> str:
        return f"{self.seconds:.1f}" + ("" if self.accuracy is None else f" ({self.accuracy:.0%})")


def _quietly(case: Case, title: str, side: int) -> Told:
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere), redirect_stderr(nowhere):
        value = (ROWS[title][side] if title else prepare)(case)
    return value if isinstance(value, Told) else Told()


def measure(case: Case, title: str, peer: bool = False) -> Measured:
    told, seconds, peak = in_fork(_quietly, case, title, peer)
    return Measured(told.seconds or seconds, peak / 1024, told.accuracy)


def table(architecture: str, name: str, titles: list[str], scratch: Path) -> None:
    *counts, size, side = INPUTS[name]
    kind, config = STOCK[architecture]
    cases = []
    for (images, classes), few in zip(counts, (1, 10), strict=True):
        make_images(folder := scratch / str(images), images, classes, size)
        (work := scratch / f"work{images}").mkdir()
        make = partial(make_checkpoint, work / "stock", kind, side, num_labels=classes, **config)
        stock = in_fork(make).value
        files = sorted(folder.glob("*/*"))[:few]
        cases.append(Case(folder, files, stock, side, work, architecture))
        measure(cases[-1], "")
    header([f"{architecture}, {name}", "Small, s", "Large, s", "GB", "Peer, s", "GB", "Ratio"])
    by_peer: dict[Any, Measured] = {}
    for title in titles:
        small, large = (measure(case, title) for case in cases)
        against = ["", "", ""]
        if peer := ROWS[title][1]:
            theirs = by_peer.get(peer) or measure(cases[1], title, peer=True)
            if 1 / CLOSE < theirs.seconds / large.seconds < CLOSE:
                large = min(large, measure(cases[1], title))
                theirs = min(theirs, measure(cases[1], title, peer=True))
            by_peer[peer] = theirs
            against = [theirs, f"{theirs.gigabytes:.1f}", f"{theirs.seconds / large.seconds:.1f}×"]
        row(title, small, large, f"{large.gigabytes:.1f}", *against)


def start_up(scratch: Path) -> None:
    stock = in_fork(partial(make_checkpoint, scratch / "stock", "vit", 32, **VIT)).value
    table = make_images(scratch / "images", 8, 2, (32, 32))
    photo, ours = scratch / "images/class0/0.jpg", ("-m", "hf_vit")
    pipeline = "import sys, transformers as t; t.pipeline('image-classification', sys.argv[1])"
    recipe = Path(__file__).with_name("stock_recipe.py")

    def best_of_three(words: list[Any]) -> float:
        return min(whole_process(*words).seconds for _ in range(3))

    header(["Whole process", "Seconds", "Peer"])
    for title, words, peer in [
        ("`--help`", [*ours, "--help"], None),
        ("`inspect`, 8 images", [*ours, "inspect", table], None),
        (
            "`predict`, 1 image",
            [*ours, "predict", stock, photo],
            ["-c", f"{pipeline}(sys.argv[2])", stock, photo],
        ),
        (
            "`train`, 8 images",
            [*ours, "train", table, "--model", stock, "--out", scratch / "out", "--overwrite"],
            [recipe, table, "1e-4", scratch / "peer", stock, 3, 32],
        ),
    ]:
        row(
            title,
            *(f"{best_of_three(each):.2f}" if each else "" for each in (words, peer)),
        )


def main(words: list[str]) -> None:
    for module in ("train.tune", "train.distill", "optimize.run", "inference.onnx.graphs"):
        import_module(f"hf_vit.{module}")
    titles = [title for title in ROWS if any(word in title for word in words)] or list(ROWS)
    columns = [each for each in COLUMNS if set(each) & set(words)] or COLUMNS
    for architecture, name in columns:
        own = [title for title in titles if architecture == "ViT" or title in BY_ARCHITECTURE]
        with tempfile.TemporaryDirectory() as scratch:
            table(architecture, name, own, Path(scratch))
    with tempfile.TemporaryDirectory() as scratch:
        start_up(Path(scratch))


if __name__ == "__main__":
    main(sys.argv[1:])
