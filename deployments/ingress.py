"""HTTP in and out, and the handles to the other three deployments."""

import asyncio
import contextvars
import uuid
from collections.abc import AsyncGenerator
from typing import Any

import grpc
from ray import serve
from ray.exceptions import RayActorError
from starlette.types import ASGIApp

from deployments.back_pressure import BackPressure
from deployments.health import HealthProbe
from deployments.logs import join_serves_log
from octavo import machine
from octavo.api.app import create_app
from octavo.api.pipeline import Pipeline
from octavo.engine.messages import Output, Receipt, Request
from octavo.errors import RequestError
from octavo.keys import read_keys
from octavo.served import ServedModel
from octavo.settings import Settings
from octavo.text.decoder import Decoded, DecodeJob
from octavo.text.prompts import Encoded, EncodeJob

_RETRY_PAUSES = 0, 0.5, 2  # seconds


class Handles:
    def __init__(self, tokenizer: Any, generator: Any, detokenizer: Any) -> None:
        # gRPC costs half of what Ray's actor transport does, and only this option selects it.
        self._tokenizer, self._generator, self._detokenizer = (
            handle.options(_by_reference=False) for handle in (tokenizer, generator, detokenizer)
        )
        self._generate = self._generator.options(method_name="generate", stream=True)
        self._detokenize = self._tokenizer.options(method_name="detokenize")
        self._id = uuid.uuid4().hex
        self.probe = HealthProbe(serve.get_replica_context().app_name, self._generator)

    async def encode(self, jobs: list[EncodeJob]) -> list[Encoded] | RequestError:
        encoded: list[Encoded] | RequestError = await _call_stateless(self._tokenizer, jobs)
        return encoded

    async def detokenize(self, ids: list[int]) -> str | RequestError:
        text: str | RequestError = await _call_stateless(self._detokenize, ids)
        return text

    async def generate(
        self, requests: list[Request]
    ) -> AsyncGenerator[Receipt | list[Output], None]:
        messages = self._generate.remote(self._id, requests)
        try:
            async for message in messages:
                yield message
        except (GeneratorExit, asyncio.CancelledError):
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
    for pause in _RETRY_PAUSES:
        try:
            return await handle.remote(argument)
        except (RayActorError, grpc.RpcError):
            await asyncio.sleep(pause)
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
        join_serves_log()
        handles = Handles(tokenizer, generator, detokenizer)
        machine.prepare_threads()
        self._pipeline, keys = Pipeline(handles, model, settings), read_keys(settings.api_key_file)
        self._peers: Any = None
        self._app = create_app(
            self._pipeline, model, settings, handles.probe, self._cancel_anywhere, keys
        )

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return BackPressure(self._app)

    async def cancel(self, name: str) -> bool:
        return self._pipeline.cancel(name)

    async def _cancel_anywhere(self, name: str) -> bool:
        async def ask_all() -> list[Any]:
            if self._peers is None:
                own = serve.get_replica_context()
                self._peers = serve.get_deployment_handle(own.deployment, own.app_name)
            answers = self._peers.broadcast("cancel", name)
            return list(await answers.results_async(timeout_s=5, return_exceptions=True))

        here = self._pipeline.cancel(name)  # no broadcast reaches a replica that is draining
        return True in await asyncio.create_task(ask_all(), context=contextvars.Context()) or here
