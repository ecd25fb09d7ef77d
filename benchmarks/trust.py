"""Whether the printed figures and the verdicts come true: trust.py [WORD ...]

Each model is trained on train/ alone, and only then meets test/ and the unrelated photos. Words
choose among the data sets and efforts. With `renamed`, every file has a random name. With `audit`,
5% of the labels are swapped, and suspects.csv is scored beside cleanlab.
"""

import random
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from common import data_folder, header, hf_vit, race, row
from PIL import Image
from sklearn.metrics import average_precision_score

from hf_vit import Classifier

DATA_SETS = ("signs", "skin", "pcam", "trashnet", "flowers102")
UNRELATED_PHOTOS, SHARE_SWAPPED = 300, 0.05


def renamed_copy(source: Path, target: Path, share_swapped: float = 0) -> set[str]:
    """Gives the names of the files that went to another class."""
    chance, files = random.Random(0), sorted(source.glob("*/*"))
    classes = sorted({file.parent.name for file in files})
    to_swap, swapped = set(chance.sample(files, round(share_swapped * len(files)))), set()
    for file in files:
        name, label = chance.randbytes(8).hex() + file.suffix, file.parent.name
        if file in to_swap:
            label = chance.choice([other for other in classes if other != label])
            swapped.add(name)
        (target / label).mkdir(parents=True, exist_ok=True)
        shutil.copy(file, target / label / name)
    return swapped


def share_unknown(classifier: Classifier, images: list) -> float:
    return float(np.mean([each.verdict == "unknown" for each in classifier.answers(images)]))


def estimates(name: str, effort: str, is_renamed: bool, scratch: Path) -> None:
    train, test, model = (
        data_folder() / name / "train",
        data_folder() / name / "test",
        scratch / "m",
    )
    if is_renamed:
        renamed_copy(train, train := scratch / "train")
    printed, seconds = hf_vit("train", train, "--effort", effort, "--out", model)
    scored, _ = hf_vit("evaluate", model, test)
    classifier = Classifier.from_pretrained(model)
    photos = sorted((data_folder() / "unlabelled").rglob("*.jpg"))[:UNRELATED_PHOTOS]
    noise = np.random.default_rng(0).integers(0, 256, (224, 224, 3), np.uint8)
    empty = [Image.new("RGB", (224, 224), colour) for colour in ("white", "black")] + [noise]
    row(
        name,
        effort,
        f"{printed['accuracy']:.1%}",
        f"{scored['accuracy']:.1%}",
        f"{scored['ece']:.3f}",
        f"{scored['verdicts']['unknown']['images'] / scored['images']:.1%}",
        f"{share_unknown(classifier, photos):.1%}",
        f"{share_unknown(classifier, empty):.0%}",
        f"{seconds:.0f}",
    )


def audit(name: str, scratch: Path) -> None:
    from cleanlab.rank import get_label_quality_scores

    swapped = renamed_copy(data_folder() / name / "train", scratch / "train", SHARE_SWAPPED)
    hf_vit("train", scratch / "train", "--effort", "fast", "--out", scratch / "m")
    table = pd.read_csv(scratch / "m.run/predictions.csv", dtype={"label": str})
    suspects = pd.read_csv(scratch / "m.run/suspects.csv")
    classes = list(table.columns[6:])
    is_swapped = table.file.map(lambda file: Path(file).name in swapped)
    ours = table.file.map(dict(zip(suspects.file, suspects.score, strict=True))).fillna(0)
    labels, probabilities = table.label.map(classes.index).to_numpy(), table[classes].to_numpy()
    cleanlab = max(
        average_precision_score(
            is_swapped, -get_label_quality_scores(labels, probabilities, method=method)
        )
        for method in ("self_confidence", "normalized_margin", "confidence_weighted_entropy")
    )
    found = sum(Path(file).name in swapped for file in suspects.file[: 2 * len(swapped)])
    precision = average_precision_score(is_swapped, ours)
    row(name, f"{precision:.3f}", f"{cleanlab:.3f}", f"{found / len(swapped):.0%}")


def cost_of_verdicts(scratch: Path) -> None:
    trashnet = data_folder() / "trashnet"
    hf_vit("train", trashnet / "train", "--effort", "fast", "--out", scratch / "m")
    shutil.copytree(scratch / "m", scratch / "plain", ignore=lambda *_: ["statistics.safetensors"])
    files = sorted(trashnet.glob("test/*/*"))[:128]
    given, plain = (Classifier.from_pretrained(scratch / name) for name in ("m", "plain"))
    times = race({"given": lambda: given.answers(files), "plain": lambda: plain.answers(files)}, 9)
    print(f"\nVerdicts add {times['given'] / times['plain'] - 1:+.1%} to the time of answering.")


def main(words: list[str]) -> None:
    names = [name for name in DATA_SETS if name in words] or DATA_SETS
    if "audit" in words:
        header(["Data", "Average precision", "cleanlab's best", "Found in twice as many rows"])
        for name in names:
            with tempfile.TemporaryDirectory() as scratch:
                audit(name, Path(scratch))
        with tempfile.TemporaryDirectory() as scratch:
            return cost_of_verdicts(Path(scratch))
    unknown = ["Unknown: test", "unrelated photos", "blank, black, noise"]
    header(["Data", "Effort", "Printed", "Test", "Calibration error", *unknown, "Seconds"])
    for effort in [each for each in ("fast", "balanced") if each in words] or ("fast", "balanced"):
        for name in names:
            with tempfile.TemporaryDirectory() as scratch:
                estimates(name, effort, "renamed" in words, Path(scratch))


if __name__ == "__main__":
    main(sys.argv[1:])
