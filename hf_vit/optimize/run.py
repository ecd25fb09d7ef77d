"""`hf-vit optimize`: try the forms, train a student, chain the best, confirm on other images."""

import copy
import math
import tempfile
from pathlib import Path
from typing import Any

from hf_vit.console import say
from hf_vit.data.catalog import Catalog
from hf_vit.data.examples import Example
from hf_vit.errors import HfVitError
from hf_vit.features.kept import kept_features
from hf_vit.features.runtime import pixel_batches
from hf_vit.inference.classifier import Classifier
from hf_vit.inference.optimized.stored import Plan
from hf_vit.optimize.budget import images_needed, spendable
from hf_vit.optimize.confirm import Confirmation
from hf_vit.optimize.forms import Trials, timed
from hf_vit.optimize.images import (
    FEWEST_IMAGES,
    Images,
    Views,
    answered,
    known_images,
    most_telling,
    original_features,
    shared_out,
    usable_images,
)
from hf_vit.optimize.results import Found, facts_of, is_student, save_exact, save_found
from hf_vit.optimize.search import MOST_COUNTED_IN_A_GROUP
from hf_vit.optimize.student import add_student
from hf_vit.train.clock import Clock
from hf_vit.train.job import Job, join_processes
from hf_vit.train.options import Options
from hf_vit.weights.load import Loaded

MOST_IMAGES, SEARCH_IMAGES = 20_000, 300
# Confirmation gets this many times the images that a form with no loss at all would need. It then
# allows a loss of nearly half the budget. Each doubling would add only a seventh.
CONFIRMATION_SURPLUS, MOST_CONFIRMATION_IMAGES = 2.5, 10_000
# A large budget takes few images, but on so few one unlucky mistake ends the search.
USUAL_CONFIRMATION_IMAGES = 750
# Of the time, the original may take these shares to read new images and to answer the search
# images and the confirmation's. Trying the forms takes about four times as long as the second.
READING_SHARE, SEARCH_SHARE, CONFIRMATION_SHARE = 0.25, 0.04, 0.25
TRIALS_END = 0.55
# A smaller saving of time is not worth any risk, and is lost as soon as the images are harder.
LEAST_SAVING = 0.15


class Declined(Exception):
    """No faster form can be shown to keep the budget. The message says why."""


def optimize(
    loaded: Loaded,
    catalog: Catalog,
    out: Path,
    clock: Clock,
    max_drop: float = 1.0,
    device: str | None = None,
    dtype: str | None = None,
    are_unseen: bool = False,
) -> dict[str, Any]:
    """`max_drop` is in points of accuracy or, with no labels, of agreement with the original."""
    if not 0 <= max_drop <= 100:
        raise HfVitError("--max-drop is in points, from 0 to 100.")
    if loaded.model.config.bag_pooling or catalog.has_bags:
        raise HfVitError("Optimizing is for models and data of single images, not of bags.")
    loaded.require_head()
    if is_student(loaded):
        raise HfVitError(
            "This model is a student, and has spent a budget already. Optimize its original."
        )
    classifier = Classifier(copy.deepcopy(loaded), device, dtype, optimized=False)
    options = Options(
        device=classifier.runtime.device.type, dtype=dtype, min_crop=0.5, colour_jitter=0.2
    )
    job = Job(options, *join_processes(options), out, clock)
    search = Search(job, loaded, classifier, catalog, min(max_drop / 100, 0.999), are_unseen)
    try:
        with tempfile.TemporaryDirectory() as work:
            job.work = Path(work)
            found = search.run()
    except Declined as why:
        facts = {"form": "the original", "drop": 0.0, "drop_upper_bound": 0.0, "declined": str(why)}
        save_exact(loaded, out)
    else:
        facts = facts_of(found, max_drop)
        save_found(loaded, found, facts, out)
    return facts | {"max_drop": max_drop} | search.facts()


class Search:
    def __init__(
        self,
        job: Job,
        loaded: Loaded,
        classifier: Classifier,
        catalog: Catalog,
        budget: float,
        are_unseen: bool,
    ) -> None:
        """Reads the images, and shares them out."""
        self.job, self.loaded, self.budget = job, loaded, budget
        self.classifier, self.tried = classifier, list[dict[str, Any]]()
        examples, ids = usable_images(catalog, classifier)
        self.record = known_images(loaded, examples, are_unseen)
        examples = most_telling(examples, self.record)[:MOST_IMAGES]
        self.seconds_an_image = self._seconds_an_image(examples)
        images = self._read(examples, ids)
        plenty = min(USUAL_CONFIRMATION_IMAGES, len(images.examples) / 3)
        wanted = max(plenty, CONFIRMATION_SURPLUS * images_needed(budget))
        wanted = min(wanted, MOST_CONFIRMATION_IMAGES)
        confirm_rows = min(math.ceil(wanted), self._affordable(CONFIRMATION_SHARE))
        search_rows = min(SEARCH_IMAGES, self._affordable(SEARCH_SHARE))
        self.learn, search, confirm = shared_out(images, search_rows, confirm_rows)
        self.search, self.confirm = Views.of(search, search_rows), Views.of(confirm, confirm_rows)

    def facts(self) -> dict[str, Any]:
        return {
            "student_images": len(self.learn.examples),
            "search_images": len(self.search.images.examples),
            "confirmation_images": len(self.confirm.images.examples),
            "tried": self.tried,
        }

    def run(self) -> Found:
        self._require_enough_images()
        search, confirm, preprocessing = self.search, self.confirm, self.loaded.preprocessing
        say(
            f"Searching on {len(search.images.examples):,} images. "
            f"{len(confirm.images.examples):,} others will confirm the result."
        )
        deadline = self.job.clock.began + self._seconds(TRIALS_END)
        allowed = spendable(self.budget, confirm.likely_worth)
        trials = Trials(self.classifier, search, self.seconds_an_image, deadline, allowed)
        self.tried = trials.table
        quantization = trials.try_own_forms(self.loaded.encoder)
        reference = confirm.reference(self.classifier)
        student, base = add_student(self.job, self.loaded, trials, self.learn, len(confirm))
        chain = trials.fastest_chain()
        if not chain.trials:
            raise Declined("No cheaper form answers enough like it to save any time.")
        confirmation = Confirmation.run(trials, confirm, reference, chain, preprocessing)
        result, slowest = confirmation.fastest_within(self.budget), 1 - LEAST_SAVING
        if result is None or confirmation.seconds(result) > slowest * self.seconds_an_image:
            raise Declined(
                f"On {len(confirm.images.examples):,} images, no faster form could be shown to "
                "keep the budget. Give more, even without labels, or a larger --max-drop."
            )
        # In the original's own folder, a student must not take the place of its weights.
        is_in_place = self.loaded.folder and self.loaded.folder.resolve() == self.job.out.resolve()
        alone = None if is_in_place else confirmation.as_ordinary_model(result, self.budget)
        confirmation, result = alone or (confirmation, result)
        stages = confirmation.stages(result, search.images)
        has_verdicts = all(stage.familiarity for stage in stages)
        if not any(stage.form.int8 and not stage.form.student for stage in stages):
            quantization = quantization._replace(layers={})
        if not any(stage.form.student for stage in stages):
            student = base = None
        floor = confirmation.probability_floor(result) if has_verdicts else None
        plan, learnt = Plan(stages, quantization, student, floor), self.learn.examples
        return Found(
            plan=plan,
            confirmation=confirmation,
            result=result,
            stands_alone=alone is not None,
            student_base=base,
            student_images=learnt if student else [],
            search_images=search.images.examples,
        )

    def _seconds(self, share: float) -> float:
        return share * 60 * (self.job.clock.minutes or 0)

    def _affordable(self, share: float) -> int:
        """The images that the original answers in this share of the time."""
        return max(FEWEST_IMAGES, int(self._seconds(share) / self.seconds_an_image))

    def _seconds_an_image(self, examples: list[Example]) -> float:
        """The better of two tries, since every form's speed is set against it."""
        classifier = self.classifier
        size = classifier.runtime.batch_size(classifier.preprocessing)
        size = math.ceil(size / 2) if classifier.runtime.device.type == "cpu" else size
        sources = (each.source for each in examples[:size])
        [batch] = pixel_batches(sources, classifier.preprocessing, size)
        return min(timed(classifier, classifier.logits, batch.whole())[1] for _ in range(2))

    def _read(self, examples: list[Example], ids: dict[str, int]) -> Images:
        """All whose features training has kept, and as many others as there is time for."""
        store = kept_features(self.loaded, self.job.runtime)
        most_new = self._affordable(READING_SHARE)
        examples, features = original_features(self.classifier, store, examples, most_new)
        return answered(self.classifier, examples, features, ids, self.record)

    def _require_enough_images(self) -> None:
        needed = images_needed(self.budget)
        if self.confirm.likely_worth >= needed:
            return
        if needed > MOST_CONFIRMATION_IMAGES:
            raise Declined("So small a --max-drop would take too many images to show.")
        if self._affordable(READING_SHARE) < 1.5 * needed:
            raise Declined(f"Confirming takes {needed:,} images or more. Raise --minutes for them.")
        if self.confirm.likely_worth < len(self.confirm.images.examples):
            groups = math.ceil(3 * needed / MOST_COUNTED_IN_A_GROUP)
            raise Declined(f"The images come from too few groups. Give {groups:,} or more.")
        tuned = " that the encoder was not tuned on" if self.record.tuned_on else ""
        raise Declined(
            f"There are too few images{tuned} to show that a form keeps the budget. "
            f"Give {round(3 * needed, -1):,} or more. They need no labels."
        )
