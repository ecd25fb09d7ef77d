"""A student: a cheap encoder that learns the original's answers on the user's images."""

import copy
import time
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hf_vit.console import say
from hf_vit.data.cached import CachedPreprocessing
from hf_vit.data.preprocess import Preprocessing, send
from hf_vit.errors import HfVitError
from hf_vit.features.embedder import Embedder
from hf_vit.heads.linear_probe import Head
from hf_vit.inference.optimized.cascade import Encoders, Form
from hf_vit.inference.optimized.stored import Student
from hf_vit.models.base import Encoder
from hf_vit.optimize.forms import Size, Trials, refit, sizes
from hf_vit.optimize.images import Images
from hf_vit.optimize.search import Trial
from hf_vit.train.clock import Pace
from hf_vit.train.job import Job
from hf_vit.train.symmetry import choose_flips
from hf_vit.train.trainer import ImageTrainer, training_arguments
from hf_vit.train.training_set import has_few_images
from hf_vit.train.tune import MOST_EPOCHS
from hf_vit.weights.load import Loaded, assemble, load_model, reconfigured

# A ViT of 5.5M weights, under Apache-2.0. It is tried for originals of over twice its size.
SMALL_BASE, SMALL_BASE_WEIGHTS = "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k", 5_500_000
FEWEST_IMAGES = 200
# On dogs and cats, a trained student matched an untrained form with a side this many times its own.
TRAINING_GAIN = 4 / 3
# A step takes this many times as long as a prediction, and fewer epochs than this gain nothing.
STEP_COST, FEWEST_EPOCHS = 5, 2
# For a ViT-Ti. A wider encoder needs a rate that is lower by the square of its width.
LEARNING_RATE, USUAL_WIDTH = 1e-4, 192
HEAD_RATE = 3
# On dogs and cats, 1 and 5 gave the same accuracy, and 5 was sure of more images.
FEATURE_WEIGHT = 3
# Pictures are loaded larger than the student sees them, so that a crop keeps its detail.
LOADED_SCALE = 1.25
HEAD_IMAGES = 1000


def add_student(
    job: Job, original: Loaded, trials: Trials, images: Images, confirm_rows: int
) -> tuple[Student | None, str | None]:
    """Trains one and tries it. Also returns the small base's Hub id, if it started from that."""
    count, classes = images.truth.shape
    if (
        count < FEWEST_IMAGES
        or has_few_images(count, classes)
        or time.monotonic() > trials.deadline
    ):
        return None, None
    own, small = original.encoder, small_base(original)
    if small:
        _try_untrained(trials, small)
    # Any other would need its windows or its projections made anew for a smaller size.
    can_shrink = own.can_merge and own.bears_resizing
    chain = trials.fastest_chain().trials
    by_merit = [*chain, *sorted(trials.done, key=trials.agreement, reverse=True)]
    best = next((trial for trial in by_merit if trial.stage.form.student or can_shrink), None)
    trials.done = [trial for trial in trials.done if not trial.stage.form.student]
    if best is None:
        return None, None
    encoder = small if small and best.stage.form.student else own
    # The student will be tried twice, and then every stage runs on every confirmation image.
    reserve = 3 * len(trials.pixels) * best.seconds
    reserve += 1.2 * confirm_rows * sum(trial.seconds for trial in [best, *chain])
    ladder, time_left = sizes(encoder, original.preprocessing.size), job.clock.seconds_left()
    if (size := _size_to_train(ladder, best, count, time_left - reserve)) is None:
        say("There is no time to train a student. A larger --minutes would allow one.")
        return None, None
    trained, head = _train(job, replace(original, model=encoder), size, images, reserve)
    student, has_int8 = _place(trials, trained, size)
    for int8 in sorted({False, has_int8}):
        trials.attempt(Form(size, int8, student=True), head)
    return student, SMALL_BASE if encoder is small else None


def small_base(original: Loaded) -> Encoder | None:
    """Changed to take the original's normalized pixels. None if it is no use, or not to be had."""
    if original.encoder.num_parameters() < 2 * SMALL_BASE_WEIGHTS:
        return None
    try:
        small = load_model(SMALL_BASE)
    except HfVitError:
        say(f"{SMALL_BASE} could not be downloaded, so it is not tried as a student.")
        return None
    ours, theirs = original.preprocessing, small.preprocessing
    gain = torch.tensor(ours.std) / torch.tensor(theirs.std)
    shift = (torch.tensor(ours.mean) - torch.tensor(theirs.mean)) / torch.tensor(theirs.std)
    projection = small.encoder.get_submodule("patch_embed.proj").requires_grad_(False)
    assert isinstance(projection, nn.Conv2d) and projection.bias is not None
    projection.bias += projection.weight.sum((2, 3)) @ shift
    projection.weight *= gain[:, None, None]
    return small.encoder


def _place(trials: Trials, encoder: Encoder, size: Size) -> tuple[Student, bool]:
    """Makes a copy of it the one that student forms run. Also says whether it runs in int8."""
    student = Student(encoder, trials.quantization(encoder, [size]))
    runtime = trials.classifier.runtime
    trials.cascade.student = Encoders.of(copy.deepcopy(encoder), student.quantization, runtime)
    return student, trials.cascade.student.int8 is not None


def _try_untrained(trials: Trials, encoder: Encoder) -> None:
    """The small base at each size, with only a head, to see whether it suits these images."""
    ladder = sizes(encoder, trials.classifier.preprocessing.size)[1:]
    if ladder:
        int8 = _place(trials, encoder, ladder[len(ladder) // 2])[1]
        classes, width = len(trials.classifier.labels), encoder.config.pooled_size
        no_head = Head(torch.zeros(classes, width), torch.zeros(classes))
        trials.descend([Form(size, int8, student=True) for size in ladder], no_head)


def _size_to_train(ladder: list[Size], best: Trial, images: int, time_left: float) -> Size | None:
    """`best` is the untrained form that served best. None if the time is too short."""
    side = best.stage.form.size[0]
    wanted = min(ladder, key=lambda size: abs(size[0] - side / TRAINING_GAIN))
    for size in ladder[ladder.index(wanted) :]:
        an_epoch = images * STEP_COST * best.seconds * (size[0] / side) ** 2
        if FEWEST_EPOCHS * an_epoch < time_left:
            return size
    return None


@dataclass
class Regression:
    """To the original's logits and features for the plain picture, each at unit variance.

    The features keep the student from learning a few hundred answers by heart.
    """

    wanted: Tensor  # [images, classes + width]
    classes: int

    def __call__(self, model: nn.Module, pixels: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        outputs = model(pixel_values=pixels).logits
        errors = F.mse_loss(outputs, send(self.wanted[rows], pixels.device), reduction="none")
        of_logits, of_features = errors[:, : self.classes], errors[:, self.classes :]
        return of_logits.mean() + FEATURE_WEIGHT * of_features.mean(), outputs


def _starting_head(
    job: Job, encoder: Encoder, preprocessing: Preprocessing, images: Images, wanted: Tensor
) -> Head:
    embedder = Embedder(copy.deepcopy(encoder), preprocessing, job.runtime)
    batches = embedder.batches(each.source for each in images.examples[:HEAD_IMAGES])
    features = torch.cat([torch.from_numpy(embedder.embed(batch.whole())) for batch in batches])
    no_head = torch.zeros(wanted.shape[1], features.shape[1]), torch.zeros(wanted.shape[1])
    folds = torch.arange(len(features)) % 3
    return Head(*refit(*no_head, features, wanted[:HEAD_IMAGES], folds)[:2])


def _train(
    job: Job, start: Loaded, size: Size, images: Images, reserve: float
) -> tuple[Encoder, Head]:
    """`start` has the student's encoder and the original's preprocessing.

    Training fills the job's time, but for `reserve` seconds.
    """
    logits, features = images.reference.actual, images.features
    centre, classes = logits.mean(0), logits.shape[1]
    spread = (logits - centre).std().clamp(min=1e-6)
    features = features - features.mean(0)
    wanted = torch.cat([(logits - centre) / spread, features / features.std().clamp(min=1e-6)], 1)
    encoder, plain = start.encoder, start.preprocessing
    head = _starting_head(job, encoder, plain.at_size(size), images, wanted)
    config = reconfigured(encoder.config, id2label={n: str(n) for n in range(wanted.shape[1])})
    tensors = encoder.state_dict() | {"head.weight": head.weight, "head.bias": head.bias}
    model = copy.deepcopy(assemble(config, tensors)).requires_grad_()
    loaded_size = (round(size[0] * LOADED_SCALE), round(size[1] * LOADED_SCALE))
    preprocessing = CachedPreprocessing.of(plain.at_size(min(loaded_size, plain.size)))
    # The targets are the plain picture's, so a flip must not change what the original answers.
    answers = images.reference.answers()
    as_answered = [
        replace(example, labels=tuple(map(str, row.nonzero()[0])))
        for example, row in zip(images.examples, answers, strict=True)
    ]
    flips = choose_flips(job, start, as_answered)
    arguments = training_arguments(
        job,
        "student",
        len(images.examples),
        num_train_epochs=MOST_EPOCHS,
        learning_rate=LEARNING_RATE * min(1, USUAL_WIDTH / config.block_widths[-1]) ** 2,
        adam_beta2=0.95,
        weight_decay=0.05,
        save_strategy="no",
    )
    trainer = ImageTrainer(
        job,
        "Training a student",
        preprocessing,
        Regression(wanted, classes),
        lambda name: HEAD_RATE if name.startswith("head.") else 1,
        images.examples,
        [],
        flips,
        [size, size],
        Pace(max(1, job.clock.seconds_left() - reserve)),
        model=model,
        args=arguments,
    )
    trainer.train_or_resume()
    trained = trainer.trained_tensors()
    weight, bias = trained.pop("head.weight")[:classes], trained.pop("head.bias")[:classes]
    return assemble(encoder.config, trained), Head(weight * spread, bias * spread + centre)
