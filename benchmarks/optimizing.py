"""`optimize` and `export` from JPEG files, scored on images that no step saw.

optimizing.py pets|trashnet MODEL OUT [FLAG ...]   optimizes unless OUT exists, and times both
optimizing.py export MODEL OPTIMIZED               for dogs vs cats, beside the stock export
optimizing.py splits                               whether the budget holds, over ten splits
"""

import io
import json
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

from common import data_folder, header, hf_vit, race, row  # isort: skip

import numpy as np
import onnxruntime
import pandas as pd
import torch
from PIL import Image
from transformers import AutoImageProcessor, AutoModel

from hf_vit import Classifier, cli, finetune
from hf_vit.data.catalog import load_catalog
from hf_vit.data.examples import Example

SETS = {
    "pets": ("dogs_vs_cats/train.zip", "dogs_vs_cats/test_labels.csv"),
    "trashnet": ("trashnet/train", "trashnet/test"),
}
# An original takes the same time for every image, so it is timed on this many.
ORIGINAL_IMAGES = 96


def accuracy(classifier: Classifier, examples: list[Example]) -> float:
    answers = classifier.answers(each.source for each in examples)
    return np.mean([a.label in each.labels for a, each in zip(answers, examples, strict=True)])


def from_files(name: str, model: str, out: str, *flags: str) -> None:
    train, test = (data_folder() / part for part in SETS[name])
    if not Path(out).exists():
        facts, seconds = hf_vit("optimize", model, "--data", train, "--out", out, *flags)
        print(f"`optimize` took {seconds:.0f} s. {facts.get('declined') or facts['form']}")
    examples = load_catalog(test).examples
    sources = [each.source for each in examples]
    original, optimized = map(Classifier.from_pretrained, (model, out))
    runners = {
        "original": lambda: original.answers(sources[:ORIGINAL_IMAGES]),
        "optimized": lambda: optimized.answers(sources),
    }
    before, after = race(runners, 3).values()
    before, after = ORIGINAL_IMAGES / before, len(sources) / after
    header(["Images/s", "Optimized", "Ratio", "Test accuracy", "Optimized"])
    scores = (f"{accuracy(each, examples):.2%}" for each in (original, optimized))
    row(f"{before:.1f}", f"{after:.1f}", f"{after / before:.1f}×", *scores)


def export(model: str, optimized: str) -> None:
    examples = load_catalog(data_folder() / SETS["pets"][1]).examples
    files = [each.source.stream().read() for each in examples]
    wanted = [answer.label for answer in Classifier.from_pretrained(optimized).answers(files)]
    with tempfile.TemporaryDirectory() as scratch:
        # transformers' own class for the base. A head would add next to nothing.
        stock = AutoModel.from_pretrained(Classifier.from_pretrained(model).loaded.base_model)
        torch.onnx.export(stock, (torch.zeros(1, 3, 224, 224),), f"{scratch}/stock.onnx")
        peer, sessions = onnxruntime.InferenceSession(f"{scratch}/stock.onnx"), {}
        for title, flags in {"fp32": [], "`--int8`": ["--int8"]}.items():
            facts = hf_vit("export", optimized, "--out", f"{scratch}/{len(flags)}", *flags)[0]
            sessions[title] = onnxruntime.InferenceSession(facts["classifier"]), facts["megabytes"]
    processor = AutoImageProcessor.from_pretrained(model, trust_remote_code=False)

    def run_stock() -> None:
        for file in files[: ORIGINAL_IMAGES // 2]:
            pixels = processor(Image.open(io.BytesIO(file)), return_tensors="np").pixel_values
            peer.run(None, {"pixel_values": pixels})

    def labels_from(session: onnxruntime.InferenceSession) -> list[str]:
        labels = json.loads(session.get_modelmeta().custom_metadata_map["labels"])
        pictures = (np.asarray(Image.open(io.BytesIO(file)).convert("RGB")) for file in files)
        return [labels[session.run(None, {"image": each})[0].argmax()] for each in pictures]

    ours = {title: lambda s=session: labels_from(s) for title, (session, _) in sessions.items()}
    seconds = race({"stock": run_stock} | ours, 2)
    stock_speed = ORIGINAL_IMAGES // 2 / seconds["stock"]
    header(["File", "MB", "Images/s", f"Against the stock {stock_speed:.1f}", "`predict`'s labels"])
    for title, (session, megabytes) in sessions.items():
        speed, same = len(files) / seconds[title], np.equal(labels_from(session), wanted).mean()
        row(title, f"{megabytes:.1f}", f"{speed:.0f}", f"{speed / stock_speed:.1f}×", f"{same:.2%}")


def splits() -> None:
    """Each split trains a small model, and optimizes it on those very images, for a minute."""
    files = sorted((data_folder() / "trashnet").glob("*/*/*"))
    table = pd.DataFrame({"file": map(str, files), "label": [file.parent.name for file in files]})
    header(["Split", "Form", "Speed", "Bound", "Points lost on the other images"])
    with tempfile.TemporaryDirectory() as scratch:
        model, out, train, test = (Path(scratch, n) for n in ("m", "o", "train.csv", "other.csv"))
        for seed in range(10):
            shuffled = table.sample(frac=1, random_state=seed)
            shuffled[:842].assign(split="train").to_csv(train, index=False)
            shuffled[842:].to_csv(test, index=False)
            finetune(train, model, effort="fast", image_size=112, overwrite=True)
            words = ["optimize", model, "--data", train, "--out", out, "--minutes", 1]
            with redirect_stdout(io.StringIO()) as printed:
                cli.main([*map(str, words), "--overwrite", "--json"])
            facts, examples = json.loads(printed.getvalue()), load_catalog(test).examples
            if "declined" in facts:
                row(seed, "declined", "", "", "")
                continue
            before, after = (
                accuracy(Classifier.from_pretrained(m), examples) for m in (model, out)
            )
            speed = facts["images_per_second"]["after"] / facts["images_per_second"]["before"]
            figures = f"{facts['drop_upper_bound']:.2f}", f"{100 * (before - after):.2f}"
            row(seed, facts["form"], f"{speed:.1f}×", *figures)


if __name__ == "__main__":
    part, *words = sys.argv[1:]
    if part in SETS:
        from_files(part, *words)
    else:
        {"export": export, "splits": splits}[part](*words)
