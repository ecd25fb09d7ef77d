"""What `inspect` reports, and `train` prints before it starts."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from typing import Any

from hf_vit.data.catalog import Catalog
from hf_vit.data.examples import Example
from hf_vit.data.names import SPLITS, counted, some
from hf_vit.data.scaling import Scaling

IMBALANCE_WORTH_A_NOTE = 3
CLASSES_SHOWN = 20


def summarize(catalog: Catalog) -> dict[str, Any]:
    examples, classes = catalog.examples, catalog.classes()
    counts = Counter((label, each.split) for each in examples for label in each.labels or ())
    by_class = {name: {split: counts[name, split] for split in SPLITS} for name in classes}
    sizes = [sum(row.values()) for row in by_class.values()]
    copies = _sharing(examples, lambda example: example.digest)
    groups = _sharing(examples, lambda example: example.group)

    def files(sets: list[list[Example]]) -> list[list[str]]:
        return [[example.source.name for example in members] for members in sets]

    def differing(sets: list[list[Example]], field: str) -> list[list[Example]]:
        return [members for members in sets if len({getattr(each, field) for each in members}) > 1]

    read_as = dict(catalog.read_as)
    if catalog.made_validation:
        read_as["splits"] += "; validation images were drawn from the training images"
    summary = {
        "classes": classes,
        "images": len(examples),
        "found": len(examples) + len(catalog.skipped),
        "skipped": [skipped._asdict() for skipped in catalog.skipped],
        "splits": {split: len(catalog.split(split)) for split in SPLITS},
        "counts": by_class,
        "made_validation": catalog.made_validation,
        "multi_label": catalog.multi_label,
        "imbalance": max(sizes) / min(sizes),
        **catalog.scaling.to_saved(),
        "groups": len({example.group for example in examples} - {None}),
        "groups_across_splits": [members[0].group for members in differing(groups, "split")],
        "duplicates": files(copies),
        "duplicates_across_splits": files(differing(copies, "split")),
        "duplicates_with_conflicting_labels": files(differing(copies, "labels")),
        "read_as": read_as,
        "unit": "bags" if catalog.has_bags else "tiles" if catalog.scale.tile_size else "images",
    }
    return summary | {"warnings": catalog.warnings + _warnings(summary)}


def _sharing(examples: list[Example], key: Callable[[Example], Hashable]) -> list[list[Example]]:
    counts = Counter(map(key, examples))
    sets = defaultdict(list)
    for example in examples:
        if (value := key(example)) and counts[value] > 1:
            sets[value].append(example)
    return list(sets.values())


def describe(summary: dict[str, Any]) -> str:
    kind = ", several labels an image" if summary["multi_label"] else ""
    found = f"{summary['found']:,} files: " if summary["unit"] == "images" else ""
    lines = [
        f"{found}{summary['images']:,} {summary['unit']} in "
        f"{counted(len(summary['classes']), 'class')}{kind}; {len(summary['skipped']):,} skipped"
    ]
    rows = [*summary["counts"].items()][:CLASSES_SHOWN]
    width = max(len(name) for name in ["all", *dict(rows)])
    lines.append(" " * (width + 2) + "".join(f"{split:>12}" for split in SPLITS))
    for name, row in [*rows, ("all", summary["splits"])]:
        if row is summary["splits"] and len(summary["classes"]) > CLASSES_SHOWN:
            lines.append(f"  … and {len(summary['classes']) - CLASSES_SHOWN:,} more classes")
        lines.append(f"  {name:<{width}}" + "".join(f"{row[split]:>12,}" for split in SPLITS))
    return "\n".join(lines + _notes(summary))


def _notes(summary: dict[str, Any]) -> list[str]:
    read_as = summary["read_as"]
    whole = f"; each of the {summary['groups']:,} is kept whole" if summary["groups"] else ""
    notes = [
        f"Labels: {read_as['labels']}.",
        f"Groups: {read_as['groups']}{whole}.",
        f"Splits: {read_as['splits']}.",
        *([f"Tiles: {read_as['tiles']}."] if "tiles" in read_as else []),
        *Scaling.from_saved(summary).describe(),
    ]
    if summary["imbalance"] >= IMBALANCE_WORTH_A_NOTE:
        notes.append(f"Imbalance: the largest class is {summary['imbalance']:.1f}× the smallest.")
    if summary["duplicates"]:
        notes.append(_duplicates(summary["duplicates"], ""))
    warnings = [f"Warning: {warning}" for warning in summary["warnings"]]
    return notes + describe_skipped(summary["skipped"]) + warnings


def _duplicates(sets: list[list[str]], which: str) -> str:
    example = " = ".join(sets[0][:3])
    return f"{counted(len(sets), 'set')} of duplicate files{which}, such as {example}"


def _warnings(summary: dict[str, Any]) -> list[str]:
    warnings = []
    untrained = [name for name, row in summary["counts"].items() if not row["train"]]
    if untrained and summary["splits"]["train"]:
        warnings.append(f"Classes with no training images: {some(untrained)}")
    if groups := summary["groups_across_splits"]:
        warnings.append(
            f"{len(groups):,} groups lie in more than one of your splits: {some(groups)}"
        )
    if sets := summary["duplicates_across_splits"]:
        warnings.append(_duplicates(sets, " in different splits"))
    if sets := summary["duplicates_with_conflicting_labels"]:
        warnings.append(_duplicates(sets, " with conflicting labels"))
    return warnings


def describe_skipped(skipped: list[dict[str, str]]) -> list[str]:
    by_reason = defaultdict(list)
    for each in skipped:
        by_reason[each["reason"].partition(" (")[0]].append(each["file"])
    return [f"Skipped {len(files):,} ({why}): {some(files)}" for why, files in by_reason.items()]
