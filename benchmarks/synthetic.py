"""JPEGs and checkpoints for the benchmarks that need neither real images nor a network."""

import csv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image


def make_images(folder: Path, count: int, classes: int, size: tuple[int, int]) -> Path:
    """Class folders of blotches in a colour each, and a table that holds out every fourth."""

    def make(number: int) -> tuple[Path, str, str]:
        turn, label = divmod(number, classes)
        colour = np.random.default_rng(label).integers(0, 170, 3)
        shape = (size[1] // 8, size[0] // 8, 3)
        blotches = np.random.default_rng([label, turn]).integers(0, 86, shape) + colour
        file = folder / f"class{label}" / f"{turn}.jpg"
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(blotches.astype(np.uint8)).resize(size).save(file, quality=90)
        return file, file.parent.name, "test" if turn % 4 == 3 else "train"

    with ThreadPoolExecutor() as pool:
        rows = list(pool.map(make, range(count)))
    with (table := folder.with_suffix(".csv")).open("w", newline="") as stream:
        csv.writer(stream).writerows([("file", "label", "split"), *rows])
    return table


def make_checkpoint(folder: Path, kind: str, side: int, **config: object) -> Path:
    """A stock classifier with random weights."""
    import transformers

    transformers.set_seed(0)
    settings = transformers.AutoConfig.for_model(kind, image_size=side, **config)
    transformers.AutoModelForImageClassification.from_config(settings).save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": side, "width": side}).save_pretrained(folder)
    return folder
