"""A head that is fitted again after each change, quickly enough to wait for."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch

from hf_vit.data.catalog import Catalog
from hf_vit.data.examples import Example
from hf_vit.data.splits import assign_folds, unit_numbers
from hf_vit.features.store import Features
from hf_vit.heads.accepted import with_accepted
from hf_vit.heads.continuing import continue_probe
from hf_vit.heads.linear_probe import Head
from hf_vit.heads.selection import Selection, cross_validate, select_probe
from hf_vit.reports import audit
from hf_vit.reports.scoring import Scored
from hf_vit.train.assessment import scored_from
from hf_vit.train.copies import Likeness, mark
from hf_vit.train.earlier import Earlier
from hf_vit.train.features import features_of
from hf_vit.train.job import Job
from hf_vit.train.trained import HeldOut
from hf_vit.train.training_set import TrainingSet
from hf_vit.weights.load import Loaded

# The principal axes and the regularization serve until the number of images changes by this share.
GROWTH_BEFORE_A_NEW_SEARCH = 0.1


class _Carried(NamedTuple):
    """What one fit leaves for the next."""

    likeness: Likeness
    sets: list[int | None]
    folds: torch.Tensor
    labels: list[str]
    searched: Selection  # the last that chose its own regularization


@dataclass
class Fit:
    job: Job
    base: Loaded
    data: TrainingSet
    accepted: list[Example]
    selection: Selection
    carried: _Carried
    held_out: HeldOut

    def features(self, examples: list[Example]) -> Features:
        features = features_of(self.job, self.base.encoder, self.base.preprocessing, examples)
        assert features is not None
        return features.read_out(self.base.encoder.config.read_out)

    @cached_property
    def head(self) -> Head:
        head, everything = self.selection.fit(), self.data.train + self.accepted
        if not self.accepted:
            return head
        features, targets = self.features(everything), self.data.targets(everything)
        device = self.job.runtime.device
        return with_accepted(head, features, targets, device, self.selection.has_prior)

    @cached_property
    def scored(self) -> Scored | None:
        if self.held_out.examples or not self.data.validation:
            return scored_from(self.held_out, self.data)
        # A tuned encoder has seen all the training images.
        logits = self.selection.fit()(self.features(self.data.validation))
        return scored_from(HeldOut(self.data.validation, logits, "validation split"), self.data)

    def suspects(self) -> list[audit.Suspect]:
        """And, after them, the other mistakes."""
        if (scored := self.scored) is None:
            return []
        labels, task = self.data.labels, self.data.task
        likeness = replace(self.carried.likeness, examples=self.data.train)
        votes = likeness.votes(scored.examples, self.data.ids) if self.held_out.examples else None
        return audit.ranked(
            audit.wrong_labels(scored, votes, labels, task), audit.mistakes(scored, labels, task)
        )


def refit(job: Job, base: Loaded, catalog: Catalog, earlier: Earlier, last: Fit | None) -> Fit:
    """A correction keeps the folds, so that the accuracy moves only through what was corrected."""
    options, device = job.options, job.runtime.device
    data = TrainingSet(catalog, earlier, options.balance_classes)
    train, targets = data.train, data.targets(data.train)
    every_part = features_of(job, base.encoder, base.preprocessing, train)
    assert every_part is not None
    features = every_part.read_out(base.encoder.config.read_out)
    carried = last.carried if last and last.data.task is data.task else None
    carried = carried if carried and carried.labels == data.labels else None
    has_same_images = last and [e.digest for e in last.data.train] == [e.digest for e in train]
    if carried and has_same_images:
        likeness, sets, folds = carried[:3]
        mark(train, sets)
    else:
        likeness = Likeness.among(train, every_part)
        mark(train, sets := likeness.sets(range(len(train))))
        folds = torch.tensor(assign_folds(train, options.folds, options.seed, earlier.seen))

    if earlier.head is not None:
        statistics = earlier.verdicts.statistics if earlier.verdicts else None
        selection: Selection = continue_probe(
            earlier.head, statistics, features, targets, folds, device
        )
        searched = selection
    elif carried and _still_serves(searched := carried.searched, folds):
        selection = cross_validate(searched.probe.on(features, targets), [searched.strength], folds)
    else:
        searched = selection = select_probe([features], targets, folds, device)

    rows, logits = selection.predict_held_out(folds, torch.tensor(unit_numbers(train)))
    held_out = HeldOut([train[row] for row in rows], logits, "cross-validation")
    accepted = list(filter(data.knows, catalog.accepted))
    carried = _Carried(likeness, sets, folds, data.labels, searched)
    return Fit(job, base, data, accepted, selection, carried, held_out)


def _still_serves(searched: Selection, folds: torch.Tensor) -> bool:
    growth = abs(len(folds) / len(searched.probe.inputs) - 1)
    return growth < GROWTH_BEFORE_A_NEW_SEARCH and bool((folds >= 0).any())
