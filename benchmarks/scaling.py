"""Time and memory against image size: scaling.py LINFORMER PLOT.png

LINFORMER is ViT-S/16 after `hf-vit convert --to linformer`.
"""

import resource
import sys
from dataclasses import replace

import matplotlib.pyplot as plt
import pandas as pd
import torch
from common import SWIN_T, VIT_S, data_folder, header, in_fork, race, row

from hf_vit import Classifier
from hf_vit.weights.load import load_model

SIDES, SECOND_SIDE, IMAGES = (224, 384, 512, 768, 1024, 1536), 448, 200


def costs(name: str) -> list[tuple[float, float]]:
    """Milliseconds and peak MB for one image of each size. Sizes rise, and so the peak does."""
    classifier, found = Classifier.from_pretrained(name, device="cpu"), []
    for side in SIDES:
        x = torch.randint(256, (1, 3, side, side), dtype=torch.uint8)
        seconds = race({"": lambda x=x: classifier.logits(x)}, 9 if side < 1000 else 3)[""]
        found.append((1000 * seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024))
    return found


def accuracy(name: str, side: int) -> float:
    folder, loaded = data_folder() / "imagenet_val", load_model(name)
    table, own = pd.read_csv(folder / "labels.csv")[:IMAGES], loaded.preprocessing
    resize = own.resize and own.resize * side // own.size[0]
    loaded.preprocessing = replace(own, size=(side, side), resize=resize)
    answers = Classifier(loaded).probabilities([folder / file for file in table.file])
    return (answers.argmax(1) == table.label).mean()


def main(linformer: str, plot: str) -> None:
    models = {"ViT-S/16": VIT_S, "Linformer": linformer, "Swin-T": SWIN_T}
    measured = {title: in_fork(costs, name).value for title, name in models.items()}
    header(["Model", *(f"{side} px" for side in SIDES), "Top-1 at 224", f"at {SECOND_SIDE}"])
    figure, axes = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
    for (title, name), marker in zip(models.items(), "os^", strict=True):
        scores = (f"{accuracy(name, side):.1%}" for side in (224, SECOND_SIDE))
        row(title, *(f"{ms:.0f}" for ms, _ in measured[title]), *scores)
        for axis, values in zip(axes, zip(*measured[title], strict=True), strict=True):
            axis.plot(SIDES, values, marker=marker, label=title)
    for axis, title in zip(axes, ("Milliseconds an image", "Peak memory, MB"), strict=True):
        axis.set(title=title, xlabel="Image side, pixels", xscale="log")
        axis.set_xticks(SIDES, map(str, SIDES))
        axis.set_xticks([], minor=True)
        axis.grid(alpha=0.3)
    axes[0].set_yscale("log")
    axes[0].yaxis.set_major_formatter("{x:,.0f}")
    axes[0].legend()
    axes[1].set_ylim(0)
    figure.savefig(plot, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
