"""Listing, checking and loading images, and how time and memory grow with their number."""

import io
import os
import tempfile
import time
from pathlib import Path

from common import data_folder, header, race, row, whole_process
from PIL import Image
from synthetic import make_images

REFUSAL = """
import resource, sys, time
from hf_vit import HfVitError, load_image
resource.setrlimit(resource.RLIMIT_DATA, (2**29, 2**29))
start = time.perf_counter()
try:
    load_image(sys.argv[1])
except HfVitError:
    print(time.perf_counter() - start)
"""


def growth(scratch: Path) -> None:
    from hf_vit.data.catalog import find_examples
    from hf_vit.data.examples import DataOptions

    header(["Files", "Listing, s", "`inspect`, s", "Peak MB"])
    for count in (10_000, 100_000):
        make_images(scratch / str(count), count, 10, (16, 16))
        start = time.perf_counter()
        find_examples(scratch / str(count), DataOptions())
        listing = time.perf_counter() - start
        _, seconds, peak = whole_process("-m", "hf_vit", "inspect", scratch / str(count))
        row(f"{count:,}", f"{listing:.2f}", f"{seconds:.1f}", f"{peak:.0f}")
    header(["`train` at 56 px, images", "Effort", "Seconds", "Peak MB"])
    make_images(scratch / "1000", 1000, 10, (16, 16))
    for count in (1000, 10_000):
        command = ["train", scratch / str(count), "--image-size", 56, "--max-steps", 20]
        _, seconds, peak = whole_process("-m", "hf_vit", *command, "--out", scratch / f"m{count}")
        row(f"{count:,}", "balanced, 20 steps", f"{seconds:.0f}", f"{peak:.0f}")


def large_files(scratch: Path) -> None:
    Image.new("1", (20_000, 20_000)).save(scratch / "huge.png")
    seconds = float(whole_process("-c", REFUSAL, scratch / "huge.png").last_line)
    print(f"\nA 400-megapixel PNG is refused in {seconds * 1000:.0f} ms under a 512 MB cap.")

    import transformers

    from hf_vit import load_image
    from hf_vit.weights.load import load_model

    photo = io.BytesIO()
    load_image(data_folder() / "formats/phone/iphone_13_pro_max.HEIC").save(
        photo, "JPEG", quality=92
    )
    (file := scratch / "photo.jpg").write_bytes(photo.getvalue())
    ours = load_model("facebook/dinov2-small").preprocessing.whole_picture(224)
    stock = transformers.ViTImageProcessor(resample=3)
    times = race(
        {
            "stock": lambda: stock(
                transformers.image_utils.load_image(os.fspath(file)), return_tensors="pt"
            ),
            "hf-vit": lambda: ours.normalize(ours.load(file)),
        },
        rounds=15,
    )
    print(
        f"A {Image.open(file).size} JPEG of {len(photo.getvalue()) / 1e6:.1f} MB, to 224 px: stock "
        f"{times['stock'] * 1000:.0f} ms, hf-vit {times['hf-vit'] * 1000:.0f} ms "
        f"({times['stock'] / times['hf-vit']:.1f}×)."
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        # A child's peak memory counts its parent's, so these come before the large imports.
        growth(Path(temporary))
        large_files(Path(temporary))
