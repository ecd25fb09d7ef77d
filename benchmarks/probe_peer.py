"""The peer for `fast`: probe_peer.py TABLE.csv SEED [BASE SIDE]

scikit-learn's logistic regression on the stock DINOv2's class token and mean patch token, with its
strength chosen by cross-validation. The last line printed is the test accuracy as JSON.
"""

import json
import sys

import common  # noqa: F401
import pandas as pd
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, StratifiedKFold
from sklearn.preprocessing import scale
from transformers import AutoImageProcessor, AutoModel

BATCH = 32
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HAS_BF16 = DEVICE == "cuda" or torch.cpu._is_avx512_bf16_supported()


@torch.inference_mode()
def main(
    table_file: str, seed: str, base: str = "facebook/dinov2-small", side: str = "224"
) -> float:
    table = pd.read_csv(table_file)
    whole = {"size": {"height": int(side), "width": int(side)}, "do_center_crop": False}
    processor = AutoImageProcessor.from_pretrained(base, **whole)
    model = AutoModel.from_pretrained(base).to(DEVICE, torch.bfloat16 if HAS_BF16 else None)
    pooled = []
    for start in range(0, len(table), BATCH):
        images = [Image.open(file).convert("RGB") for file in table.file[start : start + BATCH]]
        pixels = processor(images, return_tensors="pt").pixel_values
        tokens = model(pixels.to(DEVICE, model.dtype)).last_hidden_state.float().cpu()
        pooled.append(torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], dim=1))
    features, is_test = scale(torch.cat(pooled).double().numpy()), table.split == "test"
    search = GridSearchCV(
        LogisticRegression(max_iter=1000),
        {"C": [0.01, 0.1, 1]},
        cv=StratifiedKFold(3, shuffle=True, random_state=int(seed)),
    ).fit(features[~is_test], table.label[~is_test])
    return search.score(features[is_test], table.label[is_test])


if __name__ == "__main__":
    print(json.dumps({"accuracy": main(*sys.argv[1:])}))
