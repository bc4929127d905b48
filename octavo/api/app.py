"""The routes."""

import contextlib
import dataclasses
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Literal

from fastapi import FastAPI, Request
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response, StreamingResponse

from octavo.api import openai_responses
from octavo.api.asgi import CancelOnDisconnect, ScopedResponse, error_response
from octavo.api.body import parse
from octavo.api.openai_requests import ChatBody, CompletionBody
from octavo.api.pipeline import Pipeline
from octavo.engine.messages import Runtime
from octavo.errors import RequestError
from octavo.served import ServedModel
from octavo.settings import Settings

_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


@dataclasses.dataclass(frozen=True)
class Health:
    status: Literal["ok", "loading", "failed"]
    runtime: Runtime | None = None  # None until a generator has run
    cuda_allocated_bytes: int = 0


def create_app(
    pipeline: Pipeline,
    model: ServedModel,
    settings: Settings,
    probe: Callable[[], Awaitable[Health]],
) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.add_middleware(CancelOnDisconnect)
    started = time.time()

    def complete(body: ChatBody | CompletionBody) -> Response:
        @contextlib.asynccontextmanager
        async def respond() -> AsyncIterator[Response]:
            async with pipeline.open(body.translate()) as generation:
                if body.stream:
                    events = openai_responses.events(body, model.name, generation)
                    yield StreamingResponse(events, 200, _STREAM_HEADERS, "text/event-stream")
                else:
                    yield JSONResponse(await openai_responses.answer(body, model.name, generation))

        return ScopedResponse(respond)

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return complete(parse(ChatBody, await request.body()))

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return complete(parse(CompletionBody, await request.body()))

    @app.get("/v1/models")
    async def models() -> Response:
        entry = {
            "id": model.name,
            "object": "model",
            "created": int(started),
            "owned_by": "octavo",
            "max_model_len": model.context_length,
            "quantization": settings.quantization,
        }
        return JSONResponse({"object": "list", "data": [entry]})

    @app.get("/health")
    async def health() -> Response:
        found = await probe()
        report = {
            "status": found.status,
            "model": model.name,
            "uptime_seconds": round(time.time() - started, 3),
            "requests_served": pipeline.served,
            "max_batch_size": settings.max_batch_size,
            "batch_wait_ms": settings.batch_wait_ms,
            "cuda_allocated_gib": round(found.cuda_allocated_bytes / 2**30, 3),
            "runtime": found.runtime and dataclasses.asdict(found.runtime),
        }
        return JSONResponse(report, 200 if found.status == "ok" else 503)

    @app.exception_handler(RequestError)
    async def refused(request: Request, error: RequestError) -> Response:
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def misrouted(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.url.path}"
        response = error_response(RequestError(message, status=error.status_code))
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(Exception)
    async def broke(request: Request, error: Exception) -> Response:
        return error_response(RequestError("The server failed; its log has the cause.", status=500))

    return app
