"""Every architecture at its default options: architectures.py [trashnet] [shift] [pets FOLDER]

`pets` leaves its dogs-vs-cats models in FOLDER, for the other benchmarks.
"""

import json
import sys
import tempfile
from pathlib import Path

from common import SWIN_T, data_folder, header, hf_vit, row, whole_process
from finetune import table_of

RESNET = "timm/resnet18.a1_in1k"


def trashnet(scratch: Path) -> None:
    table_of("trashnet").to_csv(table := scratch / "trashnet.csv", index=False)
    header(["Model", "Test accuracy", "Seconds"])
    for options in ("vit", "linformer", "swin", "vt", "vit --recipe scratch"):
        facts, seconds = hf_vit(
            "train", table, "--model", *options.split(), "--out", scratch / options
        )
        row(f"`--model {options}`", f"{facts['accuracy']:.1%}", f"{seconds:.0f}")
    stock = Path(__file__).with_name("stock_recipe.py")
    line, seconds, _ = whole_process(stock, table, "1e-3", scratch / "resnet", RESNET, 6)
    row("ResNet-18, stock recipe", f"{json.loads(line)['accuracy']:.1%}", f"{seconds:.0f}")


def shift(scratch: Path) -> None:
    header(["Swin-T's windows", "Top-1 on imagenet_val"])
    hf_vit("convert", SWIN_T, "--out", scratch / "shift")
    config = json.loads((file := scratch / "shift/config.json").read_text())
    for shifted in (True, False):
        file.write_text(json.dumps(config | {"shift_windows": shifted}))
        facts = hf_vit("evaluate", file.parent, data_folder() / "imagenet_val")[0]
        row("shifted" if shifted else "not shifted", f"{facts['accuracy']:.1%}")


def pets(models: Path) -> None:
    folder = data_folder() / "dogs_vs_cats"
    header(["Options", "Test accuracy", "Seconds"])
    for options in (
        *(f"--model {name}" for name in ("vit", "linformer", "swin")),
        "--model linformer --recipe scratch",
        "--recipe linformer-classic",
    ):
        out = models / options.split()[-1]
        seconds = hf_vit("train", folder / "train.zip", *options.split(), "--out", out)[1]
        facts = hf_vit("evaluate", out, folder / "test_labels.csv")[0]
        row(f"`{options}`", f"{facts['accuracy']:.2%}", f"{seconds:.0f}")


if __name__ == "__main__":
    words = sys.argv[1:] or ["trashnet", "shift"]
    with tempfile.TemporaryDirectory() as temporary:
        for part in (trashnet, shift):
            if part.__name__ in words:
                part(Path(temporary))
    if "pets" in words:
        pets(Path(words[words.index("pets") + 1]))
