"""The peer for fine-tuning: AutoModelForImageClassification under a plain Trainer.

Usage: stock_recipe.py TABLE.csv LEARNING_RATE OUT. The table has `file`, `label` and `split`.
The last line printed is the test accuracy as JSON.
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


def main(table: str, rate: str, out: str) -> None:
    set_seed(0)
    rows = Dataset.from_csv(table).class_encode_column("label").cast_column("file", Image("RGB"))
    processor = AutoImageProcessor.from_pretrained(BASE)
    augment = v2.Compose(
        [
            v2.RandomResizedCrop(224),
            v2.RandomHorizontalFlip(),
            v2.ToImage(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize(processor.image_mean, processor.image_std),
        ]
    )

    def split(name, pixels):
        return rows.filter(lambda value: value == name, input_columns="split").with_transform(
            lambda batch: {"pixel_values": pixels(batch["file"]), "labels": batch["label"]}
        )

    model = AutoModelForImageClassification.from_pretrained(
        BASE, num_labels=rows.features["label"].num_classes
    )
    arguments = TrainingArguments(
        out,
        learning_rate=float(rate),
        num_train_epochs=3,
        per_device_train_batch_size=16,
        per_device_eval_batch_size=16,
        warmup_steps=0.1,
        bf16=True,
        use_cpu=not torch.cuda.is_available(),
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
    print(json.dumps({"accuracy": (result.predictions.argmax(1) == result.label_ids).mean()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
