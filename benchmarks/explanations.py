"""How true the maps are, and what they cost: explanations.py PETS_MODEL LINFORMER_MODEL

Both arguments are models fine-tuned on dogs vs cats, the first with the default base. With the one
argument `flowers`, it fits heads for flowers102 on newer bases, and measures those.

Flip rate: on the model's own input, grey out the 10, 20, 30, 50 and 70% of a 14×14 grid that a map
ranks highest. It is the mean share of predictions that change.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from common import SWIN_T, VIT_B, VIT_S, data_folder, header, race, row
from PIL import Image
from pytorch_grad_cam import GradCAM

from hf_vit import Classifier, finetune, load_image
from hf_vit.inference.onnx import Logits

NEWER_BASES = ("facebook/dinov2-with-registers-small", "google/siglip2-base-patch16-224")
IMAGES, CELLS, SHARES = 200, 14, (0.1, 0.2, 0.3, 0.5, 0.7)


def flip_rate(classifier: Classifier, pixels: torch.Tensor, maps: list[np.ndarray]) -> float:
    cells = F.adaptive_avg_pool2d(torch.from_numpy(np.stack(maps)), CELLS).flatten(1)
    ranks = cells.argsort(dim=1, descending=True).argsort(1).view(-1, 1, CELLS, CELLS)
    ranks = F.interpolate(ranks.float(), pixels.shape[-2:])
    grey = (torch.tensor(classifier.preprocessing.mean) * 255).round().byte()[:, None, None]
    answers = [
        classifier.logits(torch.where(ranks < round(share * CELLS**2), grey, pixels)).argmax(1)
        for share in (0, *SHARES)
    ]
    return (torch.stack(answers[1:]) != answers[0]).float().mean().item()


def on_the_input(classifier: Classifier, file: Path, method: str) -> np.ndarray:
    """The part of the map that lies on the model's input."""
    explanation = classifier.explain(file, method=method)
    box = [
        round(share * side)
        for share, side in zip(explanation.seen, 2 * explanation.size, strict=True)
    ]
    return np.asarray(Image.fromarray(explanation.heatmap).crop(box).resize((224, 224)))


def grad_cam(name: str, pixels: torch.Tensor) -> list[np.ndarray]:
    """At the last block's first norm, or Swin's final one."""
    classifier = Classifier.from_pretrained(name, device="cpu", dtype="float32")
    encoder = classifier.model.encoder
    grid = encoder.grids(224, 224)[-1]
    block = encoder.blocks[-1].requires_grad_()
    layer = encoder.norm if encoder.config.pooling == "mean" else block.norm1

    def as_image(tokens: torch.Tensor) -> torch.Tensor:
        return tokens[:, grid.prefix :].mT.unflatten(2, grid[:2])

    with GradCAM(Logits(classifier.model), [layer], as_image) as cam:
        return [
            m
            for part in pixels.split(8)
            for m in cam(classifier.preprocessing.normalize(part), None)
        ]


def faithfulness(models: dict[str, tuple[str, list[Path]]]) -> None:
    header(["Model", "Images", "Evidence", "Grad-CAM", "Ratio", "Rollout", "Cost, forward passes"])
    for title, (name, files) in models.items():
        classifier = Classifier.from_pretrained(name, device="cpu")
        pixels = torch.stack([classifier.preprocessing.load(file) for file in files])
        evidence, rollout = (
            flip_rate(
                classifier, pixels, [on_the_input(classifier, file, method) for file in files]
            )
            for method in ("evidence", "rollout")
        )
        peer = flip_rate(classifier, pixels, grad_cam(name, pixels))
        times = race(
            {
                "plain": lambda c=classifier, file=files[0]: c.probabilities(file),
                "explained": lambda c=classifier, file=files[0]: c.explain(file).heatmap,
            },
            rounds=15,
        )
        cost = f"{times['explained'] / times['plain']:.1f}"
        row(
            title,
            len(files),
            f"{evidence:.1%}",
            f"{peer:.1%}",
            f"{evidence / peer:.2f}×",
            f"{rollout:.1%}",
            cost,
        )


def localization(models: dict[str, str]) -> None:
    """An ImageNet model is asked for the class that it gives each pet alone."""
    folder = data_folder() / "pet_masks"
    files = sorted((folder / "images").iterdir())
    cats, dogs = (
        [file for file in files if file.name[0].isupper() == cat] for cat in (True, False)
    )
    header(["Model", "Pairs with both on their own half", "Peak on the pet"])
    for title, name in models.items():
        classifier, on_pet, both_right = Classifier.from_pretrained(name, device="cpu"), [], []
        alone = {file: classifier.explain(file) for file in files}
        for file, explanation in alone.items():
            trimap = Image.open(folder / "trimaps" / f"{file.stem}.png").resize(explanation.size, 0)
            on_pet.append(np.asarray(trimap).flat[explanation.heatmap.argmax()] != 2)
        for place, pets in enumerate(zip(cats, dogs, strict=False)):
            pets, pair, right = pets[:: 1 if place % 2 else -1], Image.new("RGB", (448, 448)), []
            for side, file in enumerate(pets):
                pair.paste(load_image(file).resize((224, 448)), (224 * side, 0))
            for side, file in enumerate(pets):
                cells = classifier.explain(pair, alone[file].label_id).cells.clip(0)
                right.append(np.array_split(cells, 2, axis=1)[side].sum() > cells.sum() / 2)
            both_right.append(all(right))
        row(
            title,
            f"{np.mean(both_right):.0%} of {len(both_right)}",
            f"{np.mean(on_pet):.0%} of {len(on_pet)}",
        )


def demo_latency(name: str) -> None:
    from gradio_client import Client, handle_file

    from hf_vit.demo.serve import launch, load_models

    app = launch(load_models([name]))
    with tempfile.TemporaryDirectory() as folder:
        photo = Path(folder, "photo.jpg")
        load_image(data_folder() / "formats/phone/iphone_13_pro_max.HEIC").save(photo, quality=92)
        client = Client(app.local_url, verbose=False)
        seconds = race({"": lambda: client.predict(handle_file(photo), api_name="/explain")})[""]
    print(f"\nA 12-megapixel upload to its prediction and overlay: {seconds:.2f} s")
    app.close()


def flowers(scratch: Path) -> None:
    data, models = data_folder() / "flowers102", {}
    one_each = [min(folder.iterdir()) for folder in sorted(data.glob("test/*"))]
    for base in NEWER_BASES:
        out = finetune(data / "train", scratch / base, model=base, effort="fast", image_size=224)
        models[base] = (str(out), one_each[::2])
    faithfulness(models)


def main(pets_model: str, linformer: str) -> None:
    imagenet = sorted((data_folder() / "imagenet_val/images").iterdir())[:IMAGES]
    pets = sorted((data_folder() / "pet_masks/images").iterdir())
    faithfulness(
        {
            "ViT-S/16": (VIT_S, imagenet),
            "Swin-T": (SWIN_T, imagenet),
            "ViT-B/16": (VIT_B, imagenet[:64]),
            "DINOv2-S, dogs vs cats": (pets_model, pets[::2]),
            "Linformer, dogs vs cats": (linformer, pets[::2]),
        }
    )
    localization(
        {
            "ViT-S/16": VIT_S,
            "Swin-T": SWIN_T,
            "DINOv2-S, dogs vs cats": pets_model,
            "Linformer, dogs vs cats": linformer,
        }
    )
    demo_latency(pets_model)


if __name__ == "__main__":
    if sys.argv[1:] == ["flowers"]:
        with tempfile.TemporaryDirectory() as temporary:
            flowers(Path(temporary))
    else:
        main(*sys.argv[1:])
