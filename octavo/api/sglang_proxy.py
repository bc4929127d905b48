"""`octavo route`: each request goes to a prefill and a decode worker of SGLang's at once.

The two move the KV cache between themselves, and find each other by the `bootstrap_*` fields.
"""

import asyncio
import collections
import contextlib
import json
import secrets
import time
import urllib.parse
from collections.abc import AsyncIterator, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import aiohttp
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from octavo.api.body import read_json
from octavo.api.errors import HttpError, status_of
from octavo.api.middleware.auth import CheckAccess
from octavo.api.middleware.body_limit import ReadBody, error_response
from octavo.api.middleware.drain import Drain
from octavo.api.streaming import ScopedResponse
from octavo.config.api_keys import KeyStore
from octavo.config.settings import Settings
from octavo.errors import DeadlineError, RequestError, invalid_field, one_line
from octavo.routing.policies import OwnMemory, Policy, PolicyName, read_route

_PATHS = "/v1/chat/completions", "/v1/completions", "/generate"
_PROMPTS = "messages", "prompt", "text", "input_ids"
_ATTEMPTS, _CONNECT_SECONDS = 3, 10
_GRACE_SECONDS, _SHUNNED_SECONDS, _PROBE_SECONDS = 5, 10, 30
_UNFORWARDED = {
    *("host", "connection", "keep-alive", "proxy-authorization", "te", "trailer", "upgrade"),
    *("transfer-encoding", "content-length", "content-encoding", "accept-encoding", "expect"),
    *("date", "server"),
}


@dataclass(frozen=True)
class Workers:
    prefill: Mapping[str, int | None]  # each URL's bootstrap port
    decode: tuple[str, ...]
    prefill_policy: PolicyName
    decode_policy: PolicyName
    timeout_seconds: float


class _Side:
    def __init__(self, name: str, urls: list[str], policy: PolicyName) -> None:
        self.name, self.urls = name, urls
        self._open: collections.Counter[str] = collections.Counter()
        self._shunned: dict[str, float] = {}
        self._policy = Policy(policy, OwnMemory(len(urls)), self._open.__getitem__)

    async def choose(self, headers: Mapping[str, str], body: dict[str, Any]) -> str:
        usable = [url for url in self.urls if self._shunned.get(url, 0) < time.monotonic()]
        prompt = next((body[key] for key in _PROMPTS if body.get(key)), "")
        return await self._policy.choose(
            self.urls, usable or self.urls, read_route(headers), lambda: json.dumps(prompt).encode()
        )

    def body(self, given: dict[str, Any]) -> dict[str, Any]:
        body = {key: value for key, value in given.items() if not key.startswith("smg_")}
        if (priority := given.get(field := f"smg_{self.name}_priority")) is not None:
            if type(priority) is not int:
                raise invalid_field(field, "Input should be an integer")
            body["priority"] = priority
        return body

    @contextlib.contextmanager
    def busy(self, url: str) -> Iterator[None]:
        self._open[url] += 1
        try:
            yield
        finally:
            self._open[url] -= 1

    def failure(self, url: str, cause: BaseException | str) -> RequestError:
        self._shunned[url] = time.monotonic() + _SHUNNED_SECONDS
        message = f"The {self.name} worker at {url} failed: {one_line(cause)}"
        return HttpError(message, code="worker_failed", status=502)


class _Relayed(Response):
    """A worker's answer, whose first piece has been read."""

    def __init__(self, answer: aiohttp.ClientResponse, first: bytes) -> None:
        super().__init__(status_code=answer.status)
        self._answer, self._first = answer, first

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given = ((name.lower(), value) for name, value in self._answer.raw_headers)
        headers = [(name, value) for name, value in given if name.decode() not in _UNFORWARDED]
        await send({"type": "http.response.start", "status": self.status_code, "headers": headers})
        piece = self._first
        while piece:
            await send({"type": "http.response.body", "body": piece, "more_body": True})
            piece = await self._answer.content.readany()
        await send({"type": "http.response.body"})


class Relay:
    """Made on the event loop that it is to run on."""

    def __init__(self, workers: Workers, settings: Settings, keys: KeyStore) -> None:
        self._workers, self.drain = workers, Drain()
        self._prefill = _Side("prefill", list(workers.prefill), workers.prefill_policy)
        self._decode = _Side("decode", list(workers.decode), workers.decode_policy)
        self.session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        routes = [Route(path, self._generating(path), methods=["POST"]) for path in _PATHS]
        routes += [Route("/v1/models", self._models), Route("/health_generate", self._probe)]
        routes += [Route("/health", self._health)]
        handlers: Any = {RequestError: lambda request, error: error_response(request.scope, error)}
        access = Middleware(CheckAccess, keys=keys, settings=settings, open_paths={"/health"})
        middleware = [access, Middleware(self.drain.middleware), Middleware(ReadBody)]
        self.app = Starlette(False, routes, middleware, handlers)

    async def _health(self, request: Request) -> Response:
        if self.drain.begun:
            return JSONResponse({"status": "draining"}, 503)
        return JSONResponse({"status": "ok"})

    def _generating(self, path: str) -> Any:
        async def endpoint(request: Request) -> Response:
            body = read_json(await request.body())
            return ScopedResponse(lambda: self._answer(path, request.headers, body))

        return endpoint

    @contextlib.asynccontextmanager
    async def _answer(
        self, path: str, headers: Mapping[str, str], body: dict[str, Any]
    ) -> AsyncIterator[Response]:
        """Leaving an attempt closes both its legs, on which the workers free their blocks."""
        deadline = time.monotonic() + self._workers.timeout_seconds
        for left in reversed(range(_ATTEMPTS)):
            async with contextlib.AsyncExitStack() as stack:
                try:
                    response, prefill = await self._attempt(stack, path, headers, body, deadline)
                except RequestError as error:
                    if status_of(error) == 502 and left:
                        continue
                    raise
                yield response
                await asyncio.wait([prefill], timeout=_GRACE_SECONDS)
                return

    async def _attempt(
        self,
        stack: contextlib.AsyncExitStack,
        path: str,
        headers: Mapping[str, str],
        given: dict[str, Any],
        deadline: float,
    ) -> tuple[Response, asyncio.Task[Response]]:
        sides = self._prefill, self._decode
        bodies = [side.body(given) for side in sides]
        urls = [await side.choose(headers, given) for side in sides]
        meeting = {
            "bootstrap_host": urllib.parse.urlsplit(urls[0]).hostname,
            "bootstrap_port": self._workers.prefill[urls[0]],
            "bootstrap_room": secrets.randbits(63),
        }

        async def leg(side: _Side, url: str, body: dict[str, Any]) -> Response:
            left = max(deadline - time.monotonic(), 0.001)
            try:
                post = self.session.post(
                    url + path,
                    json=body | meeting,
                    headers=_forwarded(headers),
                    allow_redirects=False,
                    timeout=aiohttp.ClientTimeout(total=left, sock_connect=_CONNECT_SECONDS),
                )
                answer = await stack.enter_async_context(post)
                if side is self._decode:  # a stream's head comes before the KV cache has
                    return _Relayed(answer, await answer.content.readany())
                content = await answer.read()
            except aiohttp.ClientError as error:
                raise side.failure(url, error) from None
            except TimeoutError:
                message = f"The request took over {self._workers.timeout_seconds:g} s."
                raise DeadlineError(message, code="timeout") from None
            if answer.status >= 500:
                raise side.failure(url, f"status {answer.status}")
            return Response(content, answer.status, media_type=answer.content_type)

        prefill, decode = legs = list(map(asyncio.create_task, map(leg, sides, urls, bodies)))
        for side, url, task in zip(sides, urls, legs, strict=True):
            stack.enter_context(side.busy(url))
            stack.callback(task.cancel)
            task.add_done_callback(lambda task: task.cancelled() or task.exception())
        await asyncio.wait(legs, return_when=asyncio.FIRST_COMPLETED)
        if not decode.done() and prefill.result().status_code >= 400:
            # The decode worker will refuse it too, or else wait in vain.
            await asyncio.wait([decode], timeout=_GRACE_SECONDS)
            return await (decode if decode.done() else prefill), prefill
        return await decode, prefill

    async def _models(self, request: Request) -> Response:
        url = self._prefill.urls[0]
        try:
            return await self._get(f"{url}/v1/models", request)
        except (aiohttp.ClientError, TimeoutError) as error:
            raise self._prefill.failure(url, error) from None

    async def _probe(self, request: Request) -> Response:
        async def fault(url: str) -> str | None:
            try:
                status = (await self._get(f"{url}/health_generate", request)).status_code
            except (aiohttp.ClientError, TimeoutError) as error:
                return one_line(error)
            return None if status == 200 else f"status {status}"

        sides = self._prefill, self._decode
        workers = [(side.name, *entry) for side in sides for entry in enumerate(side.urls)]
        faults = await asyncio.gather(*(fault(url) for _, _, url in workers))
        replicas = [
            {"pool": pool, "index": index, "id": url, "error": error}
            for (pool, index, url), error in zip(workers, faults, strict=True)
        ]
        failed = [replica["id"] for replica in replicas if replica["error"]]
        report = {"status": "failed" if failed else "ok", "failed": failed, "replicas": replicas}
        return JSONResponse(report, 503 if failed else 200)

    async def _get(self, url: str, request: Request) -> Response:
        headers = _forwarded(request.headers)
        async with (
            asyncio.timeout(_PROBE_SECONDS),
            self.session.get(url, headers=headers) as answer,
        ):
            return Response(await answer.read(), answer.status, media_type=answer.content_type)


def _forwarded(headers: Mapping[str, str]) -> dict[str, str]:
    """Such as the API key, which the workers check."""
    return {k: v for k, v in headers.items() if k not in _UNFORWARDED and k != "content-type"}
