"""What the owner has taught in `hf-vit teach`: a table in DIR.run, and copies of added images.

The table is only ever appended to or shortened, and is read from the top.
"""

import hashlib
import heapq
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from hf_vit.data.catalog import Catalog
from hf_vit.data.checking import DIGEST_BYTES, check_images, digest_of
from hf_vit.data.examples import Example, Labels, Source
from hf_vit.data.files import File, Skipped
from hf_vit.data.names import class_key, counted, fold
from hf_vit.data.reader.tables import read_text, text_rows
from hf_vit.errors import HfVitError
from hf_vit.heads.task import Task
from hf_vit.inference.output import from_text, new_text_file, write_csv
from hf_vit.reports.scoring import Scored
from hf_vit.weights.drafts import draft_file
from hf_vit.weights.folder import run_folder

TABLE_FILE, ADDED_FOLDER = "corrections.csv", "added"
CORRECTED, CONFIRMED, REMOVED, ADDED, ACCEPTED = ACTIONS = (
    "corrected",
    "confirmed",
    "removed",
    "added",
    "accepted",  # a suggestion, in bulk
)
LEFT_OUT = "was left out in hf-vit teach"
LANDMARKS, LANDMARK_BYTES = 3, 6
_DIGEST = re.compile(f"[0-9a-f]{{{2 * DIGEST_BYTES}}}")


class Change(NamedTuple):
    step: int  # Undoing takes back all the rows of the last step.
    action: str
    file: str  # for the reader; the image is known by its digest
    was: str
    label: str
    digest: bytes
    group: str  # of an added image
    data: str  # the data that was open
    landmarks: str  # by which that data is known after a move


def effect_of_review(catalog: Catalog, scored: Scored, task: Task) -> str | None:
    """Review looks at a model's mistakes alone, so whatever it changes flatters that model."""
    if not catalog.reviewed:
        return None
    kept, own = set(map(id, catalog.examples)), set(map(id, scored.examples))
    is_test = scored.examples[0].split == "test"
    share_scored = len(own) / sum((each.split == "test") == is_test for each in catalog.examples)
    # A tuned encoder leaves only a sample to be scored, which would have had its share of these.
    is_sample = share_scored < 0.5
    lost = (each for each in catalog.reviewed if id(each) not in (kept if is_sample else own))
    left_out = sum((each.split == "test") == is_test for each in lost)
    changed = own & set(map(id, catalog.reviewed))
    if not (changed or left_out):
        return None
    right = task.is_right(scored.probabilities, scored.truth)
    unchanged = [id(each) not in changed for each in scored.examples]
    least = right[unchanged].sum() / (len(right) + left_out * (share_scored if is_sample else 1))
    return (
        f"Review changed {counted(len(changed), 'scored label')} and left out "
        f"{counted(left_out, 'image')}. "
        f"If those count as mistakes, the accuracy is {least:.1%}."
    )


def landmarks_of(catalog: Catalog) -> str:
    digests = heapq.nsmallest(LANDMARKS, {each.digest for each in catalog.examples})
    return " ".join(digest[:LANDMARK_BYTES].hex() for digest in digests)


def label_text(labels: Labels | None) -> str:
    return ";".join(labels or ())


class Corrections:
    def __init__(self, model: Path) -> None:
        self.file = run_folder(model) / TABLE_FILE
        self.folder = run_folder(model) / ADDED_FOLDER

    def read(self) -> list[Change]:
        if not self.file.exists():
            return []
        header, *rows = text_rows(read_text(File(TABLE_FILE, str(self.file)))) or [[]]
        changes = []
        for number, row in enumerate(rows, 2):
            cells = dict.fromkeys(Change._fields, "")
            cells |= zip(map(fold, header), map(from_text, row), strict=False)
            step, action, digest = (fold(cells[name]) for name in ("step", "action", "digest"))
            if not (step.isdecimal() and action in ACTIONS and _DIGEST.fullmatch(digest)):
                raise HfVitError(
                    f"{self.file}: row {number} lacks its step, action or digest. "
                    "Mend that row, or delete it."
                )
            names = cells["file"], cells["was"], cells["label"]
            rest = cells["group"], cells["data"], cells["landmarks"]
            changes.append(Change(int(step), action, *names, bytes.fromhex(digest), *rest))
        return changes

    def fingerprint(self) -> str:
        """Empty if there is no change."""
        changes = self.read()
        return hashlib.sha256(repr(changes).encode()).hexdigest()[:16] if changes else ""

    def _write(self, changes: Iterable[Change]) -> None:
        with new_text_file(self.file) as stream:
            rows = (change._asdict() | {"digest": change.digest.hex()} for change in changes)
            write_csv(stream, Change._fields, (list(row.values()) for row in rows))
            stream.flush()
            os.fsync(stream.fileno())

    def append(self, changes: Iterable[Change]) -> None:
        """As one step."""
        earlier = self.read()
        step = max((change.step for change in earlier), default=0) + 1
        self._write([*earlier, *(change._replace(step=step) for change in changes)])

    def undo(self) -> list[Change]:
        """Returns the rows that were taken back."""
        changes = self.read()
        undone = [change for change in changes if change.step == changes[-1].step]
        self._write(change for change in changes if change.step != changes[-1].step)
        return undone

    def keep_copy(self, image: Source) -> bytes:
        """Returns its digest."""
        digest = digest_of(image)
        if not any(self.folder.glob(f"{digest.hex()}-*")):
            name = re.sub(r"[^\w.-]+", "_", os.path.basename(image.name), flags=re.A)[-80:]
            with (
                draft_file(self.folder / f"{digest.hex()}-{name}") as draft,
                image.stream() as stream,
            ):
                draft.write_bytes(stream.read())
        return digest

    def copies(self) -> dict[bytes, File]:
        found = {}
        for file in sorted(self.folder.glob("*-*")):
            digest, _, name = file.name.partition("-")
            if _DIGEST.fullmatch(digest):
                found[bytes.fromhex(digest)] = File(f"{ADDED_FOLDER}/{name}", str(file))
        return found

    def apply(self, catalog: Catalog, data: str, already_checked: set[bytes]) -> int:
        """Changes `catalog`, which was read from `data`. Returns the rows that do not fit it.

        The data's own label wins wherever it is no longer the one that was corrected.
        """
        if not (changes := self.read()) and not self.folder.exists():
            return 0
        edit, copies = _Edit(catalog), self.copies()
        related = _related_data(changes, data, edit)
        new = {
            change.digest: Example(copies[change.digest], group=change.group or None)
            for change in changes
            if change.action in (ADDED, ACCEPTED) and change.data in related
            if change.digest in copies and change.digest not in edit.by_digest
        }
        catalog.scaling = check_images(list(new.values()), catalog.scaling, already_checked)
        for digest, example in new.items():
            if example.digest == digest and not example.problem:
                edit.by_digest[digest].append(example)
                edit.unlabelled.append(example)
        unfit = sum(not edit.make(change) for change in changes)
        edit.finish(copies)
        return unfit


def _related_data(changes: list[Change], data: str, edit: "_Edit") -> set[str]:
    """Images that were added to another data set must not turn up in this one."""
    here = {digest[:LANDMARK_BYTES].hex() for digest in edit.by_digest}
    return {data, ""} | {
        change.data
        for change in changes
        if change.digest in edit.by_digest
        or class_key(change.label) in edit.spelling
        or not here.isdisjoint(change.landmarks.split())
    }


class _Edit:
    """A catalog, as the rows change it."""

    def __init__(self, catalog: Catalog) -> None:
        self.catalog, self.unlabelled = catalog, list(catalog.unlabelled)
        self.spelling = {class_key(name): name for name in catalog.classes()}
        self.by_digest: dict[bytes, list[Example]] = defaultdict(list)
        for example in self.unlabelled:
            example.labels = None
        for example in catalog.examples + self.unlabelled:
            self.by_digest[example.digest].append(example)
        self.accepted, self.removed = set[int](), set[int]()  # by `id`
        self.first_labels: dict[int, Labels] = {}  # of the images that were corrected

    def _labels(self, text: str) -> Labels:
        names = [text] if class_key(text) in self.spelling else text.split(";")
        spelt = (self.spelling.setdefault(class_key(n), n.strip()) for n in names if n.strip())
        return tuple(sorted(set(spelt)))

    def make(self, change: Change) -> bool:
        """Whether it fits, or the data already agrees with it."""
        examples, labels = self.by_digest.get(change.digest, []), self._labels(change.label)
        was = None if change.action in (ADDED, ACCEPTED) else self._labels(change.was)
        if change.action == REMOVED:
            self.removed.update(id(each) for each in examples if each.labels in (was, None))
            return True
        for example in examples:
            if example.labels == was:
                if was is not None:
                    self.first_labels.setdefault(id(example), was)
                example.labels = labels
                if change.action == ACCEPTED:
                    self.accepted.add(id(example))
        return any(example.labels == labels for example in examples)

    def finish(self, copies: Collection[bytes]) -> None:
        catalog, everything = self.catalog, self.catalog.examples + self.unlabelled
        labelled = [each for each in everything if each.labels is not None]
        removed = [each for each in labelled if id(each) in self.removed]
        kept = [each for each in labelled if id(each) not in self.removed]
        catalog.examples = [each for each in kept if id(each) not in self.accepted]
        catalog.accepted = [each for each in kept if id(each) in self.accepted]
        changed = [e for e in kept if self.first_labels.get(id(e), e.labels) != e.labels]
        catalog.reviewed = changed + removed
        catalog.unlabelled = [each for each in catalog.unlabelled if each.labels is None]
        newly_labelled = {each.source.name for each in self.unlabelled if each.labels is not None}
        catalog.skipped = [each for each in catalog.skipped if each.file not in newly_labelled]
        catalog.skipped += [Skipped(each.source.name, LEFT_OUT) for each in removed]
        catalog.withdrawn = {*copies, *(each.digest for each in removed + catalog.accepted)}
        catalog.withdrawn -= {each.digest for each in catalog.examples}
