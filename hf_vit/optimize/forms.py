"""The cheaper forms of a model: what each answers, and how long it takes."""

import time
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_vit.console import say
from hf_vit.inference.classifier import Classifier
from hf_vit.inference.optimized.cascade import Cascade, Form, Stage
from hf_vit.optimize.search import Baseline, Trial

SCALES = (6 / 7, 5 / 7, 4 / 7, 1 / 2, 3 / 7, 3 / 8, 5 / 16)
MERGINGS = (0.2, 0.3, 0.4)
RIDGES = (1e-4, 1e-3, 1e-2, 1e-1, 1, 1e3)
# Below this share of the original's accuracy, still cheaper forms are not worth trying.
HOPELESS = 0.8


def sizes(classifier: Classifier) -> list[tuple[int, int]]:
    """The model's own size, then smaller ones in whole cells."""
    own = classifier.preprocessing.size
    cell = classifier.model.encoder.grids(*own)[-1].cell
    smaller = {tuple(round(side * scale / cell) * cell for side in own) for scale in SCALES}
    return [own, *sorted(((h, w) for h, w in smaller if 2 * cell <= h < own[0]), reverse=True)]


@torch.inference_mode()
def timed(
    classifier: Classifier, run: Callable[[Tensor], Tensor], pixels: Tensor
) -> tuple[Tensor, float]:
    """The outputs for uint8 pixels, and the seconds an image."""
    runtime = classifier.runtime
    batches = pixels.split(runtime.batch_size(classifier.preprocessing))
    with classifier.embedder.running():
        # The first call also packs the weights or, on a GPU, claims a whole batch's memory.
        run(runtime.send(batches[0][: 8 if runtime.device.type == "cpu" else None])).cpu()
        start = time.perf_counter()
        outputs = torch.cat([run(runtime.send(batch)).float().cpu() for batch in batches])
    return outputs, (time.perf_counter() - start) / len(pixels)


class Trials:
    """Tries forms on the search images, and prints each as it goes. The original comes first."""

    def __init__(
        self,
        classifier: Classifier,
        cascade: Cascade,
        pixels: Tensor,
        truth: Tensor | None,
        folds: Tensor,
    ) -> None:
        self.classifier, self.cascade, self.pixels, self.folds = classifier, cascade, pixels, folds
        self.head = classifier.model.head.weight.cpu(), classifier.model.head.bias.cpu()
        logits, seconds = timed(classifier, classifier.logits, pixels)
        self.baseline, self.done = Baseline(logits, truth, classifier.task), list[Trial]()
        say(f"  {'form':<24}{'images/s':>10}{'agreement' if truth is None else 'accuracy':>12}")
        self._note(Trial(Stage(Form(classifier.preprocessing.size), *self.head), logits, seconds))

    def _note(self, trial: Trial) -> None:
        self.done.append(trial)
        score = self.baseline.score(trial.logits)
        say(f"  {trial.stage.form!s:<24}{1 / trial.seconds:>10.1f}{score:>12.1%}")

    def _try(self, form: Form) -> float:
        """Returns the share of the original's score that it keeps."""
        run = partial(self.cascade.encode, form=form)
        features, seconds = timed(self.classifier, run, self.pixels)
        weight, bias, logits = refit(*self.head, features, self.baseline.original, self.folds)
        self._note(Trial(Stage(form, weight, bias), logits, seconds))
        return self.baseline.score(logits) / max(1e-9, self.baseline.score(self.baseline.original))

    def run(self) -> list[Trial]:
        own, *smaller = sizes(self.classifier)
        int8 = self.cascade.int8 is not None and self._try(Form(own, True)) > 0.95
        int8 = int8 and self.done[-1].seconds < 0.92 * self.done[0].seconds
        ladders = [[Form(size, int8) for size in smaller]]
        if self.classifier.model.encoder.can_merge:
            steps = [(own, share) for share in MERGINGS] + [(s, MERGINGS[1]) for s in smaller[:2]]
            ladders.append([Form(size, int8, share) for size, share in steps])
        for ladder in ladders:
            for form in ladder:
                if self._try(form) < HOPELESS:
                    break
        return self.done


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
