"""Training again, adding a class, and very many classes: retraining.py [again] [add] [many]"""

import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from common import data_folder, header, hf_vit, row
from PIL import Image

from hf_vit import Classifier, finetune


def seconds_of(data: Path, out: Path) -> float:
    start = time.perf_counter()
    finetune(data, out, effort="fast", overwrite=True)
    return time.perf_counter() - start


def again(scratch: Path) -> None:
    data = shutil.copytree(data_folder() / "trashnet/train", scratch / "data")
    first, times = seconds_of(data, scratch / "m"), []
    for _ in range(3):
        for file in sorted((data / "paper").iterdir())[:20]:
            file.rename(data / "cardboard" / file.name)
        times.append(seconds_of(data, scratch / "m"))
    later = ", ".join(f"{each:.1f}" for each in times)
    print(f"The first run takes {first:.1f} s. After 20 changed labels each: {later} s.")


def add(scratch: Path) -> None:
    """A class joins, with four photos of each old one."""
    trashnet, classes = data_folder() / "trashnet", ["glass", "metal", "paper"]
    header(["Added", "Old classes before", "after", "New class"])
    for new in classes:
        shutil.rmtree(scratch / "old", ignore_errors=True)
        shutil.rmtree(scratch / "new", ignore_errors=True)
        shutil.copytree(trashnet / "train", scratch / "old")
        (scratch / "new").mkdir()
        (scratch / "old" / new).rename(scratch / "new" / new)
        for folder in (scratch / "old").iterdir():
            (scratch / "new" / folder.name).mkdir()
            for file in sorted(folder.iterdir())[:4]:
                file.rename(scratch / "new" / folder.name / file.name)
        options = {"effort": "fast", "overwrite": True}
        before = finetune(scratch / "old", scratch / "before", **options)
        after = finetune(scratch / "new", scratch / "after", model=before, **options)
        files = sorted(trashnet.glob("test/*/*"))
        truth = np.array([file.parent.name for file in files])
        was_right, is_right = (
            truth == [each.label for each in Classifier.from_pretrained(model).answers(files)]
            for model in (before, after)
        )
        shares = (was_right[truth != new], is_right[truth != new], is_right[truth == new])
        row(new, *(f"{each.mean():.1%}" for each in shares))


def many(scratch: Path) -> None:
    """5,000 classes of four images, at the least size, so that the time is the head's."""
    chance = np.random.default_rng(0)
    for number in range(5000):
        (folder := scratch / "many" / f"class {number}").mkdir(parents=True)
        pattern = chance.integers(0, 255, (4, 4, 3))
        for image in range(4):
            levels = (pattern + chance.normal(0, 25, pattern.shape)).clip(0, 255)
            Image.fromarray(levels.astype(np.uint8)).resize((28, 28)).save(folder / f"{image}.png")
    command = ("train", scratch / "many", "--effort", "fast", "--image-size", 28, "--overwrite")
    for run in ("first", "second, with kept features,"):
        facts, seconds = hf_vit(*command, "--out", scratch / "many-model")
        print(f"The {run} run takes {seconds:.0f} s, and is {facts['accuracy']:.1%} right.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        for case in (again, add, many):
            if case.__name__ in sys.argv[1:] or not sys.argv[1:]:
                case(Path(temporary))
