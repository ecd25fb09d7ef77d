"""The routes of `hf-vit teach`, and starting it."""

import asyncio
import socket
import sys
import webbrowser
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import uvicorn
from fastapi import FastAPI, Form, Request, Response, UploadFile
from fastapi.responses import FileResponse, JSONResponse
from pydantic import BaseModel, Field

from hf_vit.console import quiet_libraries
from hf_vit.data.examples import InMemory
from hf_vit.demo.teach.cards import Cards
from hf_vit.demo.teach.lesson import Lesson
from hf_vit.errors import HfVitError
from hf_vit.reports.metrics import headline
from hf_vit.train.corrections import Corrections
from hf_vit.train.source import NO_DATA, DataSource
from hf_vit.weights.folder import CONFIG_FILE, claimed

LOOPBACK, HOST_NAMES = "127.0.0.1", ("127.0.0.1", "localhost")
MAX_REQUEST_MB = 500
HERE = Path(__file__).parent
FILES = {"page.js": HERE, "page.css": HERE, "camera.js": HERE.parent}
# No other site may frame the page, or show its pictures.
HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
}

Digest = Annotated[str, Field(pattern="^([0-9a-f]{2})+$")]


class Labelling(BaseModel):
    labels: dict[Digest, str | None]  # None leaves the image out
    bulk: bool = False


def _refusal(status: int, why: str) -> JSONResponse:
    return JSONResponse({"error": why}, status)


async def _only_the_owner(
    request: Request, proceed: Callable[[Request], Awaitable[Response]]
) -> Response:
    """Any site that the owner visits can make their browser call loopback."""
    own_origin = f"http://{request.headers.get('host')}"
    is_foreign = request.headers.get("origin", own_origin) != own_origin
    if is_foreign or request.url.hostname not in HOST_NAMES:
        return _refusal(403, "This app answers only its own page, on this machine.")
    if int(request.headers.get("content-length", 0)) > MAX_REQUEST_MB * 2**20:
        return _refusal(413, f"Add at most {MAX_REQUEST_MB} MB at a time.")
    response = await proceed(request)
    response.headers.update(HEADERS)
    return response


def build_app(lesson: Lesson) -> FastAPI:
    app, cards = FastAPI(openapi_url=None), Cards(lesson)
    app.middleware("http")(_only_the_owner)
    app.exception_handler(HfVitError)(lambda _, error: _refusal(400, str(error)))
    cards.unlabelled_features()
    cards.review()  # so that the first page does not wait for a fit
    # Overlays queue here, so that a new accuracy never waits behind more than one of them.
    one_overlay = asyncio.Lock()

    app.get("/")(lambda: FileResponse(HERE / "page.html"))
    app.get("/summary")(cards.summary)
    app.get("/review")(cards.review)
    app.get("/unlabelled")(cards.unlabelled)

    @app.get("/files/{name}")
    def file(name: str) -> Response:
        return FileResponse(FILES[name] / name) if name in FILES else Response(status_code=404)

    @app.get("/picture/{digest}")
    def picture(digest: Digest) -> Response:
        return Response(cards.picture(bytes.fromhex(digest)), media_type="image/jpeg")

    @app.get("/overlay/{digest}")
    async def overlay(digest: Digest, label: str = "") -> Response:
        async with one_overlay:
            drawn = await asyncio.to_thread(cards.overlay, bytes.fromhex(digest), label)
        return Response(drawn, media_type="image/jpeg")

    @app.post("/label")
    def label(asked: Labelling) -> None:
        lesson.label({bytes.fromhex(key): name for key, name in asked.labels.items()}, asked.bulk)

    @app.post("/add")
    def add(images: list[UploadFile], label: Annotated[str, Form()] = "") -> dict[str, Any]:
        files = (InMemory(each.filename or "image", each.file.read()) for each in images)
        added, skipped = lesson.add(files, label)
        return {"added": added, "skipped": [f"{file} {why}" for file, why in skipped]}

    @app.post("/undo")
    def undo() -> dict[str, Any]:
        return {"undone": len(lesson.undo())}

    @app.post("/save")
    def save() -> dict[str, Any]:
        metrics = lesson.save()
        figure = [f"{headline(metrics)}."] if "accuracy" in metrics else []
        return {"text": " ".join([f"Saved {lesson.out}.", *figure, *metrics["warnings"]])}

    return app


def _source_for(out: Path, data: str | None, options: dict[str, Any]) -> DataSource:
    recorded = DataSource.beside(out)
    if recorded and not data:
        if Path(recorded.data).is_absolute() and not Path(recorded.data).exists():
            raise HfVitError(f"{recorded.data} is gone. Say where it is now with --data.")
        return recorded._replace(settings=recorded.settings | options).located()
    if not data and (out / CONFIG_FILE).exists():
        raise HfVitError(f"There is no record of where {out}'s data lies. Name it with --data.")
    taught_with = {change.data for change in Corrections(out).read()} - {NO_DATA}
    if not data and taught_with:
        raise HfVitError(f"{out} was taught with data. Add --data {min(taught_with)}")
    return DataSource(data or NO_DATA, (recorded.settings if recorded else {}) | options).located()


@contextmanager
def opened(
    out: Path,
    data: str | None = None,
    unlabelled: Sequence[Path] = (),
    data_options: dict[str, Any] | None = None,
    **settings: Any,
) -> Iterator[Lesson]:
    """`settings` are `device` and `dtype` and, for a new folder, `model`."""
    if not (out / CONFIG_FILE).exists() and out.is_dir() and any(out.iterdir()):
        raise HfVitError(
            f"{out} holds no model. To teach a new one from it, use: "
            f"hf-vit teach {out.absolute().name}-model --data {out}"
        )
    if settings.get("model") and (out / CONFIG_FILE).exists():
        raise HfVitError(f"{out} holds a model already, and --model is for a new folder.")
    with claimed(out, overwrite=True), quiet_libraries():
        yield Lesson(out, _source_for(out, data, data_options or {}), unlabelled, settings)


def serve(lesson: Lesson, port: int | None) -> None:
    """Until interrupted."""
    with socket.create_server((LOOPBACK, port or 0)) as listener:
        # Without this, each picture waits 40 ms.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server = uvicorn.Server(uvicorn.Config(build_app(lesson), log_level="warning"))
        address = f"http://{LOOPBACK}:{listener.getsockname()[1]}/"
        print(f"Teach {lesson.out} at {address} (Ctrl+C stops it)", flush=True)
        if sys.stdout.isatty():
            webbrowser.open(address)
        server.run([listener])
