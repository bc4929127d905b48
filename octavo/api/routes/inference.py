"""The POST routes: generation in every protocol, embeddings, reranking, tokenization and abort."""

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
from octavo.api.protocols.anthropic.request import CountTokensBody, MessagesBody
from octavo.api.protocols.anthropic.response import MessagesWriter
from octavo.api.protocols.common.generation import GenerationBody
from octavo.api.protocols.common.writer import Writer
from octavo.api.protocols.openai.embeddings import EmbeddingBody
from octavo.api.protocols.openai.request import ChatBody, CompletionBody
from octavo.api.protocols.openai.response import ChatWriter, CompletionWriter
from octavo.api.protocols.rerank import RerankBody, RerankV2Body, ScoreBody
from octavo.api.protocols.responses.request import ResponsesBody
from octavo.api.protocols.responses.response import ResponsesWriter
from octavo.api.protocols.tokenize import DetokenizeBody, TokenizeBody
from octavo.api.scope import CALLER, REQUEST_STATS
from octavo.api.streaming import EventStream, ScopedResponse
from octavo.errors import RequestError
from octavo.frontend.model_registry import ChatEntry, ModelRegistry
from octavo.frontend.types import Delta, Generation, GenerationRequest
from octavo.routing.policies import read_route

T = TypeVar("T")
Found = TypeVar("Found")
Endpoint = Callable[[Request], Awaitable[Response]]
# Aborts a request, by its id and its tenant, on whichever ingress owns it.
CancelAnywhere = Callable[[str, str | None], Awaitable[bool]]
Writers = dict[type[GenerationBody], type[Writer[Any]]]
_LARGE_BODY = 32 << 10  # bytes from which a body is parsed in a thread, off the event loop
_MAX_UNSTREAMED_VECTORS = 16
_COMPONENT = "#/components/schemas/{model}"

# Each route that generates, with the schema of its body and the writer of its response.
# Where a route takes two schemas, the first that `fits` the body is used.
GENERATION_ROUTES: dict[str, Writers] = {
    "/v1/chat/completions": {ChatBody: ChatWriter},
    "/v1/completions": {CompletionBody: CompletionWriter},
    "/v1/responses": {ResponsesBody: ResponsesWriter},
    "/v1/messages": {MessagesBody: MessagesWriter},
    "/chat": {native.PlainChatBody: native.PlainChatWriter},
    "/chat/stream": {native.StreamedChatBody: native.PlainChatWriter},
    "/generate": {sglang.SglangBody: sglang.SglangWriter, native.PromptBody: native.PromptWriter},
}
_RERANK_ROUTES: dict[str, type[RerankBody | ScoreBody]] = {
    "/rerank": RerankBody,
    "/v1/rerank": RerankBody,
    "/v2/rerank": RerankV2Body,
    "/score": ScoreBody,
    "/v1/score": ScoreBody,
}
MODEL_PATHS = {*GENERATION_ROUTES, *_RERANK_ROUTES, "/v1/embeddings"}


def add_inference_routes(
    app: FastAPI, registry: ModelRegistry, cancel_anywhere: CancelAnywhere
) -> None:
    """Adds the routes, and their schemas to /openapi.json."""
    described: list[type[Schema]] = []

    def post(path: str, *schemas: type[Schema]) -> Callable[[Endpoint], Endpoint]:
        """Registers a route that reads its own body, and describes the body in OpenAPI.

        FastAPI would parse a body only under the right Content-Type, which clients may not send.
        """
        described.extend(schemas)
        choices = [{"$ref": _COMPONENT.format(model=schema.__name__)} for schema in schemas]
        content = {"application/json": {"schema": {"anyOf": choices}}}
        extra = {"requestBody": {"required": True, "content": content}}
        return app.post(path, name=path, openapi_extra=extra)

    for path, writers in GENERATION_ROUTES.items():
        post(path, *writers)(_generation_endpoint(registry, writers))

    for path, schema in _RERANK_ROUTES.items():
        post(path, schema)(_rerank_endpoint(registry, schema))

    _decline_websockets(app, "/v1/responses")

    @post("/v1/embeddings", EmbeddingBody)
    async def embeddings(request: Request) -> Response:
        """Embeds texts or token ids with the embedding model."""
        read = functools.partial(validate, EmbeddingBody)
        entry, body = await _read(request, registry.find_embedding, read)
        request_stats = request.scope[REQUEST_STATS]
        request_stats.model = entry.model.name
        embedded = await entry.pipeline.embed(body.translate())
        request_stats.embedded(embedded.tokens)
        chunks = body.response(entry.model.name, embedded)
        if len(body.input) <= _MAX_UNSTREAMED_VECTORS:
            return Response(b"".join(chunks), media_type="application/json")
        return StreamingResponse(chunks, media_type="application/json")

    def base_model(name: object) -> ChatEntry:
        """Returns the chat model of this name. A LoRA adapter has its base model's tokenizer."""
        return registry.find(name)[0]

    @post("/v1/messages/count_tokens", CountTokensBody)
    async def count_tokens(request: Request) -> Response:
        """Counts the tokens of the prompt that /v1/messages would build."""
        entry, job = await _read(request, base_model, lambda v: validate(CountTokensBody, v).job())
        encoded = await entry.pipeline.tokenize(job, request.scope[CALLER].tenant)
        return JSONResponse({"input_tokens": len(encoded.ids)})

    @post("/tokenize", TokenizeBody)
    async def tokenize(request: Request) -> Response:
        """Returns the token ids of a prompt, or of messages in the chat template."""
        entry, job = await _read(request, base_model, lambda v: validate(TokenizeBody, v).job())
        encoded = await entry.pipeline.tokenize(job, request.scope[CALLER].tenant)
        sizes = {"count": len(encoded.ids), "max_model_len": entry.model.context_length}
        return JSONResponse(sizes | {"tokens": encoded.ids, "token_strs": encoded.token_strs})

    @post("/detokenize", DetokenizeBody)
    async def detokenize(request: Request) -> Response:
        """Returns the text of token ids."""
        entry, body = await _read(request, base_model, lambda v: validate(DetokenizeBody, v))
        return JSONResponse({"prompt": await entry.pipeline.detokenize(body.tokens)})

    @app.post("/abort/{request_id:path}")
    async def abort(request_id: str, request: Request) -> Response:
        """Aborts the caller's requests that have this id, on any ingress."""
        aborted = await cancel_anywhere(request_id, request.scope[CALLER].only_tenant)
        return JSONResponse({"aborted": aborted})

    describe = app.openapi

    @functools.cache
    def openapi() -> dict[str, Any]:
        _, schemas = models_json_schema(
            [(schema, "validation") for schema in dict.fromkeys(described)], ref_template=_COMPONENT
        )
        document = describe()
        document.setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
        return document

    app.openapi = openapi  # type: ignore[method-assign]


def _generation_endpoint(registry: ModelRegistry, writers: Writers) -> Endpoint:
    """Makes the endpoint of one route that generates. Every protocol goes through this code."""

    def translate(value: dict[str, Any]) -> tuple[GenerationBody, list[GenerationRequest]]:
        body = validate(next(schema for schema in writers if schema.fits(value)), value)
        return body, body.translate()

    async def endpoint(request: Request) -> Response:
        """Generates a response, which is streamed as server-sent events if the body asks."""
        (entry, adapter), (body, requests) = await _read(request, registry.find, translate)
        request_stats = request.scope[REQUEST_STATS]
        request_stats.model = adapter or entry.model.name
        hints = read_route(request.headers)
        requests, hints = body.with_stage_priorities(requests, hints, len(entry.settings.pools))

        @contextlib.asynccontextmanager
        async def respond() -> AsyncIterator[Response]:
            opened = entry.pipeline.open(requests, body.streamed, hints, adapter, request_stats)
            async with opened as generation:
                writer = writers[type(body)](body, generation)
                if body.streamed:
                    yield EventStream(_events(writer, generation), writer.stream_keep_alive)
                else:
                    yield await _json_response(writer, await generation.whole())

        return ScopedResponse(respond)

    return endpoint


def _rerank_endpoint(registry: ModelRegistry, schema: type[RerankBody | ScoreBody]) -> Endpoint:
    def read(value: dict[str, Any]) -> RerankBody | ScoreBody:
        return validate(schema, value)

    async def endpoint(request: Request) -> Response:
        """Scores how well each document answers a query, with the reranker."""
        entry, body = await _read(request, registry.find_reranker, read)
        request_stats = request.scope[REQUEST_STATS]
        request_stats.model = entry.model.name
        scored = await entry.pipeline.score(body.translate())
        request_stats.embedded(scored.tokens)
        content = pydantic_core.to_json(body.response(entry.model.name, scored))
        return Response(content, media_type="application/json")

    return endpoint


def _decline_websockets(app: FastAPI, path: str) -> None:
    """Answers a WebSocket handshake with 426, the one status on which Codex uses HTTP at once."""
    error = openai_error(HttpError(f"WebSockets are not supported. POST to {path}.", status=426))

    @app.websocket(path)
    async def handshake(websocket: WebSocket) -> None:
        await websocket.send_denial_response(JSONResponse(error, 426))

    # Where no WebSocket library is installed, uvicorn passes a handshake on as a plain request.
    @app.get(path, include_in_schema=False)
    async def plain_handshake(request: Request) -> Response:
        if request.headers.get("upgrade", "").lower() != "websocket":
            raise HTTPException(405, headers={"Allow": "POST"})
        return JSONResponse(error, 426)


async def _read(
    request: Request, find: Callable[[object], Found], translate: Callable[[dict[str, Any]], T]
) -> tuple[Found, T]:
    """Parses the body. Returns the model that `find` gives for it, and its translation."""
    body = await request.body()

    def read() -> tuple[Found, T]:
        value = read_json(body)
        return find(value.get("model")), translate(value)

    return read() if len(body) < _LARGE_BODY else await asyncio.to_thread(read)


async def _json_response(writer: Writer[Any], choices: list[Delta]) -> Response:
    """Renders a whole response. One with logprobs may be large, so it is rendered in a thread."""

    def render() -> Response:
        content = pydantic_core.to_json(writer.response(choices))
        return Response(content, media_type="application/json")

    is_large = choices[0].logprobs or choices[0].prompt_logprobs
    return await asyncio.to_thread(render) if is_large else render()


async def _events(writer: Writer[Any], generation: Generation) -> AsyncIterator[str]:
    """Yields a stream's text. A write costs a Ray message, so all that is ready goes into one."""
    try:
        async for deltas in generation:
            text = "".join(map(writer.stream_delta, deltas))
            yield text + writer.stream_end() if generation.finished else text
    except RequestError as error:
        yield writer.stream_error(error)
