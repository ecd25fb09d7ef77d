"""Inference beside every peer: inference.py [exact] [files] [optimized [Swin-T]]

`optimize` and the peers' int8 calibration see one half of imagenet_val. Accuracy is on the other.
"""

import copy
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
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
DTYPE = torch.bfloat16 if CPU_HAS_BF16 else torch.float32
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
    """Both sides have the processor's fastest precision, and batches."""
    header(["Model", "`pipeline`, images/s", "`Classifier`", "Ratio"])
    files = list(imagenet()[1].file[:64])
    for title, (name, _) in PAIRS.items():
        ours = Classifier.from_pretrained(name, device="cpu")
        stock = transformers.pipeline("image-classification", name, device="cpu", dtype=DTYPE)
        runners = {size: partial(stock, files, batch_size=size) for size in (4, 16)}
        *theirs, own = race(runners | {0: partial(ours.predict, files)}, 2).values()
        speeds = (f"{len(files) / seconds:.1f}" for seconds in (min(theirs), own))
        row(title, *speeds, f"{min(theirs) / own:.2f}×")


def runtime_peers(name: str, calibration: torch.Tensor, folder: Path) -> dict[str, Runner]:
    """They run our export, whose fused projections and pruned last block only help them."""
    import onnx
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic

    export_onnx(name, folder)
    graph = onnx.load(folder / "model.onnx")
    del graph.graph.value_info[:]  # The quantizer infers shapes anew.
    quantize_dynamic(
        graph,
        folder / "int8.onnx",
        ["MatMul"],
        per_channel=True,
        reduce_range=not torch.cpu._is_vnni_supported(),
    )
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # while others run
    peers: dict[str, Runner] = {}
    for title, file in (("ONNX Runtime fp32", "model.onnx"), ("ONNX Runtime int8", "int8.onnx")):
        session = onnxruntime.InferenceSession(folder / file, options)
        peers[title] = lambda x, s=session: torch.from_numpy(
            s.run(None, {"pixel_values": x.numpy()})[0]
        )
    if not CPU_HAS_BF16:  # The other peers' best settings need it.
        return peers
    import nncf
    import openvino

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
    print(facts.get("declined") or f"Its bound is {facts['drop_upper_bound']:.2f} points.")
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
        peers = runtime_peers(name, calibration, scratch / f"{design}-onnx")
        peers |= torch_peers(name, design) if CPU_HAS_BF16 else {}
        runners = {
            key: (lambda x, run=run, n=normalize: run(n(x).contiguous()))
            for key, run in peers.items()
        }
        runners |= {
            "hf-vit": original.logits,
            "hf-vit optimized": Classifier.from_pretrained(out, device="cpu").logits,
        }
        header(["Runner", "Batch 1", "Batch 16", "Top-1"])
        speeds = [_speeds(runners, pixels, batch) for batch in BATCHES]
        for key, run in runners.items():
            top_1 = ""
            if "hf-vit" in key or "int8" in key:
                answers = torch.cat([run(part).argmax(1) for part in pixels.split(16)])
                top_1 = f"{(answers == labels).float().mean():.1%}"
            row(key, *(f"{each[key]:.1f}" for each in speeds), top_1)


def _speeds(runners: dict[str, Runner], pixels: torch.Tensor, batch: int) -> dict[str, float]:
    """They take turns. The optimized model's time depends on the images, so it runs them all."""
    seconds: dict[str, list[float]] = {key: [] for key in runners}
    for turn, images in enumerate(pixels[:240].split(48)):
        for key, run in runners.items():
            own = images if "optimized" in key else images[:16]
            if not turn:
                run(own[:batch])
            start = time.perf_counter()
            for part in own.split(batch):
                run(part)
            seconds[key].append((time.perf_counter() - start) / len(own))
    return {key: 1 / np.mean(each) for key, each in seconds.items()}


if __name__ == "__main__":
    words = sys.argv[1:] or ["exact", "files", "optimized"]
    with tempfile.TemporaryDirectory() as temporary, torch.no_grad():
        for word, part in {"exact": exact, "files": from_files, "optimized": optimized}.items():
            if word in words:
                part(Path(temporary))
