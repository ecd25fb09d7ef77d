"""One exact training step (forward, backward, fused AdamW) beside transformers and timm.

Each runs in its own process, for its peak memory.
"""

import sys

from common import PAIRS, header, race, row, whole_process

BATCH = 16


def step_seconds(library: str, name: str, precision: str) -> float:
    import torch

    checkpoint, design = PAIRS[name]
    if library == "timm":
        import timm

        model = timm.create_model(design, drop_path_rate=0.1 * design.startswith("swin"))
    elif library == "transformers":
        from transformers import AutoModelForImageClassification

        model = AutoModelForImageClassification.from_pretrained(checkpoint)
    else:
        from hf_vit.weights.load import load_model

        model = load_model(checkpoint).model
    optimizer = torch.optim.AdamW(model.train().parameters(), 1e-5, fused=True)
    pixels, labels = torch.randn(BATCH, 3, 224, 224), torch.arange(BATCH)

    def step() -> None:
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16"):
            output = model(pixels)
        torch.nn.functional.cross_entropy(
            getattr(output, "logits", output).float(), labels
        ).backward()
        optimizer.step()
        optimizer.zero_grad()

    return race({"step": step}, rounds=3)["step"]


def main() -> None:
    from hf_vit.models.fast import CPU_HAS_BF16

    libraries = ("transformers", "timm", "hf-vit")
    header(["Model", "Precision", *(f"{each}: images/s, peak MB" for each in libraries), "Ratio"])
    for name in PAIRS:
        for precision in ("fp32", "bf16")[: 1 + CPU_HAS_BF16]:
            runs = [whole_process(__file__, each, name, precision) for each in libraries]
            speeds = [BATCH / float(run.last_line) for run in runs]
            cells = [
                f"{s:.1f}, {run.peak_megabytes:.0f}" for s, run in zip(speeds, runs, strict=True)
            ]
            row(name, precision, *cells, f"{speeds[2] / max(speeds[:2]):.2f}×")


if __name__ == "__main__":
    print(step_seconds(*sys.argv[1:])) if sys.argv[1:] else main()
