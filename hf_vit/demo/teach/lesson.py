"""A model with its data, and the changes that its owner makes to that."""

import copy
import posixpath
import threading
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from hf_vit.console import say
from hf_vit.data.catalog import Catalog
from hf_vit.data.checking import check_images
from hf_vit.data.examples import Example, Source
from hf_vit.data.files import Skipped, images_in
from hf_vit.data.names import class_key, some
from hf_vit.data.summary import describe_skipped
from hf_vit.demo.teach.live import Fit, refit
from hf_vit.errors import HfVitError
from hf_vit.features.store import checked_images
from hf_vit.train import corrections
from hf_vit.train.clock import Clock
from hf_vit.train.corrections import Change, Corrections, label_text, landmarks_of
from hf_vit.train.earlier import Earlier, take_over
from hf_vit.train.job import Job, join_processes
from hf_vit.train.recipe import resolve
from hf_vit.train.run import read_catalog, train
from hf_vit.train.source import NO_DATA, DataSource
from hf_vit.train.start import starting_point
from hf_vit.weights.folder import CONFIG_FILE, features_folder
from hf_vit.weights.save import saved_metrics

MAX_LABEL_LENGTH = 200


class State(NamedTuple):
    """The data after all the changes so far."""

    changes: list[Change]
    catalog: Catalog
    labelled: dict[bytes, Example]  # accepted ones too
    unlabelled: dict[bytes, Example]


class Lesson:
    """The caller holds the model folder's lock. Safe to share between threads."""

    def __init__(
        self, out: Path, source: DataSource, unlabelled: Sequence[Path], settings: dict[str, Any]
    ) -> None:
        self.out, self.source, self.settings = out, source, settings
        self.corrections = Corrections(out)
        # A change is written at once, and does not wait for the fit of the one before.
        self._writing, self.computing = threading.RLock(), threading.RLock()
        self._checked = checked_images(features_folder(out))
        self._open()
        files = [images_in(path, str(path)) for path in unlabelled]
        loose = [Example(file) for images, _, _ in files for file in images]
        for example in loose:
            example.group = self._group_named(PurePath(example.source.name).parent.name)
        passed_over = [each for each in self._as_read.passed_over if each.split == "train"]
        self._loose, skipped = self._check(loose + [replace(e, problem=None) for e in passed_over])
        skipped += [fault for _, faults, _ in files for fault in faults]
        for line in describe_skipped([each._asdict() for each in skipped]):
            say(line)

    @property
    def _training(self) -> dict[str, Any]:
        model = {"model": str(self.out.absolute())} if (self.out / CONFIG_FILE).exists() else {}
        return self.source.settings | self.settings | model | {"effort": "fast"}

    def _open(self) -> None:
        self._start = start = starting_point(None, self._training, resolve(None, self._training))
        if (self.out / CONFIG_FILE).exists() and not start.continued:
            raise HfVitError(
                f"{self.out} was not trained by hf-vit, and saving would replace it.\n"
                f"To start from it, use: hf-vit teach NEW-FOLDER --model {self.out}"
            )
        self._as_read = read_catalog(self.source.data, start, self._checked)
        if self._as_read.has_bags:
            raise HfVitError("Teaching is for single images, and this data has bags of tiles.")
        if start.continued and self.source.data != NO_DATA:
            classes = start.continued.model.config.id2label.values()
            found = self._as_read.classes() + [each.label for each in self.corrections.read()]
            if not {*map(class_key, classes)} & {*map(class_key, found)}:
                raise HfVitError(
                    f"{self.source.data} has none of the model's classes ({some(classes)}).\n"
                    "Name the model's own data with --data."
                )
        self._landmarks = landmarks_of(self._as_read)
        self.job = Job(start.options, *join_processes(start.options), self.out, Clock(None))
        preprocessing = replace(start.loaded.preprocessing, scaling=self._as_read.scaling)
        self.base = replace(start.loaded, preprocessing=preprocessing)
        self._state: State | None = None
        self._fit: Fit | None = None
        self.fitted_state: State | None = None  # which `fit` was last called on

    @cached_property
    def _groups(self) -> dict[str, str]:
        groups = {each.group for each in self._as_read.examples if each.group}
        return {posixpath.basename(group): group for group in groups}

    def _group_named(self, name: str) -> str | None:
        """Where the data has patients, images from one folder must not count as several."""
        return self._groups.get(name, name) if self._groups else None

    def _check(self, examples: list[Example]) -> tuple[list[Example], list[Skipped]]:
        check_images(examples, self.base.preprocessing.scaling, self._checked)
        faults = [Skipped(each.source.name, each.problem) for each in examples if each.problem]
        return [each for each in examples if not each.problem], faults

    @property
    def state(self) -> State:
        with self._writing:
            if self._state is None:
                self._state = self._applied()
            return self._state

    def _applied(self) -> State:
        catalog, changes = copy.copy(self._as_read), self.corrections.read()
        catalog.examples = list(map(copy.copy, catalog.examples))
        catalog.unlabelled = list(map(copy.copy, catalog.unlabelled))
        self.corrections.apply(catalog, self.source.data, self._checked)
        labelled = {each.digest: each for each in catalog.examples + catalog.accepted}
        copies = [Example(file, digest=d) for d, file in self.corrections.copies().items()]
        taken = {*labelled, *(c.digest for c in changes if c.action == corrections.REMOVED)}
        # Labelling the user's test images would be training on them.
        taken |= {each.digest for each in catalog.unlabelled if each.split != "train"}
        offered = copies + self._loose + catalog.unlabelled  # A later one gives the name.
        unlabelled = {each.digest: each for each in offered if each.digest not in taken}
        return State(changes, catalog, labelled, unlabelled)

    def fit(self) -> Fit | None:
        """For the latest changes. None until there are two classes."""
        with self.computing:
            state = self.state
            catalog = state.catalog
            if state is not self.fitted_state:
                earlier = Earlier()
                if self._start.continued and catalog.split("train"):
                    earlier = take_over(self._start.continued, catalog, keep_classes=True)
                can_fit = len(catalog.classes("train")) >= (1 if earlier.head else 2)
                fit = refit(self.job, self.base, catalog, earlier, self._fit) if can_fit else None
                self._fit, self.fitted_state = fit, state
            return self._fit

    def example(self, digest: bytes) -> Example:
        state = self.state
        if found := state.labelled.get(digest) or state.unlabelled.get(digest):
            return found
        raise HfVitError("That image is no longer here. Load the page again.")

    def _change(self, example: Example, label: str | None, is_bulk: bool) -> Change:
        was = label_text(example.labels)
        if label is None:
            action = corrections.REMOVED
        elif example.labels is None:
            action = corrections.ACCEPTED if is_bulk else corrections.ADDED
        else:
            is_same = class_key(label) == class_key(was)
            action = corrections.CONFIRMED if is_same else corrections.CORRECTED
        if action in (corrections.ADDED, corrections.ACCEPTED):
            self.corrections.keep_copy(example.source)
        is_new = example.labels is None
        group = is_new and (example.group or self._group_named(corrections.ADDED))
        facts = (example.source.name, was, label or "", example.digest, group or "")
        return Change(0, action, *facts, self.source.data, self._landmarks)

    def _checked_label(self, label: str) -> str:
        label, catalog = " ".join(label.split()), self.state.catalog
        if len(label) > MAX_LABEL_LENGTH:
            raise HfVitError(f"A label may have {MAX_LABEL_LENGTH} characters.")
        is_one_too_many = ";" in label and label not in catalog.classes()
        if (not label or is_one_too_many) and not catalog.multi_label:
            raise HfVitError("Give the image one class, whose name has no semicolon.")
        return label

    def label(self, labels: dict[bytes, str | None], is_bulk: bool = False) -> None:
        """As one step. A label of None leaves the image out."""
        with self._writing:
            checked = {d: x if x is None else self._checked_label(x) for d, x in labels.items()}
            # Identical files may have different labels, and each of those needs a row.
            examples = [*map(self.example, checked), *self.state.catalog.examples]
            distinct = {(e.digest, e.labels): e for e in examples if e.digest in checked}
            changes = [self._change(e, checked[e.digest], is_bulk) for e in distinct.values()]
            self.corrections.append(changes)
            self._state = None

    def add(self, images: Iterable[Source], label: str) -> tuple[int, list[Skipped]]:
        """With no label, they wait among the unlabelled. Returns how many are new, and the rest."""
        label = label.strip() and self._checked_label(label)
        examples, skipped = self._check(list(map(Example, images)))
        with self._writing:
            state, new = self.state, dict[bytes, str | None]()
            in_the_data = {
                each.digest for each in self._as_read.examples + self._as_read.unlabelled
            }
            was_removed = {c.digest for c in state.changes if c.action == corrections.REMOVED}
            for example in examples:
                digest, name = example.digest, example.source.name
                if known := state.labelled.get(digest):
                    skipped.append(Skipped(name, f"is here already, as {label_text(known.labels)}"))
                elif digest in was_removed:
                    skipped.append(Skipped(name, "was left out earlier"))
                elif digest in in_the_data and digest not in state.unlabelled:
                    skipped.append(Skipped(name, "is one of your test or validation images"))
                else:
                    new[self.corrections.keep_copy(example.source)] = label
            self._state = None
            if label and new:
                self.label(new)
        return len(new), skipped

    def undo(self) -> list[Change]:
        with self._writing:
            self._state = None
            return self.corrections.undo()

    def save(self) -> dict[str, Any]:
        """Returns the saved model's metrics."""
        with self.computing, self._writing:
            if self.fit() is None:
                raise HfVitError("Add images of at least two classes first.")
            # Windows cannot replace a file that is mapped.
            self._fit, self.fitted_state = None, None
            train(self.source.data, self.out, None, self._training)
            self._open()
        return saved_metrics(self.out) or {}

    def is_saved(self) -> bool:
        trained_with = (DataSource.beside(self.out) or self.source).corrections
        return bool(self._start.continued) and trained_with == self.corrections.fingerprint()
