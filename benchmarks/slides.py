"""Whole slides: slides.py [shares] [speed] [bags]

`shares` maps mosaics of lung tiles that the model has not seen. `speed` maps a synthetic slide of
80,000 × 60,000 pixels, beside LazySlide where that is installed. `bags` learns from synthetic bags
of PatchCamelyon tiles.
"""

import importlib.util
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from common import data_folder, header, hf_vit, row, whole_process  # isort: skip

import imagecodecs
import numpy as np
import tifffile
import torch
from finetune import table_of
from PIL import Image
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import StandardScaler

from hf_vit import Classifier, classify_tiles, finetune

SIDE, MPP = 224, 0.5
# A process starts with its parent's peak memory, so a small one stands between.
PEAK_OF = """
import resource, subprocess, sys
subprocess.run([sys.executable, *sys.argv[1:]], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss >> 10)
"""
BAGS, TILES_A_BAG, TUMOUR_TILES = 100, 100, 10


def save_mosaic(file: Path, tiles: dict[tuple[int, int], Path], width: int, height: int) -> Path:
    """A pyramid on a white ground. `tiles` are by row and column."""
    images = {path: Image.open(path).convert("RGB") for path in set(tiles.values())}

    def blocks(level: int) -> Iterator[bytes]:
        small = {path: image.reduce(level) for path, image in images.items()}
        blank = imagecodecs.jpeg_encode(np.full((SIDE, SIDE, 3), 255, np.uint8))
        for top, left in np.ndindex(*(-(-side // (SIDE * level)) for side in (height, width))):
            block, places = None, np.ndindex(level, level)
            for y, x in (
                at for at in places if (top * level + at[0], left * level + at[1]) in tiles
            ):
                block = block or Image.new("RGB", (SIDE, SIDE), "white")
                at = (x * SIDE // level, y * SIDE // level)
                block.paste(small[tiles[top * level + y, left * level + x]], at)
            yield imagecodecs.jpeg_encode(np.asarray(block), 90) if block else blank

    with tifffile.TiffWriter(file, bigtiff=True) as writer:
        for level in (1, 4, 16):
            writer.write(
                blocks(level),
                shape=(height // level, width // level, 3),
                dtype=np.uint8,
                tile=(SIDE, SIDE),
                compression="jpeg",
                subfiletype=int(level > 1),
                resolution=(1e4 / MPP / level,) * 2,
                resolutionunit="CENTIMETER",
                metadata=None,
            )
    return file


def lung_model(scratch: Path) -> Path:
    if not (scratch / "lung").exists():
        table = table_of("lung")
        table[table.split == "train"].drop(columns="split").to_csv(scratch / "l.csv", index=False)
        finetune(scratch / "l.csv", scratch / "lung", effort="fast", mpp=MPP)
    return scratch / "lung"


def shares(scratch: Path) -> None:
    classifier, table = Classifier.from_pretrained(lung_model(scratch)), table_of("lung")
    unseen = table[table.split == "test"]
    errors = ["Points off the answers on the tiles' own files", "off their labels"]
    header(["Mosaic", "Tiles", "Blank ones classified", *errors, "Unknown"])
    for name, weights in (("even", (1, 1, 1)), ("mostly normal", (1, 6, 1)), ("tumour", (3, 0, 1))):
        weight_of = dict(zip(sorted(set(unseen.label)), weights, strict=True))
        chosen = unseen.sample(
            100, weights=unseen.label.map(weight_of), random_state=0, replace=True
        )
        places = random.Random(0).sample(list(np.ndindex(14, 14)), len(chosen))
        tiles = dict(zip(places, chosen.file, strict=True))
        tiled = classify_tiles(classifier, save_mosaic(scratch / f"{name}.tif", tiles, 4032, 3584))
        blank = sum((top // SIDE, left // SIDE) not in tiles for left, top, _, _ in tiled.boxes)
        found, said = tiled.shares(), classifier.answers(list(chosen.file))
        unknown, errors = found.get("unknown to the model", 0), []
        for labels in ([each.label for each in said if each.verdict != "unknown"], chosen.label):
            counts = Counter(labels)
            gaps = (found.get(n, 0) / (1 - unknown) - counts[n] / len(labels) for n in weight_of)
            errors.append(f"{100 * max(map(abs, gaps)):.1f}")
        row(name, len(tiled.boxes), blank, *errors, f"{unknown:.1%}")


def lazyslide_seconds(slide: Path, classifier: Classifier) -> tuple[int, float]:
    """With the stock classes and the same weights, at the same size and precision."""
    import lazyslide
    from torchvision.transforms import v2
    from transformers import AutoModel
    from wsidata import open_wsi

    stock = AutoModel.from_pretrained("facebook/dinov2-small", dtype=classifier.runtime.dtype)
    preprocessing = classifier.preprocessing

    class Features(torch.nn.Module):
        def forward(self, pixels: torch.Tensor) -> torch.Tensor:
            return stock(pixels.to(stock.dtype)).pooler_output.float()

    steps = [v2.ToImage(), v2.Resize(preprocessing.size), v2.ToDtype(torch.float32, scale=True)]
    transform = v2.Compose([*steps, v2.Normalize(preprocessing.mean, preprocessing.std)])
    start, opened = time.perf_counter(), open_wsi(slide, reader="openslide")
    lazyslide.pp.find_tissues(opened)
    lazyslide.pp.tile_tissues(opened, SIDE, mpp=MPP, slide_mpp=MPP)
    lazyslide.tl.feature_extraction(
        opened, Features(), model_name="stock", transform=transform, device="cpu", pbar=False
    )
    return len(opened["tiles"]), time.perf_counter() - start


def speed(scratch: Path) -> None:
    model, files = lung_model(scratch), list(table_of("lung").file)
    block = {(2 + y, 2 + x): files[20 * y + x] for y, x in np.ndindex(20, 20)}
    small = save_mosaic(scratch / "small.tif", block, 14_336, 14_336)
    classifier = Classifier.from_pretrained(model)
    pixels = torch.stack(list(map(classifier.preprocessing.load, block.values())))
    batches = pixels.split(classifier.runtime.batch_size(classifier.preprocessing))
    classifier.logits(batches[0])
    header(["400 tiles of tissue", "Tiles", "Tiles/s"])
    for name, run in {
        "ready pixels": lambda: sum(len(classifier.logits(batch)) for batch in batches),
        "hf-vit, from the slide": lambda: len(classify_tiles(classifier, small).boxes),
    }.items():
        start, count = time.perf_counter(), run()
        row(name, count, f"{count / (time.perf_counter() - start):.1f}")
    if importlib.util.find_spec("lazyslide"):
        count, seconds = lazyslide_seconds(small, classifier)
        row("LazySlide", count, f"{count / seconds:.1f}")

    # At 56 px, so that two cores finish in minutes. The model's weights are the same.
    quick = finetune(scratch / "l.csv", scratch / "quick", effort="fast", mpp=MPP, image_size=56)
    tenth = {(80 + y, 120 + x): files[(113 * y + x) % 900] for y, x in np.ndindex(85, 113)}
    large = save_mosaic(scratch / "large.tif", tenth, 80_000, 60_000)
    command = ["-m", "hf_vit", "predict", quick, large, "--out", scratch / "t.csv"]
    peak, seconds, _ = whole_process("-c", PEAK_OF, *command)
    print(f"\n80,000 × 60,000 with {len(tenth):,} tiles: {seconds:.0f} s, {peak} MB at most.")


def bags(scratch: Path) -> None:
    """A split's bags are drawn from that split's tiles, so they share tiles with each other."""
    chance, members = random.Random(0), {}
    for split in ("train", "test"):
        normal, tumour = (
            sorted(data_folder().glob(f"pcam/{split}/{c}/*")) for c in ("normal", "tumour")
        )
        for number in range(BAGS):
            count = TUMOUR_TILES * (number % 2)
            tiles = chance.sample(normal, TILES_A_BAG - count) + chance.sample(tumour, count)
            folder = scratch / "bags" / split / ("tumour" if count else "normal") / f"bag{number}"
            folder.mkdir(parents=True)
            members[split, number] = tiles
            for tile in tiles:
                shutil.copy(tile, folder / f"{chance.randbytes(8).hex()}{tile.suffix}")
    figures, seconds = hf_vit("train", scratch / "bags", "--bags", "--out", scratch / "b")
    files = sorted({tile for tiles in members.values() for tile in tiles})
    features = dict(zip(files, Classifier.from_pretrained(scratch / "b").embed(files), strict=True))
    means = np.stack([np.mean([features[tile] for tile in own], 0) for own in members.values()])
    means, labels = StandardScaler().fit(means[:BAGS]).transform(means), np.arange(BAGS) % 2
    peer = LogisticRegressionCV(max_iter=1000, scoring="neg_log_loss").fit(means[:BAGS], labels)
    header(["Synthetic bags", "Test AUC", "Test accuracy", "Seconds"])
    row(
        figures["training"]["trained"],
        f"{figures['auc']:.3f}",
        f"{figures['accuracy']:.0%}",
        f"{seconds:.0f}",
    )
    auc = roc_auc_score(labels, peer.decision_function(means[BAGS:]))
    row(
        "logistic regression on each bag's mean",
        f"{auc:.3f}",
        f"{np.mean(peer.predict(means[BAGS:]) == labels):.0%}",
        "",
    )


if __name__ == "__main__":
    parts = [each for each in (shares, speed, bags) if each.__name__ in sys.argv]
    with tempfile.TemporaryDirectory() as temporary:
        for part in parts or (shares, speed, bags):
            part(Path(temporary))
