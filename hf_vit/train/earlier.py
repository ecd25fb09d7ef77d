"""What a run takes over from `--model my-model`, a model that hf-vit has trained before."""

from dataclasses import dataclass, field, replace

import numpy as np

from hf_vit.console import say
from hf_vit.data.catalog import Catalog
from hf_vit.data.names import class_key, some
from hf_vit.data.slides.bags import digests_of
from hf_vit.heads.linear_probe import Head
from hf_vit.heads.task import Task, task_of
from hf_vit.heads.verdicts import Verdicts
from hf_vit.weights.load import Loaded
from hf_vit.weights.record import Record
from hf_vit.weights.save import record_of, saved_metrics

# Data that has this share of the earlier images can teach a head all that the earlier one knew.
NEARLY_ALL = 0.9
# Tuning would forget a class that has under this share of the images that it had.
SHARE_TO_RELEARN = 0.5


@dataclass
class Earlier:
    """By default there is no earlier model."""

    record: Record = field(default_factory=Record)
    # The images that the start of this run has learnt from, so that no figure may rest on them.
    seen: frozenset[bytes] = frozenset()
    classes: tuple[str, ...] = ()  # those that are kept, in their order
    task: Task | None = None
    head: Head | None = None  # where the new images alone could not replace it
    verdicts: Verdicts | None = None  # with its statistics
    class_sizes: np.ndarray | None = None  # the images that each class had

    def would_be_forgotten(self, counts: np.ndarray) -> list[str]:
        """The kept classes that have too few of the new images, by class, for tuning."""
        if self.head is None or self.class_sizes is None:
            return []
        is_scarce = counts[: len(self.classes)] < (SHARE_TO_RELEARN * self.class_sizes).clip(1)
        return [name for name, scarce in zip(self.classes, is_scarce, strict=True) if scarce]


def was_trained_here(base: Loaded) -> bool:
    """As opposed to a pretrained checkpoint, even one that `convert` has saved."""
    return base.is_ours and (
        "training" in (saved_metrics(base.folder) or {}) or bool(record_of(base))
    )


def whole_record(base: Loaded) -> Record:
    """With `tuned_on` filled in, which format version 1 did not record."""
    record = record_of(base) or Record(is_complete=False)
    if record.tuned_on is not None:
        return record
    return record._replace(tuned_on=frozenset() if has_frozen_encoder(base) else record.digests)


def has_frozen_encoder(base: Loaded) -> bool:
    """As far as its last run tells."""
    training = (saved_metrics(base.folder) or {}).get("training", {})
    return "frozen encoder" in training.get("trained", "")


def take_over(base: Loaded, catalog: Catalog, keep_classes: bool) -> Earlier:
    """Classes match by name, and the catalog takes the model's spelling of them."""
    model, training = base.require_head(), (saved_metrics(base.folder) or {}).get("training", {})
    record = whole_record(base)
    new_task = Earlier(record, seen=record.tuned_on or frozenset())
    classes = tuple(model.config.id2label[index] for index in range(model.config.num_labels))
    spelling, task = {class_key(name): name for name in classes}, task_of(model.config)
    shared = spelling.keys() & set(map(class_key, catalog.classes("train")))
    has_other_classes = not shared and len(catalog.classes("train")) > 1  # One is an addition.
    if not keep_classes or has_other_classes or (task.is_exclusive and catalog.multi_label):
        if keep_classes:
            say(f"This is a new task, so the model's classes ({some(classes)}) are not kept.")
        return new_task
    catalog.respell(spelling)
    earlier = replace(new_task, classes=classes, task=task)
    wanted = record.digests - catalog.withdrawn
    still_here = wanted & digests_of(catalog.split("train"))
    if record.is_complete and still_here == wanted:
        # A class that has no image now was relabelled, or taken back.
        return replace(earlier, classes=tuple(n for n in classes if class_key(n) in shared))
    has_all = record.is_complete and len(still_here) >= NEARLY_ALL * len(wanted)
    if has_all and len(shared) == len(classes):
        return earlier
    added = [name for name in catalog.classes("train") if name not in classes]
    say(
        f"Keeping the model's {len(classes):,} classes"
        + (f" and adding {some(added)}" if added else "")
        + ". For a head with only these images' classes, add --keep-classes false."
    )
    verdicts = Verdicts.of(base)
    sizes = np.full(len(classes), training.get("training_images", 0) / len(classes))
    if verdicts and task.is_exclusive:
        sizes = verdicts.statistics.counts.numpy()
    head = Head(model.head.weight.detach(), model.head.bias.detach())
    return replace(earlier, seen=record.digests, head=head, verdicts=verdicts, class_sizes=sizes)
