"""The labels that each table offers."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from hf_vit.data.examples import DataOptions, Labels
from hf_vit.data.names import class_key, some, split_mentioned, split_named, words
from hf_vit.data.reader import cells as cell_kinds
from hf_vit.data.reader import columns as roles
from hf_vit.data.reader.class_names import are_words
from hf_vit.data.reader.columns import LabelName
from hf_vit.data.reader.matching import Match
from hf_vit.data.reader.offers import Evidence, LabelOffer, flag
from hf_vit.errors import HfVitError

# With this share of the images listed under several labels, a table has one row a label.
SEVERAL_ROWS = 0.1
MOST_KINDS = 12
CONFLICT = "is listed twice with different labels (write several as a;b)"

Columns = tuple[str, ...]  # one label column, or one for each class


def table_labels(
    matches: list[Match], splits: dict[Match, str], chosen: Match | None, options: DataOptions
) -> list[LabelOffer]:
    """`splits` has each table's split column, and `chosen` is the table that `--labels` names."""
    candidates = {match: _candidates(match, splits.get(match), options) for match in matches}
    if options.label_column:
        _choose_columns(candidates, options.label_column, chosen)
    elif chosen and chosen in candidates:
        best = max(candidates[chosen].values(), default=Evidence.NONE)
        # A table with no labels does not turn its patients or widths into classes.
        is_alone = len(chosen.columns) == 1 and not any(map(roles.is_individual, chosen.columns))
        for columns, evidence in candidates[chosen].items():
            if evidence == best and (best > Evidence.UNLIKELY or is_alone):
                candidates[chosen][columns] = Evidence.CHOSEN
    holders = defaultdict(list)
    for match, own in candidates.items():
        for columns in own:
            holders[frozenset(map(roles.key, columns))].append((match, columns))
    offers = []
    for kind, alike in holders.items():
        everywhere = {c for match, columns in alike for c in match.table.columns[columns[0]]}
        parts = [
            _offer(match, columns, candidates[match][columns], everywhere)
            for match, columns in alike
        ]
        merged = _merged([replace(part, kind=kind) for part in parts])
        # The table's name is needed only where two tables with this column differ.
        by_column = flag("label-column", ",".join(alike[0][1]))
        offers += [replace(merged[0], flags=by_column)] if len(merged) == 1 else merged
    return offers


def _candidates(match: Match, split: str | None, options: DataOptions) -> dict[Columns, Evidence]:
    """Every column that could hold labels. Only the best named of them count for much."""
    table = match.table
    taken = [split, *roles.find_all(match.columns, options.group or "")]
    columns = {name: cells for name, cells in match.columns.items() if name not in taken}
    if table.has_header and len(set(columns.get("column 1", ""))) == len(table) > 2:
        del columns["column 1"]  # the row numbers that pandas leaves behind
    flags = _flag_columns({n: c for n, c in columns.items() if n not in table.classes})
    ranks: dict[Columns, LabelName] = {flags: LabelName.NO} if flags else {}
    aside = []
    for name, cells in columns.items():
        rank = LabelName.PLAIN if name in table.classes else roles.label_name(name)
        if roles.key(name) == "y" and any(words(other)[-1:] == ["x"] for other in columns):
            rank = LabelName.NO  # a coordinate
        if not any(cells):  # It yields to `class`, but leaves `sex` no chance to stand in for it.
            rank = min(rank, LabelName.OTHER)
        varies = len(set(cells)) > 1 or len(columns) == 1
        is_text = cell_kinds.is_all_distinct(cells) and not _is_measured(cells, name)
        if name in flags or not (rank or (varies and not is_text)):
            continue
        if not rank and (roles.is_bookkeeping(name) or _holds_groups(name, cells)):
            aside.append((name,))
        else:
            ranks[name,] = rank
    if flags and (len(ranks) == 1 or _is_one_hot([columns[name] for name in flags], 3)):
        ranks[flags] = LabelName.USUAL
    elif flags:  # They are as likely as the likeliest other column, short of a usual name.
        ranks[flags] = min(max(ranks.values()), LabelName.OTHER)
    if numbered := _numbered_label_columns([name for name in columns if name not in flags]):
        ranks[numbered] = LabelName.USUAL
    best = max(ranks.values(), default=LabelName.NO)
    evidence = _evidence(match, best, sum(rank == best for rank in ranks.values()))
    graded = {each: evidence if rank == best else Evidence.UNLIKELY for each, rank in ranks.items()}
    return graded | dict.fromkeys(aside, Evidence.UNLIKELY)


def _holds_groups(name: str, cells: Sequence[str]) -> bool:
    """`lesion` holds ids in one table, and kinds of lesion in another."""
    values = set(cells) - {""}
    is_like_classes = cell_kinds.is_flags(cells) or (
        len(values) <= MOST_KINDS and are_words(values)
    )
    return roles.is_group(name) and (roles.is_id(name) or not is_like_classes)


def _numbered_label_columns(columns: Collection[str]) -> Columns:
    """`label1`, `label2` and so on, which hold an image's labels between them."""
    numbered = tuple(name for name in columns if re.fullmatch(r"(label|tag)\d+", roles.key(name)))
    return numbered if len(numbered) > 1 else ()


def _is_measured(cells: Sequence[str], name: str) -> bool:
    """Distinct numbers are a continuous target, unless they are ids."""
    is_id = roles.is_id(name) or roles.is_file(name) or name == "column 1"
    return not is_id and cell_kinds.is_continuous(cells, name)


def _flag_columns(columns: dict[str, list[str]]) -> Columns:
    """One for each class. A 0/1 `label` is the label itself, but a 0/1 `tag` may be a class."""
    flags = [name for name, cells in columns.items() if cell_kinds.is_flags(cells)]
    if not _is_one_hot([columns[name] for name in flags], 3):
        is_label = [roles.label_name(n) >= LabelName.USUAL for n in flags]
        flags = [name for name, skip in zip(flags, is_label, strict=True) if not skip]
    return tuple(flags) if len(flags) > 1 else ()


def _is_one_hot(columns: list[list[str]], fewest: int) -> bool:
    rows = set(zip(*columns, strict=True))
    return len(columns) >= fewest and all(
        sum(cell.lower() in cell_kinds.YES for cell in row) == 1 for row in rows
    )


def _evidence(match: Match, name: LabelName, equals: int) -> Evidence:
    """For the table's best named columns, of which there are `equals`."""
    table = match.table
    if name:
        is_for_labels = (
            table.is_called_labels or table.is_called_metadata or split_named(table.title)
        )
        is_by_patient = not match.names_files and roles.is_group(match.key or "")
        is_certain = (name >= LabelName.USUAL and is_for_labels) or is_by_patient
        return Evidence.CERTAIN if is_certain else Evidence.LIKELY
    is_plain_list = not table.has_header and len(table.columns) == 2
    is_plain_list &= bool(split_mentioned(table.title)) or len(words(table.title)) < 2
    return Evidence(Evidence.POSSIBLE + (equals == 1) + (table.is_called_labels or is_plain_list))


def _choose_columns(
    candidates: dict[Match, dict[Columns, Evidence]], wanted: str, table: Match | None
) -> None:
    found = {match: tuple(roles.find_all(match.columns, wanted)) for match in candidates}
    names = dict.fromkeys(name for match in candidates for name in match.columns)
    if not roles.find(names, wanted):
        for name in map(str.strip, wanted.split(",")):
            if not roles.find(names, name):
                there_are = f"only: {some(names, 40)}" if names else "as no table names the images"
                raise HfVitError(f"--label-column: no table has {name!r}, {there_are}")
    for match, columns in found.items():
        if columns:
            is_rival = table is not None and table is not match and found.get(table)
            candidates[match][columns] = Evidence.LIKELY if is_rival else Evidence.CHOSEN


def _offer(
    match: Match, columns: Columns, evidence: Evidence, everywhere: Collection[str]
) -> LabelOffer:
    table, origin = match.table, match.origin(*columns)
    cells = {name: table.columns[name] for name in columns}
    first, warnings, fault = cells[columns[0]], list[str](), table.fault or match.fault
    if len(columns) > 1 and all(map(cell_kinds.is_flags, cells.values())):
        rows = cell_kinds.read_flags(cells)
        warnings += _uncertain(cells, origin)
    elif columns[0] in table.classes:
        rows = _declared(first, table.classes[columns[0]])
    else:
        by_column = [cell_kinds.read_labels(each, name, everywhere) for name, each in cells.items()]
        rows = (
            by_column[0] if len(columns) == 1 else list(map(_union, zip(*by_column, strict=True)))
        )
        if gaps := Counter(cell for cell, row in zip(first, rows, strict=True) if row is None):
            warnings.append(
                f"{gaps.total():,} cells of {origin} say {some(gaps)}, which is read as no label. "
                "If that is a class, rename it."
            )
        is_a_choice = evidence == Evidence.CHOSEN and all(map(str.isdigit, filter(None, first)))
        if cell_kinds.is_continuous(first, columns[0]) and not is_a_choice:
            fault = fault or (
                f"The label would be {origin}, but that is a continuous target "
                f"({some(dict.fromkeys(first))}), and hf-vit learns classes.\n"
                "Sort the values into named classes, or choose a column with --label-column."
            )
        if "-1" in first and {"0", "1"} <= set(first):
            warnings.append(
                f"{origin} has -1 as a class. If it means unlabelled, empty those cells."
            )
    is_blank = [not any(row) for row in zip(*cells.values(), strict=True)]
    values, problems, blank = _by_image(match, rows, is_blank)
    if len(problems) > len(values) and not match.names_files:
        fault = fault or (
            f"The label would be {origin}, but it differs between rows with the same "
            f"{match.key!r}, and no column names a file.\nAdd a column with each image's path."
        )
    elif problems:
        warnings.append(f"{len(problems):,} images have different labels in rows of {table.name}.")
    flags = [flag("labels", table.location), flag("label-column", ",".join(columns))]
    return LabelOffer(
        origin,
        values,
        evidence,
        " ".join(flags),
        tables=match.table_names,
        warnings=tuple(warnings),
        fault=fault,
        problems=problems,
        blank=frozenset(blank),
        order=tuple(table.classes.get(columns[0], ())),
    )


def _union(parts: Sequence[Labels | None]) -> Labels:
    return tuple(dict.fromkeys(label for labels in parts for label in labels or ()))


def _uncertain(cells: dict[str, list[str]], origin: str) -> Iterator[str]:
    """In a table of 1 and -1 alone, -1 plainly means no."""
    counts = Counter(cell.lower() for each in cells.values() for cell in each)
    uncertain = sum(counts[cell] for cell in cell_kinds.UNCERTAIN)
    if uncertain and any(counts[cell] for cell in cell_kinds.NO | {""}):
        yield f"{uncertain:,} cells of {origin} are -1, which is read as absent."


def _declared(cells: Sequence[str], names: Sequence[str]) -> list[Labels | None]:
    """A ClassLabel's ids. Data sets hide their test labels as -1."""
    rows = cell_kinds.read_labels(cells, "ids")
    return [
        None if not cell or not all(0 <= int(n) < len(names) for n in ids or ()) else
        tuple(names[int(n)] for n in ids or ())
        for cell, ids in zip(cells, rows, strict=True)
    ]  # fmt: skip


def _by_image(
    match: Match, rows: list[Labels | None], is_blank: list[bool]
) -> tuple[dict[int, Labels], dict[int, str], set[int]]:
    """Each image's labels, those that the rows contradict each other on, and those left blank."""
    values, differing, blank = dict[int, Labels](), set(), set()
    for row, image in match.pairs:
        labels = rows[row]
        if is_blank[row]:
            blank.add(image)
        elif labels is not None:
            earlier = values.setdefault(image, labels)
            if earlier != labels and set(map(class_key, earlier)) != set(map(class_key, labels)):
                values[image] = _union([earlier, labels])
                differing.add(image)
    has_raters = any(roles.is_rater(n) and len(set(c)) > 1 for n, c in match.columns.items())
    is_one_row_a_label = len(differing) >= max(2, SEVERAL_ROWS * len(values))
    if match.names_files and is_one_row_a_label and not has_raters:
        differing = set()
    values = {image: labels for image, labels in values.items() if image not in differing}
    return values, dict.fromkeys(differing, CONFLICT), blank - values.keys() - differing


def _merged(offers: list[LabelOffer]) -> list[LabelOffer]:
    """Tables with the same column continue each other, as train.csv and test.csv do."""
    families: list[list[LabelOffer]] = []
    known: list[dict[int, Labels]] = []
    for offer in offers:
        fits = (
            place
            for place, values in enumerate(known)
            if all(values.get(n, labels) == labels for n, labels in offer.values.items())
        )
        if (place := next(fits, len(known))) == len(known):
            families.append([])
            known.append({})
        families[place].append(offer)
        known[place] |= offer.values
    return list(map(_joined, families, known))


def _joined(family: list[LabelOffer], values: dict[int, Labels]) -> LabelOffer:
    best = max(family, key=lambda offer: (offer.evidence, len(offer.values)))
    others = [offer.tables[0] for offer in family if offer is not best and offer.values]
    blank = {image for offer in family for image in offer.blank}
    # An empty cell means "none of them" if any image has several labels, and else "unknown".
    if any(len(labels) > 1 for labels in set(values.values())):
        values = dict.fromkeys(blank, ()) | values
    return replace(
        best,
        origin=best.origin + (f" and {some(others)}" if others else ""),
        values=values,
        tables=tuple(name for offer in family for name in offer.tables),
        warnings=tuple(warning for offer in family for warning in offer.warnings),
        fault=next((offer.fault for offer in family if offer.fault), None),
        problems={image: why for offer in family for image, why in offer.problems.items()},
    )
