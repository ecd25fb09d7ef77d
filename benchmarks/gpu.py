"""Correctness and throughput on a GPU, in 8 minutes and with no network: gpu.py [--small]

It makes its own JPEGs and weights. With no GPU it runs on the CPU, where `--small` (shallow models
and few images) is the default. Compiled rows come last, and are left out once time runs short.
"""

import importlib.util
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from common import header, race, row  # isort: skip

import stock_recipe
import torch
import torch.nn.functional as F
from synthetic import make_checkpoint, make_images
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForImageClassification, pipeline

from hf_vit import Classifier, finetune
from hf_vit.features.runtime import Runtime
from hf_vit.weights.load import load_model

STARTED, LAST_COMPILE_BY = time.perf_counter(), 390
DEVICE, DTYPE = Runtime.choose()
SMALL = "--small" in sys.argv or DEVICE.type == "cpu"
BATCH, IMAGES = (4, 48) if SMALL else (128, 4000)
DEPTH, DEPTHS = (1, [2, 1, 1, 1]) if SMALL else (12, [2, 2, 6, 2])
# transformers' model type and config, then timm's name and arguments.
DESIGNS = {
    "ViT-B/16": ("vit", {"num_hidden_layers": DEPTH}, "vit_base_patch16_224", {"depth": DEPTH}),
    "Swin-T": ("swin", {"depths": DEPTHS}, "swin_tiny_patch4_window7_224", {"depths": DEPTHS}),
}


def seconds(run: Callable[[], Any], repeats: int = 1 if SMALL else 5) -> float:
    def finished() -> None:
        for _ in range(repeats):
            run()
        if DEVICE.type != "cpu":
            torch.accelerator.synchronize()

    return race({"": finished}, rounds=3)[""] / repeats


def once(run: Callable[..., Any], *arguments: Any, **options: Any) -> float:
    start = time.perf_counter()
    with redirect_stdout(sys.stderr):
        run(*arguments, **options)
    return time.perf_counter() - start


def matrix_peak() -> float:
    side = 2048 if SMALL else 8192
    matrix = torch.randn(side, side, device=DEVICE, dtype=DTYPE)
    return 2 * side**3 / seconds(lambda: matrix @ matrix.T)


def parity(checkpoints: dict[str, Path], photo: Path) -> float:
    torch.backends.cudnn.allow_tf32, worst = False, 0.0
    header(["Model", "fp32 logits, off by", f"{DTYPE}, off by", "Forward, ms", "Explained, ms"])
    for title, folder in checkpoints.items():
        ours = Classifier.from_pretrained(folder)
        pixels = ours.runtime.send(ours.preprocessing.load(photo)[None])
        stock = AutoModelForImageClassification.from_pretrained(folder).to(DEVICE)
        wanted = stock(ours.preprocessing.normalize(pixels)).logits
        exact = Classifier.from_pretrained(folder, dtype="float32")
        errors = [(each.logits(pixels) - wanted).abs().max().item() for each in (exact, ours)]
        worst = max(worst, errors[0])
        times = (seconds(lambda run=run: run(photo)) for run in (ours.probabilities, ours.explain))
        row(title, *(f"{each:.1e}" for each in errors), *(f"{1000 * each:.0f}" for each in times))
    torch.backends.cudnn.allow_tf32 = True
    return worst


def from_files(folder: Path, table: Path, files: list[str]) -> None:
    print("\nhf-vit holds out 15% of the training images, and its times include its report.")
    header(["ViT-B/16 from JPEG files", "Seconds", "Against the peer"])
    work = table.parent
    images_a_second(AutoModelForImageClassification.from_pretrained(folder), True, False)  # warm-up
    peer = once(stock_recipe.main, str(table), "2e-5", str(work / "stock"), str(folder))
    row("stock Trainer, 3 epochs", f"{peer:.1f}", "")
    for effort in ("fast", "balanced", "full"):
        tuning = {} if effort == "fast" else {"epochs": 3}  # or `balanced` might stop at the head
        ours = once(finetune, table, work / effort, model=folder, effort=effort, **tuning)
        row(f"`{effort}`", f"{ours:.1f}", f"{peer / ours:.1f}×")
    stock = pipeline("image-classification", str(folder), dtype=DTYPE, device=DEVICE)
    peer = once(stock, files, batch_size=BATCH, num_workers=0 if SMALL else 12)
    row("`pipeline`, batched", f"{peer:.1f}", "")
    ours = once(Classifier.from_pretrained(folder).predict, files)
    row("`Classifier`", f"{ours:.1f}", f"{peer / ours:.1f}×")


def models_of(title: str, folder: Path) -> dict[str, Callable[[], Any]]:
    makers = {"hf-vit": lambda: load_model(folder).model}
    if importlib.util.find_spec("timm"):
        import timm

        makers["timm"] = lambda: timm.create_model(DESIGNS[title][2], **DESIGNS[title][3])
    makers["transformers"] = lambda: AutoModelForImageClassification.from_pretrained(folder)
    return makers


def images_a_second(model: Any, training: bool, compiled: bool) -> float:
    dtype = torch.float32 if training else DTYPE
    model = model.to(DEVICE, dtype).train(training)
    x = torch.randn(BATCH, 3, 224, 224, device=DEVICE, dtype=dtype)
    labels = torch.zeros(BATCH, dtype=torch.long, device=DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    torch.compiler.reset()
    forward = torch.compile(model) if compiled else model

    def step() -> None:
        mixed = training and torch.float32 != DTYPE
        with torch.set_grad_enabled(training), torch.autocast(DEVICE.type, DTYPE, enabled=mixed):
            output = forward(x)
        if training:
            F.cross_entropy(getattr(output, "logits", output).float(), labels).backward()
            optimizer.step()
            optimizer.zero_grad()

    return BATCH / seconds(step)


def from_tensors(checkpoints: dict[str, Path]) -> None:
    peak, work = matrix_peak(), {}
    for title, folder in checkpoints.items():
        stock = AutoModelForImageClassification.from_pretrained(folder, attn_implementation="eager")
        with FlopCounterMode(display=False) as counter:
            stock(torch.zeros(1, 3, 224, 224))
        work[title] = counter.get_total_flops()
    print(f"\nImages/s, and the stock model's work as a share of {peak / 1e12:.2f} TFLOP/s.")
    header(["Model", "Mode", "Library", "Inference", "Training"])
    jobs = [
        (compiled, library, title, make)
        for compiled in (False, True)
        for title, folder in checkpoints.items()
        for library, make in models_of(title, folder).items()
    ]
    for compiled, library, title, make in sorted(jobs, key=lambda job: job[:2]):
        cells = []
        for training, passes in ((False, 1), (True, 3)):
            if compiled and time.perf_counter() - STARTED > LAST_COMPILE_BY:
                cells.append("out of time")
                continue
            speed = images_a_second(make(), training, compiled)
            cells.append(f"{speed:.0f} ({speed * passes * work[title] / peak:.0%})")
        row(title, "compiled" if compiled else "eager", library, *cells)


def main(scratch: Path) -> None:
    name = torch.cuda.get_device_name() if DEVICE.type == "cuda" else DEVICE.type
    print(f"{name}, {DTYPE}, torch {torch.__version__}, batch {BATCH}, {IMAGES:,} JPEGs")
    table = make_images(scratch / "images", IMAGES, 4, (500, 375))
    files = sorted(map(str, scratch.glob("images/*/*")))
    checkpoints = {
        title: make_checkpoint(scratch / kind, kind, 224, num_labels=1000, **config)
        for title, (kind, config, *_) in DESIGNS.items()
    }
    worst = parity(checkpoints, Path(files[0]))
    from_files(checkpoints["ViT-B/16"], table, files)
    from_tensors(checkpoints)
    print(f"\nDone in {time.perf_counter() - STARTED:.0f} s.")
    if worst > 1e-4:
        sys.exit("The fp32 logits do not match transformers'.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
