"""What a practised engineer writes by hand: tuned_peer.py TABLE.csv SEED [BASE]

A timm ViT-S/16 from ImageNet-21k, with all weights tuned for 5 epochs: AdamW at 1e-4 and ten times
that for the head, one cycle, mild crops, no mirroring, smoothed labels. The table has `file`,
`label` and `split`. The last line printed is the test accuracy as JSON.
"""

import json
import sys
from collections.abc import Callable

from common import VIT_S  # isort: skip

import pandas as pd
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import v2

EPOCHS, BATCH, RATES = 5, 16, [1e-4, 1e-3]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HAS_BF16 = DEVICE == "cuda" or torch.cpu._is_avx512_bf16_supported()


class Rows(Dataset):
    def __init__(self, table: pd.DataFrame, *steps: Callable) -> None:
        self.rows = list(zip(table.file, table.label, strict=True))
        scaling = [v2.ToImage(), v2.ToDtype(torch.float32, True), v2.Normalize([0.5], [0.5])]
        self.transform = v2.Compose([*steps, *scaling])

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        file, label = self.rows[index]
        return self.transform(Image.open(file).convert("RGB")), label


def batches(rows: Rows, shuffle: bool) -> DataLoader:
    on_gpu = DEVICE == "cuda"
    return DataLoader(
        rows, BATCH, shuffle, num_workers=4 * on_gpu, pin_memory=on_gpu, persistent_workers=on_gpu
    )


def main(table_file: str, seed: str, base: str = f"hf-hub:{VIT_S}") -> None:
    torch.manual_seed(int(seed))
    table = pd.read_csv(table_file)
    table["label"], classes = pd.factorize(table.label, sort=True)
    augment = v2.RandomResizedCrop(224, (0.6, 1)), v2.ColorJitter(0.2, 0.2)
    train = batches(Rows(table[table.split == "train"], *augment), shuffle=True)
    test = Rows(table[table.split == "test"], v2.Resize((224, 224)))
    model = timm.create_model(base, pretrained=True, num_classes=len(classes)).to(DEVICE)

    def logits(pixels: torch.Tensor) -> torch.Tensor:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=HAS_BF16):
            return model(pixels.to(DEVICE, non_blocking=True)).float()

    body = [each for name, each in model.named_parameters() if not name.startswith("head")]
    groups = [{"params": body}, {"params": model.head.parameters()}]
    optimizer = torch.optim.AdamW(groups, weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, RATES, EPOCHS * len(train), pct_start=0.1, cycle_momentum=False
    )
    for _ in range(EPOCHS):
        for pixels, labels in train:
            labels = labels.to(DEVICE, non_blocking=True)
            F.cross_entropy(logits(pixels), labels, label_smoothing=0.1).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    model.eval()
    with torch.inference_mode():
        right = [logits(x).argmax(1).cpu() == labels for x, labels in batches(test, shuffle=False)]
    print(json.dumps({"accuracy": torch.cat(right).float().mean().item()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
