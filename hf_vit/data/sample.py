"""The `sample` data: handwritten digits (Alpaydin and Kaynak, CC BY 4.0) from scikit-learn."""

import io

import numpy as np
from PIL import Image

from hf_vit.data.examples import Example, InMemory

TRAIN_IMAGES, TEST_IMAGES = 500, 200


def sample_examples() -> list[Example]:
    from sklearn.datasets import load_digits

    digits = load_digits()
    chosen = np.random.default_rng(0).permutation(len(digits.target))[: TRAIN_IMAGES + TEST_IMAGES]
    examples = []
    for place, index in enumerate(chosen):
        ink = Image.fromarray((255 - digits.images[index] * 255 / 16).astype(np.uint8))
        encoded = io.BytesIO()
        ink.resize((64, 64), Image.Resampling.BICUBIC).save(encoded, "PNG")
        label, split = str(digits.target[index]), "train" if place < TRAIN_IMAGES else "test"
        source = InMemory(f"{split}/{label}/{index}.png", encoded.getvalue())
        examples.append(Example(source, (label,), split))
    return examples
