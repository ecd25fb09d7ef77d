"""Plain HTTP beside the page: `curl -F image=@photo.jpg http://127.0.0.1:7860/classify`."""

import asyncio
from typing import NamedTuple

from starlette.datastructures import FormData, UploadFile
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

from hf_vit.data.examples import InMemory
from hf_vit.data.images import UnreadableImage
from hf_vit.demo.service import MAX_UPLOAD_MB, Service
from hf_vit.errors import HfVitError
from hf_vit.inference.classifier import Answer, Classifier

# Further requests wait with their files on disk, so that memory stays level.
MOST_IN_MEMORY = 32


class Waiting(NamedTuple):
    image: InMemory
    outcome: asyncio.Future[Answer | UnreadableImage]


class Batcher:
    """Requests that arrive while the model is busy form its next batch."""

    def __init__(self, classifier: Classifier) -> None:
        self.classifier, self.waiting, self.turn = classifier, list[Waiting](), asyncio.Lock()

    async def answer(self, image: InMemory) -> Answer:
        outcome = asyncio.get_running_loop().create_future()
        self.waiting.append(Waiting(image, outcome))
        async with self.turn:
            if not outcome.done():
                batch, self.waiting = self.waiting, []
                await asyncio.shield(self._run(batch))
        if isinstance(result := await outcome, UnreadableImage):
            raise result
        return result

    async def _run(self, batch: list[Waiting]) -> None:
        try:
            outcomes = self.classifier.each([each.image for each in batch])
            for each, (_, result) in zip(
                batch, await asyncio.to_thread(list, outcomes), strict=True
            ):
                each.outcome.set_result(result)
        except Exception as error:  # Every request of the batch must hear of it.
            for each in batch:
                each.outcome.set_exception(error)


def _refusal(status: int, why: str) -> JSONResponse:
    return JSONResponse({"error": why}, status)


def plain_routes(service: Service) -> list[Route]:
    batchers = {each: Batcher(each) for each in service.classifiers.values()}
    room = asyncio.Semaphore(MOST_IN_MEMORY)

    async def respond(form: FormData) -> JSONResponse:
        image, model = form.get("image"), str(form.get("model", ""))
        if not isinstance(image, UploadFile):
            raise HfVitError("Send a file in the field `image`, as in curl -F image=@photo.jpg")
        async with room:
            file = InMemory(image.filename or "image", await image.read())
            answer = await batchers[service[model]].answer(file)
        facts = {"label": answer.label, "score": answer.score, "verdict": answer.verdict}
        top = service.top(model, answer.probabilities)
        return JSONResponse(facts | {"top": top, "model": model or next(iter(service.classifiers))})

    async def classify(request: Request) -> JSONResponse:
        if not (length := request.headers.get("content-length", "")).isdecimal():
            return _refusal(411, "The request needs a Content-Length.")
        if int(length) > MAX_UPLOAD_MB * 2**20:
            return _refusal(413, f"A file may have {MAX_UPLOAD_MB} MB.")
        async with request.form(max_files=1, max_fields=4) as form:
            try:
                return await respond(form)
            except HfVitError as error:
                return _refusal(400, str(error))

    return [Route("/classify", classify, methods=["POST"])]
