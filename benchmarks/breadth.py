"""Every feature through every interface, on an input and on ten times it: breadth.py [WORD ...]

Words choose among the columns and rows, as in `breadth.py Swin "1,000 classes" predict`.
The models are small, so that whatever surrounds them shows. Each cell runs in a fork that has its
libraries imported already; the last table has the whole processes. A cell reads: seconds for the
small input → for the large, peak GB; **the peer's time over ours**, the peer's peak GB.
"""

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

from hf_vit import Classifier, finetune
from hf_vit.demo.serve import launch, load_models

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
EFFORTS = ("fast", "balanced", "full")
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
        """For `full` and its peer."""
        return 6 if self.architecture == "VT" else 3

    @property
    def table(self) -> Path:
        return self.folder.with_suffix(".csv")

    @property
    def files(self) -> list[str]:
        return sorted(map(str, self.folder.glob("*/*")))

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
    finetune(case.table, case.work / "model", model=case.work / "base", effort="fast")


def train(case: Case, effort: str, interface: str) -> None:
    options = {"effort": effort} | ({"epochs": case.epochs} if effort == "full" else {})
    flags = [f"--{name}={value}" for name, value in options.items()]
    base, out = case.work / "base", case.out()
    if interface == "Python":
        finetune(case.table, out, model=base, **options)
    else:
        command("train", case.table, "--model", base, *flags, "--out", out)


def explain(case: Case) -> None:
    classifier = Classifier.from_pretrained(case.work / "model")
    for file in case.few:
        classifier.explain(file).overlay()


def endpoint(case: Case, name: str) -> float:
    return peers.requests(launch(load_models([case.work / "model"])).local_url, case, name)


def on_model(name: str, words: Callable[[Case], list[Any]]) -> Callable[[Case], None]:
    return lambda case: command(name, case.work / "model", *words(case))


# Each row's function, and its peer's. One that returns a number has timed itself.
ROWS: dict[str, tuple[Callable[[Case], Any], Callable[..., Any] | None]] = {
    "inspect": (lambda case: command("inspect", case.folder), peers.inspect),
    **{
        f"train {effort}, {way}": (partial(train, effort=effort, interface=way), peers.train)
        for effort in EFFORTS
        for way in ("CLI", "Python")
    },
    "predict, CLI": (on_model("predict", lambda case: [case.folder]), peers.predict),
    "predict, Python": (
        lambda case: Classifier.from_pretrained(case.work / "model").predict(case.files),
        peers.predict,
    ),
    "predict, pipeline": (lambda case: peers.predict(case, case.work / "model"), peers.predict),
    "evaluate": (
        on_model("evaluate", lambda case: [case.folder, "--keep-trained", "--out", case.out()]),
        peers.predict,
    ),
    "explain, CLI": (
        on_model("explain", lambda case: [*case.few, "--out", case.out()]),
        peers.explain_to_files,
    ),
    "explain, Python": (explain, peers.explain),
    "convert": (convert, None),
    "optimize": (on_model("optimize", lambda c: ["--data", c.table, "--out", c.out()]), None),
    "export": (on_model("export", lambda case: ["--out", case.out()]), peers.export),
    **{
        f"demo /{name}": (
            partial(endpoint, name=name),
            partial(peers.demo, name=name) if name in ("classify", "explain", "batch") else None,
        )
        for name in ENDPOINTS
    },
}


def _quietly(case: Case, title: str, side: int) -> float | None:
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere), redirect_stderr(nowhere):
        value = (ROWS[title][side] if title else prepare)(case)
    return value if isinstance(value, float) else None


def measure(case: Case, title: str, peer: bool = False) -> tuple[float, float]:
    own_time, seconds, peak = in_fork(_quietly, case, title, peer)
    return own_time or seconds, peak


def column(architecture: str, name: str, titles: list[str], scratch: Path) -> list[str]:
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
    cells, by_peer = [], {}
    for title in titles:
        (small, _), (large, peak) = (measure(case, title) for case in cases)
        against, peer = "", ROWS[title][1]
        if peer:
            theirs, their_peak = by_peer.get(peer) or measure(cases[1], title, peer=True)
            if 1 / CLOSE < theirs / large < CLOSE:
                large = min(large, measure(cases[1], title)[0])
                theirs = min(theirs, measure(cases[1], title, peer=True)[0])
            by_peer[peer] = theirs, their_peak
            against = f"; **{theirs / large:.1f}×**, {their_peak / 1024:.1f}"
        cell = f"{small:.1f} → {large:.1f}, {peak / 1024:.1f}{against}"
        print(f"{architecture}, {name}, {title}: {cell}", file=sys.stderr, flush=True)
        cells.append(cell)
    return cells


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
    cells = []
    for architecture, name in columns:
        with tempfile.TemporaryDirectory() as scratch:
            cells.append(column(architecture, name, titles, Path(scratch)))
    header(["Feature", *map(", ".join, columns)])
    for line in zip(titles, *cells, strict=True):
        row(*line)
    with tempfile.TemporaryDirectory() as scratch:
        start_up(Path(scratch))


if __name__ == "__main__":
    main(sys.argv[1:])
