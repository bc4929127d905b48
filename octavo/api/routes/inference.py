"""The routes that take a body. Each dialect only translates; this is the one loop behind them."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar

import pydantic_core
from fastapi import FastAPI, HTTPException, Request, WebSocket
from pydantic.json_schema import models_json_schema
from starlette.responses import JSONResponse, Response, StreamingResponse

from octavo.api.body import Schema, read_json, validate
from octavo.api.errors import HttpError, openai_error
from octavo.api.protocols import native, sglang
from octavo.api.protocols.anthropic import response as anthropic_response
from octavo.api.protocols.anthropic.request import CountBody, MessagesBody
from octavo.api.protocols.common.events import KeepsAlive, Writer
from octavo.api.protocols.common.fields import Asking
from octavo.api.protocols.openai import response as openai_response
from octavo.api.protocols.openai.embeddings import EmbeddingBody
from octavo.api.protocols.openai.request import ChatBody, CompletionBody
from octavo.api.protocols.responses import response as responses_response
from octavo.api.protocols.responses.request import ResponsesBody
from octavo.api.protocols.tokenize import DetokenizeBody, TokenizeBody
from octavo.api.scope import CALLER, REQUEST_STATS
from octavo.api.streaming import EventStream, ScopedResponse
from octavo.errors import RequestError
from octavo.frontend.model_registry import ChatEntry, ModelRegistry
from octavo.frontend.types import Delta, Generation
from octavo.routing.policies import read_route

T = TypeVar("T")
Found = TypeVar("Found")
Endpoint = Callable[[Request], Awaitable[Response]]
_SLOW_TO_READ = 32 << 10  # bytes
_QUICK_TO_WRITE = 16  # vectors
_COMPONENT = "#/components/schemas/{model}"

# Each body has its writer. Where a path takes two, the first that `fits` is meant.
_GENERATING: dict[str, dict[type[Asking], Callable[[Any, Generation], Writer]]] = {
    "/v1/chat/completions": {ChatBody: openai_response.ChatWriter},
    "/v1/completions": {CompletionBody: openai_response.CompletionWriter},
    "/v1/responses": {ResponsesBody: responses_response.ResponsesWriter},
    "/v1/messages": {MessagesBody: anthropic_response.MessagesWriter},
    "/chat": {native.PlainChatBody: native.PlainChatWriter},
    "/chat/stream": {native.StreamedChatBody: native.PlainChatWriter},
    "/generate": {sglang.SglangBody: sglang.SglangWriter, native.PromptBody: native.PromptWriter},
}
MODEL_PATHS = {*_GENERATING, "/v1/embeddings"}


def add_inference_routes(
    app: FastAPI,
    registry: ModelRegistry,
    cancel_anywhere: Callable[[str, str | None], Awaitable[bool]],
) -> None:
    described: list[type[Schema]] = []

    def post(path: str, *schemas: type[Schema]) -> Callable[[Endpoint], Endpoint]:
        """FastAPI would read a body by its Content-Type, so it only gets to describe it."""
        described.extend(schemas)
        choices = [{"$ref": _COMPONENT.format(model=schema.__name__)} for schema in schemas]
        content = {"application/json": {"schema": {"anyOf": choices}}}
        extra = {"requestBody": {"required": True, "content": content}}
        return app.post(path, name=path, openapi_extra=extra)

    def generating(writers: dict[type[Asking], Callable[[Any, Generation], Writer]]) -> Endpoint:
        def translate(value: dict[str, Any]) -> tuple[Asking, Any]:
            body = validate(next(schema for schema in writers if schema.fits(value)), value)
            return body, body.translate()

        async def endpoint(request: Request) -> Response:
            (offer, adapter), (body, requests) = await _read(request, registry.find, translate)
            (request_stats := request.scope[REQUEST_STATS]).model = adapter or offer.model.name
            requests, route = body.in_legs(
                requests, read_route(request.headers), len(offer.settings.pools)
            )

            @contextlib.asynccontextmanager
            async def respond() -> AsyncIterator[Response]:
                opened = offer.pipeline.open(requests, body.streamed, route, adapter, request_stats)
                async with opened as generation:
                    writer = writers[type(body)](body, generation)
                    if body.streamed:
                        filler = (
                            writer.keep_alive
                            if isinstance(writer, KeepsAlive)
                            else lambda: ": keep-alive\n\n"
                        )
                        yield EventStream(_events(writer, generation), keep_alive=filler)
                    else:
                        yield await _whole(writer, await generation.whole())

            return ScopedResponse(respond)

        return endpoint

    for path, writers in _GENERATING.items():
        post(path, *writers)(generating(writers))

    _decline_websockets(app, "/v1/responses")

    @post("/v1/embeddings", EmbeddingBody)
    async def embeddings(request: Request) -> Response:
        read = functools.partial(validate, EmbeddingBody)
        offer, body = await _read(request, registry.find_embedding, read)
        (request_stats := request.scope[REQUEST_STATS]).model = offer.model.name
        embedded = await offer.pipeline.embed(body.translate())
        request_stats.embedded(embedded.tokens)
        chunks = body.answer(offer.model.name, embedded)
        if len(body.input) <= _QUICK_TO_WRITE:
            return Response(b"".join(chunks), media_type="application/json")
        return StreamingResponse(chunks, media_type="application/json")

    def base(name: object) -> ChatEntry:
        return registry.find(name)[0]

    @post("/v1/messages/count_tokens", CountBody)
    async def count_tokens(request: Request) -> Response:
        offer, job = await _read(request, base, lambda v: validate(CountBody, v).job())
        (encoded,) = await offer.pipeline.encode([job])
        return JSONResponse({"input_tokens": len(encoded.ids)})

    @post("/tokenize", TokenizeBody)
    async def tokenize(request: Request) -> Response:
        offer, job = await _read(request, base, lambda v: validate(TokenizeBody, v).job())
        (encoded,) = await offer.pipeline.encode([job])
        sizes = {"count": len(encoded.ids), "max_model_len": offer.model.context_length}
        return JSONResponse(sizes | {"tokens": encoded.ids, "token_strs": encoded.pieces})

    @post("/detokenize", DetokenizeBody)
    async def detokenize(request: Request) -> Response:
        offer, body = await _read(request, base, lambda v: validate(DetokenizeBody, v))
        return JSONResponse({"prompt": await offer.pipeline.detokenize(body.tokens)})

    @app.post("/abort/{request_id:path}")
    async def abort(request_id: str, request: Request) -> Response:
        aborted = await cancel_anywhere(request_id, request.scope[CALLER].only_tenant)
        return JSONResponse({"aborted": aborted})

    describe = app.openapi

    @functools.cache
    def openapi() -> dict[str, Any]:
        _, schemas = models_json_schema(
            [(schema, "validation") for schema in described], ref_template=_COMPONENT
        )
        document = describe()
        document.setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
        return document

    app.openapi = openapi  # type: ignore[method-assign]


def _decline_websockets(app: FastAPI, path: str) -> None:
    """Answers a handshake with 426, the only status on which Codex turns to HTTP at once."""
    error = HttpError(f"WebSockets are not supported. POST to {path}.", status=426)

    @app.websocket(path)
    async def handshake(websocket: WebSocket) -> None:
        await websocket.send_denial_response(JSONResponse(openai_error(error), 426))

    # Where no WebSocket library is installed, uvicorn passes a handshake on as a plain request.
    @app.get(path, include_in_schema=False)
    async def plain_handshake(request: Request) -> Response:
        if request.headers.get("upgrade", "").lower() != "websocket":
            raise HTTPException(405, headers={"Allow": "POST"})
        return JSONResponse(openai_error(error), 426)


async def _read(
    request: Request, find: Callable[[object], Found], translate: Callable[[dict[str, Any]], T]
) -> tuple[Found, T]:
    body = await request.body()

    def read() -> tuple[Found, T]:
        value = read_json(body)
        return find(value.get("model")), translate(value)

    return read() if len(body) < _SLOW_TO_READ else await asyncio.to_thread(read)


async def _whole(writer: Writer, choices: list[Delta]) -> Response:
    def render() -> Response:
        return Response(pydantic_core.to_json(writer.whole(choices)), media_type="application/json")

    return await asyncio.to_thread(render) if choices[0].logprobs else render()


async def _events(writer: Writer, generation: Generation) -> AsyncIterator[str]:
    """Every write costs a Ray message, so all that is ready goes into one."""
    try:
        async for deltas in generation:
            text = "".join(map(writer.event, deltas))
            yield text + writer.end() if generation.finished else text
    except RequestError as error:
        yield writer.error(error)
