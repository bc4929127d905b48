"""HTTP in and out, and the handles to the other three deployments."""

import uuid
from collections.abc import AsyncGenerator
from typing import Any

import grpc
from fastapi import FastAPI
from ray import serve
from ray.exceptions import RayActorError

from deployments.health import HealthProbe
from octavo.api.app import create_app
from octavo.api.pipeline import Pipeline
from octavo.engine.messages import Output, Receipt, Request
from octavo.errors import RequestError
from octavo.served import ServedModel
from octavo.settings import Settings
from octavo.text.decoder import Decoded, DecodeJob
from octavo.text.encoder import Encoded, Prompt


class Handles:
    def __init__(self, tokenizer: Any, generator: Any, detokenizer: Any) -> None:
        # gRPC costs half of what Ray's actor transport does, and only this option selects it.
        self._tokenizer, self._generator, self._detokenizer = (
            handle.options(_by_reference=False) for handle in (tokenizer, generator, detokenizer)
        )
        self._generate = self._generator.options(method_name="generate", stream=True)
        self._id = uuid.uuid4().hex
        self.probe = HealthProbe(serve.get_replica_context().app_name, self._generator)

    async def encode(self, prompt: Prompt) -> Encoded | RequestError:
        encoded: Encoded | RequestError = await _call_stateless(self._tokenizer, prompt)
        return encoded

    async def generate(self, request: Request) -> AsyncGenerator[Receipt | list[Output], None]:
        messages = self._generate.remote(self._id, request)
        try:
            async for message in messages:
                yield message
        except GeneratorExit:
            messages.cancel()
            raise

    async def abort(self, ids: list[str]) -> None:
        await self._generator.broadcast("abort", ids).results_async(timeout_s=5)

    async def decode(self, jobs: list[DecodeJob]) -> list[Decoded]:
        decoded: list[Decoded] = await _call_stateless(self._detokenizer, jobs)
        return decoded

    async def failed(self) -> bool:
        return (await self.probe()).status == "failed"


async def _call_stateless(handle: Any, argument: object) -> Any:
    """Serve does not retry a call whose replica dies after taking it."""
    try:
        return await handle.remote(argument)
    except (RayActorError, grpc.RpcError):
        return await handle.remote(argument)


class Ingress:
    async def __init__(  # type: ignore[misc]
        self,
        model: ServedModel,
        settings: Settings,
        tokenizer: Any,
        generator: Any,
        detokenizer: Any,
    ) -> None:
        handles = Handles(tokenizer, generator, detokenizer)
        self._app = create_app(Pipeline(handles, model, settings), model, settings, handles.probe)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._app
