"""What the names that people give to folders, files and columns mean."""

import re
import unicodedata
from collections.abc import Sequence

from hf_vit.errors import HfVitError

SPLITS = ("train", "validation", "test")
ACCEPTED_LAYOUTS = (
    "Accepted layouts: one folder for each class (cat/1.jpg), also inside train/ and test/; "
    "labels in the file names (cat.1.jpg); or a labels.csv with file and label columns."
)

_SPLIT = re.compile(
    r"(?:(?:seg|images?|imgs?|data)[ _-])?"
    r"(?:(?P<train>train(?:ing)?)|(?P<validation>val(?:id(?:ation|ate)?)?|dev|eval)"
    r"|(?P<test>test(?:ing)?|holdout|evaluation))"
    r"(?:[ _-]?(?:set|data|dataset|images?|imgs?|jpg|split|dir|\d+))?"
)
_NUMBERED = re.compile(r"([^\W\d_].*?)[ ._-]+\(?\d+\)?|([^\W\d_]\D*?)\d+")
_CAMERA = re.compile(
    r"(?:img|img_e|mvimg|dsc[nf]?|dji|pxl|p|imgp|pict|cimg|sam|gopr|vid|images?|photo|pic|picture"
    r"|frame|scan|tile|patch|file|sample|download|untitled|capture)[\W\d_]*(?:wa)?"
    r"|(?:screen ?shot|whatsapp image)\b.*"
)

FILE_COLUMNS = "file filename filepath image imagename imagepath imageid img path id".split()
LABEL_COLUMNS = (
    "class classes classname category categories target targets tag tags breed species diagnosis "
    "dx labelname y"
).split()
GROUP_COLUMNS = "group groupid patient patientid slide slideid subject subjectid".split()
SPLIT_COLUMNS = "split set subset partition".split()


def fold(text: str) -> str:
    """The same for spellings that differ in case, or in how a system stores accents."""
    return unicodedata.normalize("NFC", text).strip().casefold()


def class_key(label: str) -> str:
    """`Cat` and `cat.` are one class, but the letters `A` and `a`, or `Aa` and `AA`, are two."""
    label = unicodedata.normalize("NFC", label).strip()
    if len(label) <= 2:
        return label
    return unicodedata.normalize("NFKC", label).casefold().removesuffix(".").rstrip("\0")


def is_hub_id(name: object) -> bool:
    """Whether something that is not on disk reads as `owner/name`, not as a mistyped path."""
    return (
        isinstance(name, str)
        and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(?<!\.zip)(?<!\.csv)", name) is not None
    )


def split_named(name: str) -> str | None:
    match = _SPLIT.fullmatch(fold(name))
    return match.lastgroup if match else None


def split_mentioned(name: str) -> str | None:
    """The split in a longer name, such as `test_labels.csv`."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)
    return next(filter(None, map(split_named, words)), None)


def label_in_name(file_name: str) -> str | None:
    """`american_bulldog` from `american_bulldog_12.jpg`, and nothing from `IMG_001.jpg`."""
    stem = re.sub(r"(?<=\d) ?(\(\d+\)|- Copy|copy)$", "", file_name.rpartition(".")[0] or file_name)
    match = _NUMBERED.fullmatch(stem)
    label = match and (match[1] or match[2])
    return None if not label or _CAMERA.fullmatch(label.lower()) else label


def without_numbers(label: str) -> str:
    """`tumor` from `tumor_12`."""
    return re.sub(r"([ ._-]+\d+)+$", "", label)


def column_key(name: str) -> str:
    return re.sub(r"[\W_]+", "", fold(name))


def find_column(
    columns: Sequence[str], usual: Sequence[str], chosen: str | None = None, option: str = ""
) -> str | None:
    """The column that the user chose with `option`, or else the first that has a usual name."""
    by_key = {column_key(column): column for column in reversed(columns)}
    if chosen is None:
        return next((by_key[key] for key in usual if key in by_key), None)
    if column_key(chosen) not in by_key:
        raise HfVitError(f"{option}: there is no column {chosen!r}, only {', '.join(columns)}.")
    return by_key[column_key(chosen)]


def label_columns(columns: Sequence[str], chosen: str | None) -> list[str]:
    """The columns that may hold the label, going by their names."""
    if plain := find_column(columns, ["label", "labels"], chosen, "--label-column"):
        return [plain]
    return [column for column in columns if column_key(column) in LABEL_COLUMNS]
