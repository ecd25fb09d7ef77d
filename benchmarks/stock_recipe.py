"""The peer for fine-tuning: AutoModelForImageClassification under a plain Trainer.

Usage: stock_recipe.py TABLE.csv LEARNING_RATE OUT [BASE EPOCHS SIDE]. The table has `file`, `label`
and `split`. The last line printed is the test accuracy as JSON.
"""

import json
import sys

import torch
from datasets import Dataset, Image
from torchvision.transforms import v2
from transformers import (
    AutoImageProcessor,
    AutoModelForImageClassification,
    Trainer,
    TrainingArguments,
    set_seed,
)

BASE = "facebook/dinov2-small"
# Those of every base that is measured.
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def main(
    table: str, rate: str, out: str, base: str = BASE, epochs: str = "3", side: str = "224"
) -> float:
    set_seed(0)
    rows = Dataset.from_csv(table).class_encode_column("label").cast_column("file", Image("RGB"))
    processor = AutoImageProcessor.from_pretrained(base)
    augment = v2.Compose(
        [
            v2.RandomResizedCrop(int(side), scale=(0.5, 1)),
            v2.RandomHorizontalFlip(),
            v2.ToImage(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize(MEAN, STD),
        ]
    )

    def split(name, pixels):
        return rows.filter(lambda value: value == name, input_columns="split").with_transform(
            lambda batch: {"pixel_values": pixels(batch["file"]), "labels": batch["label"]}
        )

    model = AutoModelForImageClassification.from_pretrained(
        base, num_labels=rows.features["label"].num_classes, ignore_mismatched_sizes=True
    )
    arguments = TrainingArguments(
        out,
        learning_rate=float(rate),
        num_train_epochs=int(epochs),
        per_device_train_batch_size=16,
        per_device_eval_batch_size=16,
        warmup_steps=0.1,
        bf16=torch.cuda.is_available() or torch.cpu._is_avx512_bf16_supported(),
        use_cpu=not torch.cuda.is_available(),
        dataloader_num_workers=12 if torch.cuda.is_available() else 0,
        remove_unused_columns=False,
        save_strategy="no",
        report_to="none",
    )
    train = split("train", lambda images: [augment(image) for image in images])
    trainer = Trainer(model, arguments, train_dataset=train)
    trainer.train()
    trainer.save_model()
    test = split("test", lambda images: processor(images, return_tensors="pt").pixel_values)
    result = trainer.predict(test)
    return float((result.predictions.argmax(1) == result.label_ids).mean())


if __name__ == "__main__":
    print(json.dumps({"accuracy": main(*sys.argv[1:])}))
