"""From images and the tables that match them to examples: splits, then labels, then groups."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from hf_vit.data.examples import DataOptions, Example, Labels, Source
from hf_vit.data.files import Skipped
from hf_vit.data.names import ACCEPTED_LAYOUTS, SPLITS, class_key, some, split_mentioned
from hf_vit.data.reader import columns as roles
from hf_vit.data.reader import file_names, table_splits
from hf_vit.data.reader.folders import Folders
from hf_vit.data.reader.matching import Match
from hf_vit.data.reader.offers import Evidence, LabelOffer, Offer, flag
from hf_vit.data.reader.table_groups import table_groups
from hf_vit.data.reader.table_labels import table_labels
from hf_vit.data.reader.weigh import (
    Decision,
    groups_are_of_use,
    question,
    weigh_groups,
    weigh_labels,
    weigh_splits,
)
from hf_vit.errors import HfVitError


@dataclass
class Layout:
    """What was found, before any image is decoded."""

    examples: list[Example]
    read_as: dict[str, str]  # where the labels, groups and splits came from
    skipped: list[Skipped] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    class_order: tuple[str, ...] = ()
    tables_used: set[str] = field(default_factory=set)
    question: str | None = None  # With no labels: what might give some.


@dataclass
class Sources:
    images: Sequence[Source]
    matches: list[Match]
    folders: Folders | None  # None where the images have no paths, as in a `Dataset`
    splits: Offer[str]  # those of the folders, or of a `DatasetDict`
    chosen: Match | None = None  # the table that the user named
    lists_are_splits: bool = True  # what `test.csv` lists is the test split
    # Tables that could not be read, though their names promise labels.
    faults: list[str] = field(default_factory=list)


def read(sources: Sources, options: DataOptions) -> Layout:
    level = _label_level(options, sources)
    names = {}
    if sources.folders:
        names = {n: name for place in sources.folders.places for n, name in place.files.items()}
    by_name, named_splits = file_names.labels_and_splits(
        names, sources.splits.values, level == "name"
    )
    matches = [match for match in sources.matches if _concerns_the_data(match, sources)]
    columns = {m: column for m in matches if (column := table_splits.split_column(m, options))}
    base = sources.splits if sources.splits.values else named_splits
    splits = _read_splits(base, matches, columns, sources, options)

    outside = sources.folders.outside if sources.folders else set()
    outside = outside.difference(*(match.images for match in matches))
    in_split: dict[str, set[int]] = {split: set() for split in SPLITS}
    for image in set(range(len(sources.images))) - outside:
        in_split[splits.values.get(image, "train")].add(image)

    offers: list[LabelOffer] = []
    if level != "none":
        if sources.folders:
            offers += sources.folders.labels(level if isinstance(level, int) else None)
        offers += [by_name, *table_labels(matches, columns, sources.chosen, options)]
    labels, ask = _read_labels(offers, in_split, sources)
    groups = _read_groups(labels, in_split["train"], names, matches, sources, options)

    layout = Layout(
        _examples(sources, labels, splits, groups, outside),
        {
            "labels": labels.origin or "none were found",
            "groups": groups.origin or ("none, as asked" if options.group else "none were found"),
            "splits": splits.origin or ("none, as asked" if options.split else "none were found"),
        },
        warnings=labels.warnings + splits.warnings + groups.warnings,
        class_order=labels.used[0].order if labels.used else (),
        tables_used=labels.tables | splits.tables | groups.tables,
        question=ask,
    )
    _account_for_tables(layout, sources, options.labels is not None)
    layout.warnings = [re.sub("^the ", "The ", warning) for warning in layout.warnings]
    return layout


def _label_level(options: DataOptions, sources: Sources) -> int | str | None:
    if options.label_level is None:
        return None
    level = str(options.label_level).strip().lower()
    if options.label_column or options.labels is not None:
        raise HfVitError("--label-level excludes --labels and --label-column. Keep one source.")
    if level != "none" and not sources.folders:
        raise HfVitError("--label-level is for folders of images. Use --label-column.")
    if level in ("name", "none"):
        return level
    if not re.fullmatch(r"-?\d+", level):
        raise HfVitError(f"--label-level {level}: give a number, `name` or `none`.")
    return int(level)


def _concerns_the_data(match: Match, sources: Sources) -> bool:
    """A table of a few images beside train/ and test/, such as class icons, does not."""
    if match is sources.chosen or not match.key or 2 * len(match.images) >= len(sources.images):
        return bool(match.pairs)
    is_outside = sources.folders and match.images <= sources.folders.outside
    is_a_list = split_mentioned(match.table.title) is not None
    named = [name for name in match.columns if roles.label_name(name)]
    # A list of the classes, whose ids happen to be the names of a few images.
    is_chance = len(match.missing) > len(match.pairs) or (
        match.names_files
        and all(
            len(set(match.columns[name])) == len(match.table) for name in named or match.columns
        )
        and all(cell.isdigit() for cell in match.table.columns[match.key])
        and not (named and match.table.title.lower() == "labels")
    )
    return bool(match.pairs) and (is_a_list or not (is_outside or is_chance))


def _read_splits(
    base: Offer[str],
    matches: list[Match],
    columns: dict[Match, str],
    sources: Sources,
    options: DataOptions,
) -> Decision[str]:
    if options.split == "none":
        return Decision()
    lists = (
        table_splits.list_offers([m for m in matches if m not in columns or m.table.has_header])
        if sources.lists_are_splits
        else []
    )
    if options.split and not columns:
        by_name = {name: m for m in matches for name in (m.table.name, m.table.location)}
        wanted = [options.split] if options.split in by_name else options.split.split(",")
        if unknown := [name for name in wanted if name not in by_name]:
            raise HfVitError(f"--split: {unknown[0]!r} is no column, nor a list of these images.")
        chosen = [by_name[name] for name in wanted]
        automatic = DataOptions(
            label_column=options.label_column, split_values=options.split_values
        )
        columns |= {m: name for m in chosen if (name := table_splits.split_column(m, automatic))}
        lists = [] if columns else [table_splits.lists_offer(chosen, Evidence.CHOSEN)]
    if options.split_values and not columns:
        raise HfVitError("--split-values: there is no split column. Name it with --split.")
    offers = [table_splits.column_offer(match, name, options) for match, name in columns.items()]
    return weigh_splits(base, lists, offers)


def _read_labels(
    offers: list[LabelOffer], in_split: dict[str, set[int]], sources: Sources
) -> tuple[Decision[Labels], str | None]:
    """The labels or, where there are none, a question that might lead to some."""
    if sources.chosen:
        _require_images(sources.chosen)
    labels = weigh_labels(offers, in_split)
    winner = labels.used[0] if labels.used else None
    for match in sources.matches:
        if winner and match.table.name in winner.tables and match.images & winner.values.keys():
            _require_images(match)
    faults = sources.faults + list(_unmatched_label_tables(sources))
    if (
        faults
        and offers
        and (not winner or (winner.evidence < Evidence.LIKELY and not winner.tables))
    ):
        instead = (
            f"To use {winner.origin} instead, add {winner.flags}" if winner else ACCEPTED_LAYOUTS
        )
        raise HfVitError(f"{faults[0]}\n{instead}")
    labels.warnings += faults
    if winner or not offers:
        return labels, None
    if unlikely := [each for each in offers if each.evidence == Evidence.UNLIKELY and each.values]:
        return labels, question("labels", unlikely)
    return weigh_labels(
        [sources.folders.single_class()], in_split
    ) if sources.folders else labels, None


def _absent(match: Match) -> str:
    rows = len(match.missing) + len({row for row, _ in match.pairs})
    return (
        f"{match.table.name} names {len(match.missing):,} files, of {rows:,}, that were not found, "
        f"such as {match.missing[0]!r}."
    )


def _require_images(match: Match) -> None:
    if match.names_files and len(match.missing) > len(match.pairs):
        raise HfVitError(f"{_absent(match)}\n{ACCEPTED_LAYOUTS}")
    if not match.pairs:
        raise HfVitError(f"{match.table.name} has no rows that name images.\n{ACCEPTED_LAYOUTS}")


def _unmatched_label_tables(sources: Sources) -> Iterator[str]:
    """Test images are often left out of a download, and a list of classes has no images."""
    for match in sources.matches:
        table = match.table
        is_promising = table.is_called_labels or table.is_called_metadata
        is_for_training = split_mentioned(table.title) in (None, "train")
        repeats = any(len(set(cells)) < len(cells) for cells in match.columns.values())
        has_labels = repeats or any(map(roles.label_name, match.columns))
        if (
            is_promising
            and is_for_training
            and has_labels
            and len(match.missing) > len(match.pairs)
        ):
            yield _absent(match)


def _read_groups(
    labels: Decision[Labels],
    in_training: set[int],
    names: dict[int, str],
    matches: list[Match],
    sources: Sources,
    options: DataOptions,
) -> Decision[str]:
    if options.group == "none":
        return Decision()
    kind = labels.used[0].kind if labels.used else None
    offers = list(table_groups(matches, kind if isinstance(kind, frozenset) else (), options.group))
    classes = labels.values or dict.fromkeys(range(len(sources.images)), ())
    if options.group:
        return weigh_groups(offers or [_by_pattern(sources.images, options.group)], classes)
    training = {image: own for image, own in classes.items() if image in in_training}
    is_of_use = partial(groups_are_of_use, labels=classes, training=training or classes)
    offers = [offer for offer in offers if offer.evidence == Evidence.CERTAIN or is_of_use(offer)]
    if sources.folders:
        kinds = (offer.kind for offer in labels.used[:1] + labels.agreeing)
        level = next((each[1] for each in kinds if isinstance(each, tuple)), None)
        labelled = {image: name for image, name in names.items() if image in classes}
        for guesses in (sources.folders.groups(level), file_names.groups(labelled, classes)):
            if best := next(filter(is_of_use, guesses), None):
                offers.append(best)
    return weigh_groups(offers, classes)


def _by_pattern(images: Sequence[Source], pattern: str) -> Offer[str]:
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise HfVitError(f"--group {pattern!r} is not a regular expression: {error}.") from None
    found = ((n, compiled.search(image.name)) for n, image in enumerate(images))
    values = {n: match[min(1, compiled.groups)] for n, match in found if match}
    values = {image: group for image, group in values.items() if group}
    if images and len(set(values.values())) < 2:
        path = images[0].name
        numbered = re.search(r"([^\W\d_]*[ _-]?)\d", path)
        example = rf"{re.escape(numbered[1])}(\d+)" if numbered else r"([^/]+)\.?[^/]*$"
        raise HfVitError(
            f"--group {pattern!r} is no column, and finds fewer than two groups in paths such as "
            f"{path}.\nGive a pattern whose brackets hold the group, like {flag('group', example)}"
        )
    missed = len(images) - len(values)
    warnings = (f"--group {pattern!r} finds no group in {missed:,} paths.",) if missed else ()
    return Offer(f"the pattern {pattern}", values, Evidence.CHOSEN, warnings=warnings)


def _examples(
    sources: Sources,
    labels: Decision[Labels],
    splits: Decision[str],
    groups: Decision[str],
    outside: set[int],
) -> list[Example]:
    problems = dict.fromkeys(outside, "lies outside the split folders")
    left_out = {}  # by split: why an image there has no label
    for offer in labels.used:
        problems |= offer.problems
        for split in {splits.values.get(image, "train") for image in offer.values}:
            if offer.tables and sources.folders:
                left_out[split] = "has no label in the table"
            elif isinstance(offer.kind, tuple):
                left_out[split] = "lies beside the folders, in no class"
    spelt = _as_the_folders_spell(labels)
    examples = []
    for image, source in enumerate(sources.images):
        own, split = labels.values.get(image), splits.values.get(image, "train")
        problem = problems.get(image) or (left_out.get(split) if own is None else None)
        own = own and spelt.get(own, own)
        examples.append(Example(source, own, split, groups.values.get(image), problem=problem))
    return examples


def _as_the_folders_spell(labels: Decision[Labels]) -> dict[Labels, Labels]:
    """A table's 7 is the folder `00007`."""
    folders = [offer for offer in labels.agreeing if isinstance(offer.kind, tuple)]
    names = {class_key(own[0]): own for offer in folders for own in offer.keys}
    distinct = (own for offer in labels.used for own in offer.keys if len(own) == 1)
    return {own: names[key] for own in distinct if (key := class_key(own[0])) in names}


def _account_for_tables(layout: Layout, sources: Sources, has_chosen: bool) -> None:
    """Rows whose files are absent are skipped. A table of most images is not dropped in silence."""
    for match in sources.matches:
        table = match.table
        if table.name in layout.tables_used:
            why = f"is named in {table.name} but was not found"
            layout.skipped += [Skipped(cell, why) for cell in dict.fromkeys(match.missing)]
            continue
        if has_chosen and any(map(roles.label_name, match.columns)):
            continue
        lists_classes = not match.names_files and not roles.is_group(match.key or "")
        is_mentioned = any(table.name in warning for warning in layout.warnings)
        if 2 * len(match.images) < max(1, len(sources.images)) or lists_classes or is_mentioned:
            continue
        if not match.columns and re.search("train|val|test", table.title, re.I):  # trainval.txt
            continue
        advice = f" Its columns are {some(match.columns, 8)}; choose one with --label-column."
        layout.warnings.append(
            table.fault
            or match.fault
            or f"The table {table.name} names {len(match.images):,} of the images, but is not used."
            + (advice if match.columns else "")
        )
