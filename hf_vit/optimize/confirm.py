"""Trying a chain on images that had no part in making it, and setting its margins there."""

from dataclasses import dataclass, replace
from itertools import takewhile

import numpy as np
import torch
from torch import Tensor

from hf_vit.console import progress
from hf_vit.data.preprocess import Preprocessing
from hf_vit.data.splits import unit_numbers
from hf_vit.heads.linear_probe import Head
from hf_vit.heads.verdicts import Familiarity, probability_floor
from hf_vit.inference.optimized.cascade import Stage
from hf_vit.optimize.budget import Reference
from hf_vit.optimize.forms import Trials
from hf_vit.optimize.images import LABELS_FOR_CALIBRATION, Images, Views, targets_from
from hf_vit.optimize.search import Chain, Confirmed, Trial, at_tolerances, images_worth

DISTANCE_PARTS = 3


@dataclass
class Confirmation:
    """The confirmation images, on which one chain is tried."""

    trials: Trials
    views: Views
    reference: Reference  # for every view
    chain: Chain
    features: list[Tensor]  # each cheap stage's, for every view

    @classmethod
    def run(
        cls,
        trials: Trials,
        views: Views,
        reference: Reference,
        chain: Chain,
        preprocessing: Preprocessing,
    ) -> "Confirmation":
        classifier, forms = trials.classifier, [trial.stage.form for trial in chain.trials]
        size, batches = classifier.runtime.batch_size(preprocessing), []
        with progress("Confirming", total=len(views)) as bar, torch.inference_mode():
            for pixels in map(classifier.runtime.send, views.batches(preprocessing, size)):
                with classifier.embedder.running():
                    batches.append([trials.cascade.encode(pixels, form).cpu() for form in forms])
                bar.update(len(pixels))
        features = [torch.cat(each) for each in zip(*batches, strict=True)]
        return cls(trials, views, reference, chain, features)

    def fastest_within(self, budget: float) -> Confirmed | None:
        logits = [
            self.reference.corrected(Head(trial.stage.weight, trial.stage.bias)(features))
            for trial, features in zip(self.chain.trials, self.features, strict=True)
        ]
        count = images_worth(logits[0], self.reference, self.views.units)

        def holds(result: Confirmed) -> bool:
            return result.upper_bound <= budget and self.drop(result.logits) <= budget

        results = list(takewhile(holds, at_tolerances(self.chain, logits, self.reference, count)))
        return results[-1] if results else None

    def as_ordinary_model(
        self, result: Confirmed, budget: float
    ) -> "tuple[Confirmation, Confirmed] | None":
        """Where a student answers everything, it may become a model of its own.

        That resizes each picture once, not twice, so it is confirmed again in that way.
        """
        first, *rest = self.used(result)
        if rest or not first.stage.form.student:
            return None
        alone = Chain([first], self.chain.doubts[:1])
        direct = self.trials.classifier.preprocessing.at_size(first.stage.form.size)
        again = Confirmation.run(self.trials, self.views, self.reference, alone, direct)
        other = again.fastest_within(budget)
        return (again, other) if other and len(again.used(other)) == 1 else None

    @property
    def has_labels(self) -> bool:
        """Whether there are enough for an accuracy that is worth stating."""
        return int(self.views.images.is_labelled.sum()) >= LABELS_FOR_CALIBRATION

    def labelled(self, logits: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """The probabilities and the truth of the unaltered images that have labels."""
        images = self.views.images
        plain = logits[: len(images.examples)][images.is_labelled]
        probabilities = self.reference.task.probabilities(plain)
        return probabilities.numpy(), images.truth[images.is_labelled].numpy()

    def score(self, logits: Tensor) -> float:
        """Accuracy or, with too few labels, agreement with the original."""
        if not self.has_labels:
            return 1 - self.reference.differs(logits).float().mean().item()
        return float(self.reference.task.is_right(*self.labelled(logits)).mean())

    def drop(self, logits: Tensor) -> float:
        return self.score(self.reference.logits) - self.score(logits)

    def used(self, result: Confirmed) -> list[Trial]:
        """A stage that needs no margin answers everything, so none after it is used."""
        last = next((n for n, margin in enumerate(result.margins) if not margin), None)
        chain = self.chain.trials
        return [*chain, self.trials.original] if last is None else chain[: last + 1]

    def seconds(self, result: Confirmed) -> float:
        return sum(result.reaching(n) * each.seconds for n, each in enumerate(self.used(result)))

    def stages(self, result: Confirmed, search: Images) -> list[Stage]:
        """With their margins and, if the original gives verdicts, what their features are like."""
        stages = []
        for index, trial in enumerate(self.used(result)):
            stage = trial.stage
            if trial is not self.trials.original:
                stage = replace(stage, margin=result.margins[index])
                if self.trials.classifier.verdicts:
                    stage.familiarity = self._familiarity(index, search)
            stages.append(stage)
        return stages

    def _familiarity(self, index: int, search: Images) -> Familiarity | None:
        """From images that no student learnt from, since it draws those closer than new ones."""
        confirm = self.views.images
        parts = ((search, self.chain.trials[index].features), (confirm, self.features[index]))
        features = torch.cat([views[: len(images.examples)] for images, views in parts])
        answers = np.concatenate([images.reference.answers() for images, _ in parts])
        targets = targets_from(torch.from_numpy(answers), self.reference.task)
        units = torch.tensor(unit_numbers(search.examples + confirm.examples))
        return Familiarity.fit(features, targets, units % DISTANCE_PARTS)

    def probability_floor(self, result: Confirmed) -> float | None:
        """With few labels the original's holds, since every stage has its calibration."""
        verdicts = self.trials.classifier.verdicts
        probabilities, truth = self.labelled(result.logits)
        if verdicts and self.has_labels:
            return probability_floor(probabilities, truth, self.reference.task)
        return verdicts.probability_floor if verdicts else None
