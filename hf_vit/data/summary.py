"""What `inspect` reports, and `train` prints before it starts."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from typing import Any

from hf_vit.data.catalog import Catalog
from hf_vit.data.examples import Example
from hf_vit.data.names import SPLITS

IMBALANCE_WORTH_A_NOTE = 3
CLASSES_SHOWN = 20


def summarize(catalog: Catalog) -> dict[str, Any]:
    examples, classes = catalog.examples, catalog.classes
    counts = Counter((label, each.split) for each in examples for label in each.labels or ())
    by_class = {name: {split: counts[name, split] for split in SPLITS} for name in classes}
    sizes = [sum(row.values()) for row in by_class.values()]
    copies = _sharing(examples, lambda example: example.digest)
    groups = _sharing(examples, lambda example: example.group)

    def files(sets: list[list[Example]]) -> list[list[str]]:
        return [[example.source.name for example in members] for members in sets]

    def differing(sets: list[list[Example]], field: str) -> list[list[Example]]:
        return [members for members in sets if len({getattr(each, field) for each in members}) > 1]

    return {
        "classes": classes,
        "images": len(examples),
        "found": len(examples) + len(catalog.skipped),
        "skipped": [skipped._asdict() for skipped in catalog.skipped],
        "splits": {split: len(catalog.split(split)) for split in SPLITS},
        "counts": by_class,
        "made_validation": catalog.made_validation,
        "multi_label": catalog.multi_label,
        "imbalance": max(sizes) / min(sizes),
        "bit_depth": catalog.bit_depth,
        "groups": len({example.group for example in examples} - {None}),
        "groups_across_splits": [members[0].group for members in differing(groups, "split")],
        "duplicates": files(copies),
        "duplicates_across_splits": files(differing(copies, "split")),
        "duplicates_with_conflicting_labels": files(differing(copies, "labels")),
    }


def _sharing(examples: list[Example], key: Callable[[Example], Hashable]) -> list[list[Example]]:
    counts = Counter(map(key, examples))
    sets = defaultdict(list)
    for example in examples:
        if (value := key(example)) and counts[value] > 1:
            sets[value].append(example)
    return list(sets.values())


def describe(summary: dict[str, Any]) -> str:
    kind = ", several labels an image" if summary["multi_label"] else ""
    lines = [
        f"{summary['found']:,} files: {summary['images']:,} images in "
        f"{len(summary['classes']):,} classes{kind}; {len(summary['skipped']):,} skipped"
    ]
    rows = [*summary["counts"].items()][:CLASSES_SHOWN]
    width = max(len(name) for name in ["all", *dict(rows)])
    lines.append(" " * (width + 2) + "".join(f"{split:>12}" for split in SPLITS))
    for name, row in [*rows, ("all", summary["splits"])]:
        if row is summary["splits"] and len(summary["classes"]) > CLASSES_SHOWN:
            lines.append(f"  … and {len(summary['classes']) - CLASSES_SHOWN:,} more classes")
        lines.append(f"  {name:<{width}}" + "".join(f"{row[split]:>12,}" for split in SPLITS))
    return "\n".join(lines + _notes(summary))


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (", …" if len(names) > 3 else "")


def _notes(summary: dict[str, Any]) -> list[str]:
    notes = []
    if summary["made_validation"]:
        whole = f", keeping each of {summary['groups']:,} groups whole" if summary["groups"] else ""
        notes.append(f"Validation images were drawn from the training images{whole}.")
    if summary["imbalance"] >= IMBALANCE_WORTH_A_NOTE:
        notes.append(f"Imbalance: the largest class is {summary['imbalance']:.1f}× the smallest.")
    if summary["bit_depth"]:
        notes.append(f"16-bit images are read as {summary['bit_depth']}-bit data.")
    untrained = [name for name, row in summary["counts"].items() if not row["train"]]
    if untrained and summary["splits"]["train"]:
        notes.append(f"Classes with no training images: {_some(untrained)}")
    if groups := summary["groups_across_splits"]:
        notes.append(f"{len(groups):,} groups lie in more than one of your splits: {_some(groups)}")
    for key, what in [
        ("duplicates", ""),
        ("duplicates_across_splits", " in different splits"),
        ("duplicates_with_conflicting_labels", " with conflicting labels"),
    ]:
        if sets := summary[key]:
            first = " = ".join(sets[0][:3])
            notes.append(f"{len(sets):,} sets of duplicate files{what}, such as {first}")
    return notes + describe_skipped(summary["skipped"])


def describe_skipped(skipped: list[dict[str, str]]) -> list[str]:
    by_reason = defaultdict(list)
    for each in skipped:
        by_reason[each["reason"].partition(" (")[0]].append(each["file"])
    return [f"Skipped {len(files):,} ({why}): {_some(files)}" for why, files in by_reason.items()]
