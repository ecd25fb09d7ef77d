"""Whole training processes beside the stock recipe: finetune.py [WORD ...]

Words choose among the data sets and recipes, as in `finetune.py lung full 2e-5`.
Each process loads its libraries, trains, saves the model and scores the test images.
"""

import json
import sys
import tempfile
from pathlib import Path

import pandas as pd
from common import data_folder, header, row, whole_process
from sklearn.model_selection import StratifiedGroupKFold

DATA_SETS = ("trashnet", "flowers102", "lung")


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


def main(words: list[str], scratch: Path) -> None:
    header(["Data", "Recipe", "Test accuracy", "Calibration error", "Seconds", "Peak MB"])
    for name in [each for each in DATA_SETS if each in words] or DATA_SETS:
        table = scratch / f"{name}.csv"
        table_of(name).to_csv(table, index=False)
        ours = ["-m", "hf_vit", "train", table, "--json", "--overwrite", "--out", scratch / "ours"]
        stock = [Path(__file__).with_name("stock_recipe.py"), table]
        commands = {effort: [*ours, "--effort", effort] for effort in ("fast", "balanced", "full")}
        commands |= {
            f"stock, {rate}": [*stock, rate, scratch / "stock"] for rate in ("2e-5", "5e-5")
        }
        chosen = [recipe for recipe in commands if any(word in recipe for word in words)]
        for recipe in chosen or commands:
            line, seconds, peak = whole_process(*commands[recipe])
            metrics = json.loads(line)
            ece = f"{metrics['ece']:.3f}" if "ece" in metrics else ""
            row(name, recipe, f"{metrics['accuracy']:.1%}", ece, f"{seconds:.0f}", f"{peak:.0f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(sys.argv[1:], Path(temporary))
