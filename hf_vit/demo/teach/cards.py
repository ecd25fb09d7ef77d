"""What the page shows of a lesson: its figures, and a card for each image."""

import copy
import io
from collections import Counter
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image

from hf_vit.data.examples import Example
from hf_vit.data.images import thumbnail
from hf_vit.demo.teach.lesson import Lesson
from hf_vit.demo.teach.live import Fit
from hf_vit.errors import HfVitError
from hf_vit.features.matrix import in_chunks, standardized_sample
from hf_vit.features.store import Features
from hf_vit.heads.active import most_useful
from hf_vit.inference.classifier import Classifier, likeliest
from hf_vit.reports import audit
from hf_vit.reports.intervals import share_interval
from hf_vit.reports.tables import read_suspects
from hf_vit.train.corrections import effect_of_review, label_text
from hf_vit.train.features import features_of
from hf_vit.weights.folder import SUSPECTS_FILE, run_folder

CARDS, NEAREST, GUESSES, SIDE = 12, 3, 3, 320
Card = dict[str, Any]


class Cards:
    def __init__(self, lesson: Lesson) -> None:
        self.lesson = lesson
        self._explaining: tuple[Fit, Classifier] | None = None

    @cached_property
    def _encoder(self) -> Any:
        """A `Classifier` casts its weights, and features must come from the exact ones."""
        return copy.deepcopy(self.lesson.base.encoder)

    def summary(self) -> dict[str, Any]:
        with self.lesson.computing:
            fit, state = self.lesson.fit(), self.lesson.fitted_state
        assert state is not None
        counts = Counter(label for each in state.labelled.values() for label in each.labels or ())
        accuracy = None
        if fit and (scored := fit.scored):
            right = fit.data.task.is_right(scored.probabilities, scored.truth)
            accuracy = {
                "value": float(right.mean()),
                "interval": share_interval(right, scored.units),
                "images": len(right),
                "evaluated_on": scored.evaluated_on,
                "review": effect_of_review(state.catalog, scored, fit.data.task),
            }
        return {
            "model": self.lesson.out.absolute().name,
            "accuracy": accuracy,
            "classes": [[name, counts[name]] for name in state.catalog.classes()],
            "to_review": len(self._suspects(fit)),
            "unlabelled": len(state.unlabelled),
            "accepted": len(state.catalog.accepted),
            "changes": len(state.changes),
            "can_save": fit is not None,
            "is_saved": self.lesson.is_saved(),
        }

    def _suspects(self, fit: Fit | None) -> list[audit.Suspect]:
        """The run's own list reaches the test images too, and those that an encoder has learnt."""
        state, file = self.lesson.state, run_folder(self.lesson.out) / SUSPECTS_FILE
        of_the_run = read_suspects(file, state.catalog.examples) if file.exists() else []
        seen = {change.digest for change in state.changes}
        suspects = audit.ranked(fit.suspects() if fit else [], of_the_run)
        by_image = {each.example.digest: each for each in reversed(suspects)}
        return [each for each in reversed(by_image.values()) if each.example.digest not in seen]

    def review(self) -> list[Card]:
        with self.lesson.computing:
            if (fit := self.lesson.fit()) is None:
                return []
            suspects = sorted(self._suspects(fit), key=lambda each: -each.score)[:CARDS]
            examples = [each.example for each in suspects]
            cards = self._cards(fit, examples, fit.features(examples)) if examples else []
        pairs = zip(cards, suspects, strict=True)
        return [card | {"suggested": s.suggested, "reason": s.reason} for card, s in pairs]

    def unlabelled_features(self) -> tuple[list[Example], Features]:
        """They have a store of their own, as training keeps only its own images' features."""
        job, base, examples = self.lesson.job, self.lesson.base, self.lesson.state.unlabelled
        waiting, folder = list(examples.values()), job.features_folder / "unlabelled"
        features = features_of(job, base.encoder, base.preprocessing, waiting, folder)
        assert features is not None
        return waiting, features.read_out(base.encoder.config.read_out)

    def unlabelled(self) -> list[Card]:
        with self.lesson.computing:
            fit, (examples, features) = self.lesson.fit(), self.unlabelled_features()
            if not examples:
                return []
            if fit is None:
                rows = most_useful(features, torch.ones(len(examples)), torch.zeros(0), CARDS)
                return [_card(examples[row]) for row in rows]
            doubts = 1 - fit.data.task.margins(fit.head(features))
            labelled = fit.features(fit.data.train + fit.accepted)
            rows = most_useful(features, doubts, labelled, CARDS)
            return self._cards(fit, [examples[row] for row in rows], features.subset(rows))

    def _cards(self, fit: Fit, examples: list[Example], features: Features) -> list[Card]:
        labels, task, train = fit.data.labels, fit.data.task, fit.data.train
        probabilities = task.probabilities(fit.head(features)).numpy()
        nearest = _nearest(features, fit.features(train), NEAREST + 1)
        cards = []
        for example, own, rows in zip(examples, probabilities, nearest, strict=True):
            others = [train[row] for row in rows if train[row].digest != example.digest]
            cards.append(
                _card(example)
                | {
                    "suggested": audit.answer_names(labels, task.decide(own)),
                    "guesses": [labels[index] for index in likeliest(own, GUESSES)],
                    "nearest": list(map(_card, others[:NEAREST])),
                }
            )
        return cards

    def picture(self, digest: bytes) -> bytes:
        source = self.lesson.example(digest).source
        return _jpeg(thumbnail(self.lesson.base.preprocessing.decode(source).image, SIDE))

    def overlay(self, digest: bytes, label: str) -> bytes:
        """The evidence for a class, or for the first of several, under the latest head."""
        with self.lesson.computing:
            if (fit := self.lesson.fit()) is None:
                raise HfVitError("There is no model yet.")
            if self._explaining is None or self._explaining[0] is not fit:
                model = fit.data.classifier(self._encoder, fit.head)
                loaded = replace(self.lesson.base, model=model, folder=None)
                self._explaining = fit, Classifier(loaded, *self.lesson.job.runtime)
            target = fit.data.ids.get(label, fit.data.ids.get(label.partition(";")[0]))
            explanation = self._explaining[1].explain(self.lesson.example(digest).source, target)
        return _jpeg(explanation.overlay(max_side=SIDE))


def _card(example: Example) -> Card:
    label = None if example.labels is None else label_text(example.labels)
    name = example.source.name.encode(errors="replace").decode()
    return {"digest": example.digest.hex(), "file": name, "label": label}


def _nearest(images: Features, among: Features, count: int) -> list[list[int]]:
    _, mean, scale = standardized_sample(among)
    own = (images[:] - mean) / scale
    cosines = [own @ F.normalize((chunk - mean) / scale).T for chunk in in_chunks(among)]
    return torch.cat(cosines, dim=1).topk(min(count, len(among))).indices.tolist()


def _jpeg(image: Image.Image) -> bytes:
    image.save(stream := io.BytesIO(), "JPEG", quality=88)
    return stream.getvalue()
