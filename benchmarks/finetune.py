"""Whole training processes beside their peers: finetune.py [WORD ...]

Words choose among the data sets, recipes and seeds, as in `finetune.py lung full tuned 1`.
Each process loads its libraries, trains and scores the test images. Ours also saves the model and
writes its report.
"""

import json
import sys
import tempfile
from collections.abc import Iterable
from itertools import product
from pathlib import Path

import pandas as pd
from common import data_folder, header, row, whole_process
from sklearn.model_selection import StratifiedGroupKFold

DATA_SETS = ("signs", "skin", "pcam", "trashnet", "flowers102", "lung")
SEEDS = ("0", "1")


def table_of(name: str) -> pd.DataFrame:
    """Both sides read the same table. A third of lung's groups are its test split."""
    folder = data_folder() / name
    if name != "lung":
        files = sorted(folder.glob("*/*/*"))
        return pd.DataFrame(
            [(f, f.parts[-2], f.parts[-3]) for f in files], columns=["file", "label", "split"]
        )
    table = pd.read_csv(folder / "labels.csv").assign(split="train")
    folds = StratifiedGroupKFold(3, shuffle=True, random_state=0)
    table.loc[next(folds.split(table, table.label, table.group))[1], "split"] = "test"
    return table.assign(file=[folder / file for file in table.file])


def commands(table: Path, seed: str, scratch: Path) -> dict[str, list]:
    """Each of our efforts comes just before the peer that it is compared with."""
    ours = ["-m", "hf_vit", "train", table, "--json", "--seed", seed]
    here = Path(__file__).parent

    def effort(name: str) -> list:
        # A new folder, so that no run finds another's features.
        return [*ours, "--effort", name, "--out", scratch / f"{table.stem}-{name}-{seed}"]

    return {
        "fast": effort("fast"),
        "probe": [here / "probe_peer.py", table, seed],
        "balanced": effort("balanced"),
        "tuned": [here / "tuned_peer.py", table, seed],
        "full": effort("full"),
    }


def chosen(names: Iterable[str], words: list[str]) -> list[str]:
    return [name for name in names if name in words] or list(names)


def main(words: list[str], scratch: Path) -> None:
    header(["Data", "Seed", "Recipe", "Test accuracy", "Calibration error", "Seconds", "Peak MB"])
    for name, seed in product(chosen(DATA_SETS, words), chosen(SEEDS, words)):
        table = scratch / f"{name}.csv"
        table_of(name).to_csv(table, index=False)
        recipes = commands(table, seed, scratch)
        for recipe in chosen(recipes, words):
            line, seconds, peak = whole_process(*recipes[recipe])
            metrics = json.loads(line)
            ece = f"{metrics['ece']:.3f}" if "ece" in metrics else ""
            accuracy = f"{metrics['accuracy']:.1%}"
            row(name, seed, recipe, accuracy, ece, f"{seconds:.0f}", f"{peak:.0f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(sys.argv[1:], Path(temporary))
