"""The cheaper forms of a model: what each answers, and how long it takes."""

import time
from collections.abc import Callable, Iterable
from functools import partial
from itertools import cycle
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_vit.console import say
from hf_vit.heads.calibration import match_temperature
from hf_vit.heads.linear_probe import Head
from hf_vit.inference.classifier import Classifier
from hf_vit.inference.optimized.cascade import Cascade, Encoders, Form, Stage
from hf_vit.inference.optimized.int8 import Quantization, quantized, usable_weight_bits
from hf_vit.models.base import Encoder
from hf_vit.optimize.images import Views
from hf_vit.optimize.quantization import choose_quantization
from hf_vit.optimize.search import Chain, Trial, fastest_chain

Size = tuple[int, int]

SCALES = (6 / 7, 5 / 7, 4 / 7, 1 / 2, 3 / 7, 3 / 8, 5 / 16)
MERGINGS = (0.2, 0.3, 0.4)
RIDGES = (1e-4, 1e-3, 1e-2, 1e-1, 1, 1e3)
# Below this agreement with the original, still cheaper forms are not worth trying.
HOPELESS = 0.75
# int8 is used if it keeps this agreement, in at most this share of the time.
INT8_AGREEMENT, INT8_TIME = 0.9, 0.92
CALIBRATION_IMAGES = 32


def sizes(encoder: Encoder, own: Size) -> list[Size]:
    """That size, then smaller ones, in whole cells."""
    cell = encoder.grids(*own)[-1].cell
    scaled = {tuple(round(side * scale / cell) * cell for side in own) for scale in SCALES}
    return [own, *sorted(((h, w) for h, w in scaled if 2 * cell <= h < own[0]), reverse=True)]


@torch.inference_mode()
def timed(
    classifier: Classifier, run: Callable[[Tensor], Tensor], pixels: Tensor
) -> tuple[Tensor, float]:
    """The outputs for uint8 pixels, and the seconds an image."""
    runtime = classifier.runtime
    batches = pixels.split(runtime.batch_size(classifier.preprocessing))
    with classifier.embedder.running():
        # The first call also packs the weights or, on a GPU, claims a whole batch's memory.
        run(runtime.send(batches[0][: 4 if runtime.device.type == "cpu" else None])).cpu()
        start = time.perf_counter()
        outputs = torch.cat([run(runtime.send(batch)).float().cpu() for batch in batches])
    return outputs, (time.perf_counter() - start) / len(pixels)


class Trials:
    """Tries forms on the search images until the `deadline`, and prints each as it goes."""

    def __init__(
        self, classifier: Classifier, views: Views, seconds: float, deadline: float, allowed: float
    ) -> None:
        """`seconds` is the original's time for an image, and `allowed` the mean loss to aim for."""
        self.classifier, self.deadline, self.allowed = classifier, deadline, allowed
        self.pixels = torch.cat(list(views.batches(classifier.preprocessing, 64)))
        self.reference, self.folds = views.reference(classifier), torch.from_numpy(views.units) % 5
        self.done, self.table = list[Trial](), list[dict[str, Any]]()
        preprocessing, head = classifier.preprocessing, classifier.model.head
        self.head = Head(head.weight.cpu(), head.bias.cpu())
        self.cascade = Cascade(preprocessing, classifier.task, Encoders(classifier.model.encoder))
        stage = Stage(Form(preprocessing.size), *self.head, familiarity=classifier.verdicts)
        self.original = Trial(stage, self.reference.logits, seconds, torch.zeros(0))
        say(f"  {'form':<28}{'images/s':>10}{'agreement':>12}")
        self._show(self.original)

    def agreement(self, trial: Trial) -> float:
        return 1 - self.reference.differs(trial.logits).float().mean().item()

    def _show(self, trial: Trial) -> None:
        form, speed, agreement = str(trial.stage.form), 1 / trial.seconds, self.agreement(trial)
        self.table.append({"form": form, "images_per_second": speed, "score": agreement})
        say(f"  {form:<28}{speed:>10.1f}{agreement:>12.1%}")

    def fastest_chain(self) -> Chain:
        return fastest_chain(self.original, self.done, self.reference, self.allowed)

    def attempt(self, form: Form, head: Head) -> Trial:
        """The head is corrected for the form, and gets the original's calibration."""
        run, task = partial(self.cascade.encode, form=form), self.classifier.task
        features, seconds = timed(self.classifier, run, self.pixels)
        weight, bias, logits = refit(*head, features, self.reference.actual, self.folds)
        logits = self.reference.corrected(logits)
        factor = match_temperature(logits, task.probabilities(self.reference.logits), task).factor
        stage = Stage(form, *Head(weight, bias).scaled(factor))
        self.done.append(Trial(stage, logits * factor, seconds, features))
        self._show(self.done[-1])
        return self.done[-1]

    def descend(self, ladder: Iterable[Form], head: Head) -> None:
        for form in ladder:
            is_late = time.monotonic() > self.deadline
            if is_late or self.agreement(self.attempt(form, head)) < HOPELESS:
                return

    def quantization(self, encoder: Encoder, at: list[Size]) -> Quantization:
        """For an fp32 encoder. It has no layers where the device cannot run int8."""
        if not (bits := usable_weight_bits(self.classifier.runtime)):
            return Quantization({})
        batches = self.classifier.preprocessing.normalize(self.pixels[:CALIBRATION_IMAGES]).split(4)
        resized = [
            F.interpolate(batch, size, mode="bicubic", antialias=True)
            for batch, size in zip(batches, cycle(at))
        ]
        return choose_quantization(encoder, resized, bits)

    def try_own_forms(self, encoder: Encoder) -> Quantization:
        """`encoder` is the original's, in fp32."""
        own, *smaller = sizes(encoder, self.classifier.preprocessing.size)
        quantization, int8 = self.quantization(encoder, [own, *smaller[1:2]]), False
        if quantization.layers:
            self.cascade.own = self.cascade.own._replace(
                int8=quantized(encoder, quantization, self.classifier.runtime.dtype)
            )
            trial = self.attempt(Form(own, True), self.head)
            is_faster = trial.seconds < INT8_TIME * self.original.seconds
            int8 = is_faster and self.agreement(trial) > INT8_AGREEMENT
        self.descend([Form(size, int8) for size in smaller], self.head)
        if encoder.can_merge:
            steps = [(own, share) for share in MERGINGS] + [(s, MERGINGS[1]) for s in smaller[:2]]
            self.descend([Form(size, int8, share) for size, share in steps], self.head)
        return quantization


def refit(
    weight: Tensor, bias: Tensor, features: Tensor, wanted: Tensor, folds: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Correct a head, by ridge regression, to give the `wanted` logits from these features.

    Returns its weight and bias, and cross-validated logits.
    """
    plain = F.linear(features, weight, bias)
    spread = features.std(0, correction=0)
    spread = (spread + 0.1 * spread.mean() + 1e-6) * features.shape[1] ** 0.5
    inputs = F.pad((features - features.mean(0)) / spread, (0, 1), value=1.0)
    kernel, residual = (inputs @ inputs.T).double(), (wanted - plain).double()

    def solve(rows: Tensor, ridge: float) -> Tensor:
        system = kernel[rows][:, rows] + ridge * len(rows) * torch.eye(len(rows))
        return torch.linalg.solve(system, residual[rows])

    def held_out(ridge: float) -> Tensor:
        predicted = torch.zeros_like(residual)
        for fold in folds.unique():
            rest = (folds != fold).nonzero()[:, 0]
            predicted[folds == fold] = kernel[folds == fold][:, rest] @ solve(rest, ridge)
        return predicted

    ridge, correction = min(
        ((ridge, held_out(ridge)) for ridge in RIDGES), key=lambda pair: (pair[1] - residual).norm()
    )
    change = solve(torch.arange(len(inputs)), ridge).float().T @ inputs
    slope = change[:, :-1] / spread
    return (
        weight + slope,
        bias + change[:, -1] - slope @ features.mean(0),
        plain + correction.float(),
    )
