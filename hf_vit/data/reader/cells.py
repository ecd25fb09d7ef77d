"""The cells of a label column, as classes."""

import re
from collections.abc import Collection, Sequence
from itertools import compress

from hf_vit.data.examples import Labels
from hf_vit.data.names import whole_number
from hf_vit.data.reader import columns as roles

MISSING = frozenset(["na", "n/a", "#n/a", "nan", "null", "<na>"])
YES = frozenset("1 1.0 1,0 true yes y x".split())
NO = frozenset("0 0.0 0,0 false no n".split())
UNCERTAIN = frozenset("-1 -1.0 -1,0".split())
# Fractions such as 0.5, 1 and 1.5 may be grades. More of them than this are measurements.
MOST_GRADES = 12
# In fewer rows than this, every one may have a class of its own by chance.
ROWS_TO_JUDGE = 10
_LIST_ITEM = re.compile(r'"((?:[^"\\]|\\.)*)"|\'([^\']*)\'|([^\s,\[\]](?:[^,\[\]]*[^\s,\[\]])?)')
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|\.\d+)(e[+-]?\d+)?", re.I)


def is_flags(cells: Sequence[str]) -> bool:
    """A yes or no in each row."""
    values = {cell.lower() for cell in set(cells)} - MISSING - {""}
    return bool(values) and values <= YES | NO | UNCERTAIN and not {"x", "y"} <= values


def is_all_distinct(cells: Sequence[str]) -> bool:
    """Ids, captions and times, as opposed to classes."""
    given = list(filter(None, cells))
    return len(given) >= ROWS_TO_JUDGE and len(set(given)) > 0.9 * len(given)


def is_continuous(cells: Sequence[str], column: str) -> bool:
    values = {cell for cell in set(cells) if cell and cell.lower() not in MISSING}
    if not values or not all(map(_NUMBER.fullmatch, values)):
        return False
    numbers = [whole_number(value) for value in values]
    if None in numbers:
        is_list = any(re.fullmatch(r"\d+,\d", value) for value in values) and roles.is_plural(
            column
        )
        return not is_list and (len(values) > MOST_GRADES or 2 * len(values) > len(cells) > 4)
    whole = [number for number in numbers if number is not None]
    is_scattered = 2 * len(values) > len(cells) and max(whole) - min(whole) > 10 * len(values)
    is_amount = roles.is_quantity(column) or is_all_distinct(cells) or is_scattered
    return len(values) > MOST_GRADES and is_amount and not roles.is_id(column)


def _missing_among(values: set[str]) -> set[str]:
    """`NA` is a class beside `EU` and `AS`, and a gap beside `cat` or `3`."""
    marks = {value for value in values if value.lower() in MISSING}
    others = values - marks

    def is_a_code_like_the_others(mark: str) -> bool:
        alike = [v for v in others if v.isalpha() and len(v) <= 4 and v.isupper() == mark.isupper()]
        return mark.isalpha() and (
            mark == "Na" or (mark == "NA" and 2 * len(alike) >= len(others) > 0)
        )

    return {mark for mark in marks if not is_a_code_like_the_others(mark)}


def read_labels(
    cells: Sequence[str], column: str, elsewhere: Collection[str] = ()
) -> list[Labels | None]:
    """Each cell's labels, or None where it has none. An empty cell gives no labels.

    `;` and `|` always part labels; a comma or space does when it must. A small table may not show
    which, so the cells of the same column `elsewhere` count too.
    """
    own = set(cells) - {""}
    everywhere = (own | set(elsewhere)) - {""}
    missing = _missing_among(everywhere)
    values = own - missing
    if values and all(value[0] + value[-1] == "[]" for value in values):
        read = _lists(values)
    else:
        separator = "[;|]"
        if not any(re.search(separator, value) for value in values):
            known = {part.strip() for v in everywhere - missing for part in re.split(separator, v)}
            plural = roles.is_plural(column)
            separator = next(
                (s for s in (",", r"\s+") if _parts_labels(known, s, plural)), separator
            )
        read = {value: _tidy(re.split(separator, value)) for value in values}
    return [read.get(cell) if cell else () for cell in cells]


def _tidy(parts: Sequence[str]) -> Labels:
    stripped = filter(None, map(str.strip, parts))
    return tuple(dict.fromkeys(re.sub(r"^([+-]?\d+)\.0+$", r"\1", part) for part in stripped))


def _lists(values: set[str]) -> dict[str, Labels]:
    """`['cat', 'dog']`, `[0 2]`, or a 0 or 1 for every class."""
    items = {}
    for value in values:
        spaced = (
            re.sub(r"(?<=[\d.])\s+(?=\d)", ",", value) if not re.search("['\"]", value) else value
        )
        items[value] = ["".join(groups) for groups in _LIST_ITEM.findall(spaced)]
    width = len(next(iter(items.values())))
    flat = [item.rstrip(".") for each in items.values() for item in each]
    if width > 1 and all(len(each) == width for each in items.values()) and is_flags(flat):
        numbers = list(map(str, range(width)))
        return {
            value: tuple(compress(numbers, (item.rstrip(".").lower() in YES for item in each)))
            for value, each in items.items()
        }
    return {value: _tidy(each) for value, each in items.items()}


def _parts_labels(values: set[str], separator: str, plural: bool) -> bool:
    """Whether `cat dog` is two labels, while `hot dog` and `Carcinoma, invasive` are one each."""
    split = [[part.strip() for part in re.split(separator, value)] for value in values]
    parts = {part for pieces in split if len(pieces) > 1 for part in pieces}
    if not parts:
        return False
    if all(part.isdigit() for part in parts):
        return plural or separator != "," or parts <= values
    vocabulary = {part for pieces in split for part in pieces}
    alone = len(parts & values) / len(parts)
    # Tags combine freely, in any number. `ace of clubs` and its kin always have three words.
    combine = len(vocabulary) < len(values) and (alone > 0 or len(set(map(len, split))) > 2)
    return alone == 1 or (plural and (alone > 0.5 or combine))


def read_flags(columns: dict[str, list[str]]) -> list[Labels | None]:
    """One column for each class. A blank or -1 cell is a no."""
    rows: dict[tuple[str, ...], Labels] = {}
    for row in zip(*columns.values(), strict=True):
        if row not in rows:
            rows[row] = tuple(compress(columns, (cell.lower() in YES for cell in row)))
    return [rows[row] for row in zip(*columns.values(), strict=True)]
