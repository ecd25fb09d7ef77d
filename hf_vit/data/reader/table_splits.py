"""The splits that each table offers: in a column, or by being called `test.txt`."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence

from hf_vit.data.examples import DataOptions
from hf_vit.data.names import (
    SPLITS,
    fold,
    some,
    split_mentioned,
    split_named,
    whole_number,
    without_split,
    words,
)
from hf_vit.data.reader import cells as cell_kinds
from hf_vit.data.reader import columns as roles
from hf_vit.data.reader.matching import Match
from hf_vit.data.reader.offers import Evidence, Offer, flag
from hf_vit.errors import HfVitError

# Of two numbered parts, one that has this share of the rows is for training.
CLEAR_MAJORITY = 0.6


def split_column(match: Match, options: DataOptions) -> str | None:
    labels = roles.find_all(match.columns, options.label_column or "")
    columns = {name: cells for name, cells in match.columns.items() if name not in labels}
    if options.split and options.split != "none":
        return roles.find(columns, options.split)
    flags = sum(map(cell_kinds.is_flags, columns.values()))
    for name, cells in columns.items():
        values = set(cells) - {""}
        if len(values) > 20 or not values:
            continue
        in_words = [value for value in values if _split_in(value)]
        if cell_kinds.is_flags(cells) and _flagged_split(name):
            # Among other 0/1 columns, `train` is a vehicle.
            if words(name)[0] == "is" or flags == 1 or roles.key(name) != "train":
                return name
        elif roles.is_split(name):
            is_numbered = _are_numbers(values) and roles.may_number_splits(name)
            if in_words or options.split_values or is_numbered:
                return name
        elif len(in_words) == len(values) > 1 and not roles.label_name(name):
            return name
    title = set(words(match.table.title))
    is_about_splits = title & {"split", "splits", "partition"}
    is_one_split = split_mentioned(" ".join(title - {"eval"}))
    is_bare = not match.table.has_header and len(columns) == 1
    return next(iter(columns)) if is_bare and is_about_splits and not is_one_split else None


def _split_in(cell: str) -> str | None:
    cell = unicodedata.normalize("NFKC", cell)  # Japanese keyboards type full-width letters.
    return split_named(cell) or (split_mentioned(cell) if len(words(cell)) <= 2 else None)


def _are_numbers(values: set[str]) -> bool:
    return all(whole_number(value) is not None for value in values)


def _flagged_split(name: str) -> str | None:
    """`validation` for `is_valid`, and `train` for `is_training_image`."""
    parts = words(name)
    return split_named(name) or (
        split_named(parts[1]) if parts[:1] == ["is"] and parts[1:] else None
    )


def column_offer(match: Match, column: str, options: DataOptions) -> Offer[str]:
    cells, origin = match.table.columns[column], match.origin(column)
    counts = Counter(filter(None, cells))
    meaning = {cell: split for cell in counts if (split := _split_in(cell))}
    warnings = []
    if options.split_values:
        stated = _stated_values(options.split_values)
        meaning |= {cell: stated[_key(cell)] for cell in counts if _key(cell) in stated}
    elif cell_kinds.is_flags(cells) and (flagged := _flagged_split(column)):
        other = "test" if flagged == "train" else "train"
        meaning = {cell: flagged if cell.lower() in cell_kinds.YES else other for cell in counts}
        held_out = sum(count for cell, count in counts.items() if meaning[cell] == "validation")
        if 2 * held_out > len(cells):  # `is_valid` may also mean that an image is sound.
            warnings.append(f"{origin} is true in most rows, so it is not read as a split.")
            counts.clear()
            meaning = {}
    elif _are_numbers(set(counts)):
        if len(counts) in (2, 3):
            meaning = _numbered(counts, origin, "test" in match.table.title.lower())
            origin += f" ({', '.join(f'{cell} is {split}' for cell, split in meaning.items())})"
        else:
            warnings.append(
                f"{origin} has {len(counts)} numbers, so it is not read as a split. To use it, add "
                + _values_flag(sorted(counts), ["train"] * (len(counts) - 1) + ["test"])
            )
            counts.clear()
    if unknown := sorted(counts.keys() - meaning.keys()):
        example = _values_flag(unknown, ["train"] * len(unknown))
        raise HfVitError(
            f"{match.table.name}: the split {unknown[0]!r} is not train, validation or test.\n"
            f"Correct it, or say what it means, as in {example}"
        )
    values = match.values([meaning.get(cell) for cell in cells])
    flags = flag("split", column if match.table.has_header else match.table.location)
    return Offer(origin, values, Evidence.CERTAIN, flags, None, match.table_names, tuple(warnings))


def _key(cell: str) -> str:
    number = whole_number(cell.strip())
    return fold(cell) if number is None else str(number)


def _stated_values(text: str) -> dict[str, str]:
    stated = {}
    for pair in text.split(","):
        cell, _, name = pair.rpartition("=")
        if not cell or not (split := split_named(name)):
            raise HfVitError(f"--split-values {text}: write it as 0=train,1=validation,2=test.")
        stated[_key(cell)] = split
    return stated


def _values_flag(cells: Sequence[str], splits: Sequence[str]) -> str:
    return flag("split-values", ",".join(map("=".join, zip(cells, splits, strict=True))))


def _numbered(counts: Counter[str], origin: str, mentions_test: bool) -> dict[str, str]:
    """0, 1 and 2 are train, validation and test by custom. For 0 and 1 there is no custom."""
    cells = sorted(counts, key=float)
    [(largest, size)] = counts.most_common(1)
    if len(cells) == 3:
        if counts[cells[0]] == size:
            return dict(zip(cells, SPLITS, strict=True))
        readings = [SPLITS, ["train" if cell == largest else "test" for cell in cells]]
    else:
        other = "test" if mentions_test else "validation"
        if size >= CLEAR_MAJORITY * counts.total():
            return {cell: "train" if cell == largest else other for cell in cells}
        readings = [["train", other], [other, "train"]]
    raise HfVitError(
        f"The splits come from {origin}, but its numbers ({some(cells)}) do not show which part is "
        f"for training.\nChoose with {' or '.join(_values_flag(cells, each) for each in readings)}"
    )


def list_offers(matches: list[Match]) -> list[Offer[str]]:
    """Lists such as train1.txt and test1.txt belong together, and train2.txt to another offer."""
    schemes = defaultdict(list)
    for match in matches:
        if split_mentioned(match.table.title):
            schemes[without_split(match.table.title).lower()].append(match)
    offers, lone = [], list[Match]()
    for lists in schemes.values():
        if len({split_mentioned(match.table.title) for match in lists}) > 1:
            offers.append(lists_offer(lists, Evidence.LIKELY))
        else:
            lone += lists
    held_out = [match for match in lone if split_mentioned(match.table.title) != "train"]
    return offers + ([lists_offer(held_out, Evidence.PLAUSIBLE)] if held_out else [])


def lists_offer(lists: list[Match], evidence: Evidence) -> Offer[str]:
    """An image in two lists is held out. A training list may well name everything."""
    values, by_split = dict[int, str](), defaultdict[str, set[int]](set)
    for match in lists:
        by_split[split_mentioned(match.table.title) or "train"] |= match.images
    for split in SPLITS:
        values |= dict.fromkeys(by_split[split], split)
    names = [match.table.name for match in lists]
    twice = by_split["train"] & (by_split["validation"] | by_split["test"])
    warning = f"{len(twice):,} images are in more than one of {some(names)}, and are held out."
    return Offer(
        f"the lists {some(names)}" if len(names) > 1 else f"the list {names[0]}",
        values,
        evidence,
        flag("split", ",".join(names)),
        tables=tuple(name for match in lists for name in match.table_names),
        warnings=(warning,) if twice else (),
    )
