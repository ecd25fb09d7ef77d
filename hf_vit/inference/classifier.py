"""A trained model, ready to answer and to say why."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, wraps
from numbers import Integral
from typing import Any, NamedTuple, Self, TypeAlias, TypeVar, cast

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from hf_vit.data.images import ImageInput, UnreadableImage, is_one_image, name_of
from hf_vit.data.names import class_key
from hf_vit.errors import HfVitError
from hf_vit.features.embedder import Embedder
from hf_vit.features.runtime import Runtime, choose_device, within_memory
from hf_vit.heads.pooling import Pooling
from hf_vit.heads.task import task_of
from hf_vit.heads.verdicts import Verdicts, verdicts_of
from hf_vit.inference.close_calls import Output, close_calls, settled
from hf_vit.inference.explain.explainer import METHODS, Explainer
from hf_vit.inference.explain.explanation import Explanation
from hf_vit.inference.optimized.stored import load_plan
from hf_vit.models.base import ImageClassifier
from hf_vit.weights.load import Loaded, load_model

Images: TypeAlias = Any  # one `ImageInput`, or an iterable of them

# A cascade takes this many times the usual batch, so that its later stages get more than one image.
CASCADE_BATCHES = 4


def likeliest(probabilities: np.ndarray, count: int) -> np.ndarray:
    """One image's best class ids, best first."""
    best = np.argpartition(-probabilities, min(count, len(probabilities)) - 1)[:count]
    return best[np.lexsort((best, -probabilities[best]))]


class Result(NamedTuple):
    """One image's probabilities, or the reason that it has none."""

    name: str
    probabilities: np.ndarray | None
    error: UnreadableImage | None


class Answer(NamedTuple):
    label: str  # the best class or, with several labels an image, all that apply, joined by `;`
    score: float  # its probability, or that of the least sure of those decisions
    verdict: str | None  # "sure", "unsure" or "unknown"; None if the model gives none
    probabilities: np.ndarray


Method = TypeVar("Method", bound=Callable[..., Any])


def _in_turn(method: Method) -> Method:
    @wraps(method)
    def waiting(self: "Classifier", *arguments: Any, **options: Any) -> Any:
        with self.runtime.turn():
            return method(self, *arguments, **options)

    return cast(Method, waiting)


class Classifier:
    """An embedder and a head. It owns its weights, and is safe to share between threads.

    Args:
        device: By default a GPU, if there is one.
        dtype: "float32", "bfloat16" or "float16". By default the fastest that the device has.
        compile: Use `torch.compile`, unless the model is optimized. It pays only on long jobs.
        optimized: Answer with the faster form that `hf-vit optimize` saved, if there is one.
    """

    def __init__(
        self,
        loaded: Loaded,
        device: Any = None,
        dtype: Any = None,
        compile: bool = False,
        optimized: bool = True,
    ) -> None:
        if dtype is None and choose_device(device).type == "cuda":
            dtype = "float16"  # As fast as bf16, with an eighth of its rounding.
        self.runtime, self.preprocessing = Runtime.choose(device, dtype), loaded.preprocessing
        self.loaded, self.folder = loaded, loaded.folder
        self.task, self.labels = task_of(loaded.model.config), list[str]()
        self.pooling = Pooling.of(loaded.model.config)
        with self.runtime.turn():
            loaded.model.eval().requires_grad_(False).to(self.runtime.device)
        plan = load_plan(loaded) if optimized else None
        self._cascade = plan.cascade(loaded, self.runtime) if plan else None
        self.verdicts = Verdicts.of(loaded)
        answering = self._cascade or self.verdicts
        self._probability_floor = answering.probability_floor if answering else None
        self._encoder: Any = torch.compile(loaded.encoder) if compile else loaded.encoder
        if isinstance(loaded.model, ImageClassifier):
            names = loaded.model.config.id2label
            self.labels = [str(names[index]) for index in range(len(names))]
        self.embedder = Embedder(loaded.encoder, self.preprocessing, self.runtime)

    @classmethod
    def from_pretrained(cls, model: str | os.PathLike, **options: Any) -> Self:
        """A folder or a Hub id: ours, or a supported checkpoint of transformers or timm."""
        return cls(load_model(model), **options)

    @property
    def model(self) -> ImageClassifier:
        """Raises for a checkpoint with no head, which can only `embed`."""
        return self.loaded.require_head()

    @property
    def gives_verdicts(self) -> bool:
        return self._probability_floor is not None

    @cached_property
    def _spellings(self) -> list[dict[str, set[int]]]:
        """Class ids by exact name, by name in any case, and by each of ImageNet's synonyms."""
        exact, any_case, synonyms = (defaultdict(set) for _ in range(3))  # type: ignore[var-annotated]
        for index, name in enumerate(self.labels):
            exact[name].add(index)
            any_case[class_key(name)].add(index)
            for synonym in name.split(","):
                synonyms[class_key(synonym)].add(index)
        return [exact, any_case, synonyms]

    def named(self, name: str) -> int | None:
        """The id of the class with this name, if there is one."""
        exact, any_case, synonyms = self._spellings
        ids = exact.get(name) or any_case.get(class_key(name)) or synonyms.get(class_key(name))
        if ids and len(ids) > 1:
            raise HfVitError(f"Several classes are called {name!r}. Use an id: {sorted(ids)}.")
        return min(ids) if ids else None

    def label_id(self, label: str | int) -> int:
        """From a name or an id."""
        if isinstance(label, str) and (found := self.named(label)) is not None:
            return found
        is_id = label.isdecimal() if isinstance(label, str) else isinstance(label, Integral)
        if is_id and 0 <= int(label) < len(self.labels):
            return int(label)
        shown = "; ".join(self.labels[:8]) + ("; …" if len(self.labels) > 8 else "")
        raise HfVitError(f"The model has no class {label!r}. Its classes are: {shown}")

    def logits(self, pixels: Tensor) -> Tensor:
        """For a uint8 batch from `preprocessing.fit`, on the model's device."""
        return self.forward(pixels).logits

    def forward(self, pixels: Tensor) -> Output:
        """`logits`, with the features that the head read."""

        def pooled(batch: Tensor) -> Tensor:
            return self._encoder(
                self.preprocessing.normalize(batch), pooled_only=True
            ).pooler_output

        head = self.model.head
        with torch.inference_mode():
            with self.embedder.running():
                if self._cascade:
                    return within_memory(self._cascade, pixels, Output.joined)
                features = within_memory(pooled, pixels).float()
            return Output(head(features), features)

    def activate(self, logits: Tensor) -> np.ndarray:
        logits = logits.detach().float()
        if not logits.is_meta and not logits.isfinite().all():
            raise HfVitError(
                "The model's outputs are not finite. Try --dtype float32, or train anew."
            )
        return self.task.probabilities(logits).cpu().numpy()

    def chosen_labels(self, probabilities: np.ndarray) -> list[str]:
        return [self.labels[index] for index in np.flatnonzero(self.task.decide(probabilities))]

    def answer_from(self, probabilities: np.ndarray, verdict: str | None = None) -> Answer:
        label = ";".join(self.chosen_labels(probabilities))
        return Answer(label, float(self.task.confidence(probabilities)), verdict, probabilities)

    def _close_calls(self, logits: Tensor) -> Tensor:
        is_coarse = self._cascade and self._cascade.is_coarse
        return close_calls(logits, self.task, torch.bfloat16 if is_coarse else self.runtime.dtype)

    @_in_turn
    def _answer_batch(self, pixels: Tensor, features: list[Tensor] | None) -> Iterator[Answer]:
        output = settled(self.forward, self.runtime.send(pixels), self._close_calls)
        probabilities, strangeness = self.activate(output.logits), output.strangeness
        if features is not None and output.features is not None:
            features.append(output.features.cpu())
        if self.verdicts and output.features is not None:
            strangeness = self.verdicts(output.features.cpu())
        if strangeness is None or (floor := self._probability_floor) is None:
            return map(self.answer_from, probabilities)
        verdicts = verdicts_of(strangeness.numpy(), probabilities, floor, self.task)
        return map(self.answer_from, probabilities, verdicts)

    def each(
        self, images: Iterable[ImageInput], features: list[Tensor] | None = None
    ) -> Iterator[tuple[str, Answer | UnreadableImage]]:
        """Each image's name, and its answer or why it has none. In order, in flat memory.

        `features` gathers what the head read of each batch. An optimized form adds none.
        """
        larger = CASCADE_BATCHES if self._cascade else 1
        for sources, errors, pixels in self.embedder.batches(images, larger):
            answers = self._answer_batch(pixels, features) if len(pixels) else iter(())
            for source, error in zip(sources, errors, strict=True):
                yield name_of(source), error or next(answers)

    def stream(self, images: Iterable[ImageInput]) -> Iterator[Result]:
        """Results in order, in flat memory. An unreadable image is reported and stops nothing."""
        for name, outcome in self.each(images):
            if isinstance(outcome, Answer):
                yield Result(name, outcome.probabilities, None)
            else:
                yield Result(name, None, outcome)

    def each_answer(self, images: Images) -> Iterator[Answer]:
        """In flat memory. An unreadable image raises."""
        for _, outcome in self.each([images] if is_one_image(images) else images):
            if not isinstance(outcome, Answer):
                raise outcome
            yield outcome

    def _rows(self, images: Images) -> Iterator[np.ndarray]:
        return (answer.probabilities for answer in self.each_answer(images))

    def answers(self, images: Images) -> list[Answer]:
        """One for each image, with its `label`, `score` and `verdict`."""
        return list(self.each_answer(images))

    def probabilities(self, images: Images) -> np.ndarray:
        """[images, classes]. An unreadable image raises; use `stream` to carry on past it."""
        classes = self.model.config.num_labels
        return np.fromiter(self._rows(images), np.dtype((np.float32, (classes,))))

    def embed(self, images: Images) -> np.ndarray:
        """[images, width]: what the head reads or, with no head, the encoder's pooled output."""
        batches = self.embedder.batches([images] if is_one_image(images) else images)
        nothing = np.zeros((0, self.loaded.model.config.pooled_size), np.float32)
        return np.concatenate([nothing, *(self.embedder.embed(batch.whole()) for batch in batches)])

    def predict(self, images: Images, top_k: int = 5) -> list[Any]:
        """As `pipeline` answers: a list of `label` and `score` for each image, best first."""
        if top_k < 1:
            raise HfVitError("top_k must be at least 1.")
        answers = [
            [{"label": self.labels[n], "score": float(row[n])} for n in likeliest(row, top_k)]
            for row in self._rows(images)
        ]
        return answers[0] if is_one_image(images) else answers

    @_in_turn
    def explain(
        self,
        image: ImageInput,
        label: str | int | None = None,
        method: str = "evidence",
        *,
        block: int = -1,
        head: int | None = None,
        point: tuple[float, float] | None = None,
    ) -> Explanation:
        """Where in the picture the answer comes from.

        Args:
            label: A name or an id. By default, the predicted class.
            method: "evidence" for the class; "rollout" of attention through all blocks; or the raw
                "attention" of one block. The last two are the same for every class.
            block, head: For "attention", counted from 0. Heads are averaged by default.
            point: For "attention": x and y, in the picture's pixels, of the patch whose attention
                is wanted. By default, the tokens that the head reads.
        """
        if method not in METHODS:
            raise HfVitError(f"Unknown method {method!r}. Choose from {', '.join(METHODS)}.")
        if method != "attention" and (block, head, point) != (-1, None, None):
            raise HfVitError("block, head and point belong to the method 'attention'.")
        target = None if label is None else self.label_id(label)
        if method == "evidence":
            return self._explainer().evidence([image], [target])[0]
        if method == "rollout":
            return self._explainer().rollout(image, target)
        return self._explainer().attention(image, target, block, head, point)

    @_in_turn
    def explain_many(
        self, images: Sequence[ImageInput], targets: Sequence[int | None]
    ) -> list[Explanation]:
        """The evidence for a class id each, or for the predicted class, in one batch."""
        return self._explainer().evidence(images, targets)

    def _explainer(self) -> Explainer:
        return Explainer(self.model, self.embedder, self.labels, self._as_predicted)

    def _as_predicted(self, logits: Tensor, picture: Image.Image) -> tuple[int, np.ndarray]:
        """An explanation's own pass rounds differently, and is never the optimized form's."""
        if self._cascade or self._close_calls(logits[None]).any():
            [logits] = self.logits(self.runtime.send(self.preprocessing.fit(picture)[None]))
        return int(logits.argmax()), self.activate(logits)
