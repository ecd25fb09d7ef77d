"""What a column's name says of its part in a table."""

import re
from collections.abc import Iterable
from enum import IntEnum

from hf_vit.data.names import GROUP_WORDS, INDIVIDUALS, fold, words

MOST_COLUMNS = 50_000

_FILE = frozenset(
    "file filename filepath image imagename imagepath imageid imagefile imageindex img path "
    "id".split()
)
_ID = frozenset("id ids uid uuid idx index no nr num number name names code".split())
_PLAIN_LABEL = frozenset("label labels".split())
_USUAL_LABEL = frozenset("class classes target targets y".split())
_OTHER_LABEL = frozenset(
    "category categories breed species diagnosis dx finding findings choice truth gt grade "
    "classname labelname classid tag tags disease defect diagnostic condition "
    "annotations".split()
)
# Before `label`, these leave it the label. Any other word makes it one of several: `quality_label`.
_NEUTRAL = frozenset(
    "the image img true ground truth gt final main majority vote consensus class label target "
    "fine coarse finding diagnosis disease binary multi".split()
)
_EQUIPMENT = frozenset(
    "scanner machine device camera site source hospital center centre lab batch plate dataset "
    "project shape color colour".split()
)
_PLURAL = frozenset("labels tags classes categories targets findings attributes".split())
_PREDICTED = frozenset("pred predicted prediction predictions pseudo".split())
_SPLIT = frozenset("split set subset partition dataset usage phase".split())
# Facts about a file or its labelling, and not about what it shows.
_BOOKKEEPING = frozenset(
    "width height w h size bytes roi bbox box xmin xmax ymin ymax x y spacing resolution format "
    "license licence url date time timestamp created updated fold kfold confidence probability "
    "annotator annotators rater reviewer labeler worker hash md sha project lead".split()
)
_RATER = frozenset("annotator rater reader reviewer labeler labeller worker".split())
_QUANTITY = frozenset("age price count score weight height length area year amount value".split())


class LabelName(IntEnum):
    """How clearly a name says "label"."""

    NO = 0
    OTHER = 1  # `diagnosis`, `Finding Labels`
    USUAL = 2  # `class`, `target`
    PLAIN = 3  # `label`


def key(name: str) -> str:
    """The same for `Patient ID` and `patient_id`."""
    return re.sub(r"[\W_]+", "", fold(name)) or name


def find(columns: Iterable[str], wanted: str) -> str | None:
    columns = list(columns)
    return (
        wanted if wanted in columns else next((c for c in columns if key(c) == key(wanted)), None)
    )


def find_all(columns: Iterable[str], wanted: str) -> list[str]:
    """Those of `A,B,C` that are there. A column's own name may have a comma too."""
    columns = list(columns)
    if whole := find(columns, wanted):
        return [whole]
    return [found for name in wanted.split(",") if (found := find(columns, name.strip()))]


def _subject(name: str) -> list[str]:
    """The words of a name, without a final `id` or the like."""
    parts = words(name)
    while len(parts) > 1 and parts[-1] in _ID:
        parts.pop()
    if len(parts) == 1 and parts[0].removesuffix("id") in GROUP_WORDS:
        return [parts[0].removesuffix("id")]
    return parts or [""]


def label_name(name: str) -> LabelName:
    if key(name) in _PLAIN_LABEL:
        return LabelName.PLAIN
    if key(name) in _USUAL_LABEL:
        return LabelName.USUAL
    subject = _subject(name)
    is_label = subject[-1] in _PLAIN_LABEL | _OTHER_LABEL | _USUAL_LABEL - {"y"}
    is_plain = set(subject[:-1]) <= _NEUTRAL
    return LabelName.OTHER if is_label and is_plain else LabelName.NO


def is_file(name: str) -> bool:
    return key(name) in _FILE


def is_plural(name: str) -> bool:
    return _subject(name)[-1] in _PLURAL or words(name)[-1:] == ["ids"]


def is_split(name: str) -> bool:
    return key(name) in _SPLIT or _subject(name)[-1] in ("split", "partition")


def may_number_splits(name: str) -> bool:
    """Numbers in `set`, `phase` or `dataset` more often count something else."""
    return _subject(name)[-1] in ("split", "partition", "subset")


def is_id(name: str) -> bool:
    is_run_together = re.fullmatch(r"(p|pt|pat|subj|eye|animal|object|item|product)id", key(name))
    return words(name)[-1:] in (["id"], ["uid"], ["uuid"]) or is_run_together is not None


def is_equipment(name: str) -> bool:
    """Many individuals share one."""
    return _subject(name)[-1] in _EQUIPMENT


def is_group(name: str) -> bool:
    """`patient` and `source_slide_id` are. `age_group` and `Patient Age` are not."""
    subject = _subject(name)
    return subject[-1] in GROUP_WORDS and (len(subject) == 1 or subject != words(name))


def is_individual(name: str) -> bool:
    return is_group(name) and _subject(name)[-1] in INDIVIDUALS


def is_bookkeeping(name: str) -> bool:
    return not (_BOOKKEEPING | _PREDICTED).isdisjoint(words(name))


def is_rater(name: str) -> bool:
    return _subject(name)[-1] in _RATER


def is_quantity(name: str) -> bool:
    return _subject(name)[-1] in _QUANTITY


def is_usual(name: str) -> bool:
    """A heading, and not a cell such as `patient_07` or `class3`."""
    has_part = label_name(name) or is_group(name) or is_split(name)
    return bool(has_part) and not re.search(r"\d", name)
