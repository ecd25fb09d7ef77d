"""Inference beside every peer: inference.py [exact] [files] [optimized [Swin-T]] [pets MODEL]

`optimize` and the peers' int8 calibration see one half of imagenet_val. Accuracy is on the other.
"""

import copy
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from common import PAIRS, data_folder, header, hf_vit, race, row  # isort: skip

import numpy as np
import pandas as pd
import timm
import torch
import transformers

from hf_vit import Classifier
from hf_vit.inference.onnx.export import export_onnx
from hf_vit.models.fast import CPU_HAS_BF16
from hf_vit.weights.save import convert

Runner = Callable[[torch.Tensor], torch.Tensor]
BATCHES = (1, 16)
Auto = transformers.AutoModelForImageClassification


def imagenet() -> tuple[pd.DataFrame, pd.DataFrame]:
    folder = data_folder() / "imagenet_val"
    table = pd.read_csv(folder / "labels.csv").sample(frac=1, random_state=0)
    table = table.assign(file=[str(folder / file) for file in table.file])[["file", "label"]]
    return table[:250], table[250:]


def exact(scratch: Path) -> None:
    header(["Model", "Precision", "Batch", "transformers", "timm", "hf-vit", "Ratio"])
    for title, (name, design) in PAIRS.items():
        convert(name, scratch / design)
        for dtype in (torch.float32, torch.bfloat16)[: 1 + CPU_HAS_BF16]:
            models = {
                "transformers": Auto.from_pretrained(name, dtype=dtype),
                "timm": timm.create_model(design).eval().to(dtype),
                "hf-vit": Auto.from_pretrained(scratch / design, dtype=dtype),
            }
            for batch in BATCHES:
                x = torch.randn(batch, 3, 224, 224, dtype=dtype)
                runners = {key: (lambda m=model, x=x: m(x)) for key, model in models.items()}
                *peers, ours = (batch / s for s in race(runners, 21 if batch == 1 else 3).values())
                speeds = (f"{speed:.1f}" for speed in (*peers, ours))
                row(title, str(dtype)[6:], batch, *speeds, f"{ours / max(peers):.2f}×")


def from_files(scratch: Path) -> None:
    header(["Model", "`pipeline`, images/s", "`Classifier`", "Ratio", "Top-1 of each"])
    table = imagenet()[1]
    for title, (name, _) in PAIRS.items():
        stock, ours = (
            transformers.pipeline("image-classification", name, device="cpu"),
            Classifier.from_pretrained(name, device="cpu"),
        )
        speeds, accuracies = [], []
        for predict in (stock, ours.predict):
            predict(list(table.file[:2]))
            start = time.perf_counter()
            answers = predict(list(table.file))
            speeds.append(len(table) / (time.perf_counter() - start))
            right = [
                a[0]["label"] == ours.labels[n] for a, n in zip(answers, table.label, strict=True)
            ]
            accuracies.append(f"{np.mean(right):.1%}")
        row(
            title,
            *(f"{s:.1f}" for s in speeds),
            f"{speeds[1] / speeds[0]:.1f}×",
            ", ".join(accuracies),
        )


def runtime_peers(name: str, calibration: torch.Tensor, folder: Path) -> dict[str, Runner]:
    """They run our export, whose fused projections and pruned last block only help them."""
    import nncf
    import onnx
    import onnxruntime
    import openvino
    from onnxruntime.quantization import quantize_dynamic

    export_onnx(name, folder)
    graph = onnx.load(folder / "model.onnx")
    del graph.graph.value_info[:]  # The quantizer infers shapes anew.
    quantize_dynamic(graph, folder / "int8.onnx", ["MatMul"], per_channel=True)
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # while others run
    peers: dict[str, Runner] = {}
    for title, file in (("ONNX Runtime fp32", "model.onnx"), ("ONNX Runtime int8", "int8.onnx")):
        session = onnxruntime.InferenceSession(folder / file, options)
        peers[title] = lambda x, s=session: torch.from_numpy(
            s.run(None, {"pixel_values": x.numpy()})[0]
        )
    core = openvino.Core()
    plain = core.read_model(folder / "model.onnx")
    sample = nncf.Dataset([x[None].numpy() for x in calibration])
    int8 = nncf.quantize(
        plain, sample, model_type=nncf.ModelType.TRANSFORMER, subset_size=len(calibration)
    )
    for title, model in (("OpenVINO bf16", plain), ("OpenVINO int8", int8)):
        compiled = core.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "bf16"})
        peers[title] = lambda x, c=compiled: torch.from_numpy(c(x.numpy())[0])
    return peers


def torch_peers(name: str, design: str) -> dict[str, Runner]:
    """In bf16, their best here. timm's has other weights, so only its speed counts."""
    torch._inductor.config.freezing = True
    stock = Auto.from_pretrained(name, dtype=torch.bfloat16)
    other = timm.create_model(design).eval().bfloat16()
    compiled = [torch.compile(copy.deepcopy(model), dynamic=False) for model in (stock, other)]
    return {
        "transformers bf16": lambda x: stock(x.bfloat16()).logits,
        "transformers bf16, compiled": lambda x: compiled[0](x.bfloat16()).logits,
        "timm bf16, compiled": lambda x: compiled[1](x.bfloat16()),
    }


def optimize(title: str, model: str, data: Path, out: Path) -> None:
    facts, seconds = hf_vit("optimize", model, "--data", data, "--out", out, "--device", "cpu")
    print(f"\n{title}: `optimize` took {seconds:.0f} s and chose {facts['form']}.")
    print("It tried", ", ".join(f"{each['form']} ({each['score']:.1%})" for each in facts["tried"]))


def optimized(scratch: Path) -> None:
    search, held_out = imagenet()
    search.to_csv(scratch / "search.csv", index=False)
    labels = torch.tensor(held_out.label.to_numpy())
    for title in [title for title in PAIRS if title in sys.argv] or PAIRS:
        name, design = PAIRS[title]
        out = scratch / f"{design}-optimized"
        optimize(title, name, scratch / "search.csv", out)
        original = Classifier.from_pretrained(name, device="cpu")
        normalize, load = original.preprocessing.normalize, original.preprocessing.load
        pixels = torch.stack([load(file) for file in held_out.file])
        calibration = normalize(torch.stack([load(file) for file in search.file[:32]]))
        peers = torch_peers(name, design) | runtime_peers(
            name, calibration, scratch / f"{design}-onnx"
        )
        runners = {
            key: (lambda x, run=run, n=normalize: run(n(x).contiguous()))
            for key, run in peers.items()
        }
        runners |= {
            "hf-vit": original.logits,
            "hf-vit optimized": Classifier.from_pretrained(out, device="cpu").logits,
        }
        header(["Runner", "Batch 1", "Batch 16", "Top-1"])
        for key, run in runners.items():
            # The optimized model's time depends on the images, so it runs them all. So do the
            # peers whose accuracy is in question.
            in_full = "hf-vit" in key or "int8" in key
            cells = []
            for batch in BATCHES:
                parts = pixels[
                    : len(pixels) if "optimized" in key or (in_full and batch > 1) else 32
                ].split(batch)
                run(parts[0]), run(parts[0])
                start = time.perf_counter()
                answers = torch.cat([run(part).argmax(1) for part in parts])
                cells.append(f"{len(answers) / (time.perf_counter() - start):.1f}")
            row(key, *cells, f"{(answers == labels).float().mean():.1%}" if in_full else "")


def pets(scratch: Path, model: str) -> None:
    from hf_vit.data.catalog import load_catalog

    folder = data_folder() / "dogs_vs_cats"
    optimize("Dogs vs cats", model, folder / "train.zip", scratch / "pets")
    test = load_catalog(folder / "test_labels.csv").examples
    header(["Model", "Images/s from files", "Test accuracy"])
    for title, name in (("default", model), ("optimized", scratch / "pets")):
        classifier, sources = (
            Classifier.from_pretrained(name, device="cpu"),
            [each.source for each in test],
        )
        seconds = race({"": lambda c=classifier, s=sources: c.probabilities(s)}, 1)[""]
        right = [
            a[0]["label"] in e.labels
            for a, e in zip(classifier.predict(sources), test, strict=True)
        ]
        row(title, f"{len(test) / seconds:.0f}", f"{np.mean(right):.2%}")


if __name__ == "__main__":
    words = sys.argv[1:] or ["exact", "files", "optimized"]
    with tempfile.TemporaryDirectory() as temporary, torch.no_grad():
        for word, part in {"exact": exact, "files": from_files, "optimized": optimized}.items():
            if word in words:
                part(Path(temporary))
        if "pets" in words:
            pets(Path(temporary), words[words.index("pets") + 1])
