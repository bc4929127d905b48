"""The proxy behind `octavo route`: prefill/decode disaggregation over SGLang's workers.

Each request goes to a prefill worker and a decode worker at once. The two do the KV transfer
between themselves, and find each other by the `bootstrap_*` fields that the proxy adds.
"""

import asyncio
import collections
import contextlib
import json
import secrets
import time
import urllib.parse
from collections.abc import AsyncIterator, Mapping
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
from octavo.api.errors import HttpError, error_response, status_of
from octavo.api.middleware.auth import AuthenticationMiddleware
from octavo.api.middleware.body_limit import BodyLimitMiddleware
from octavo.api.middleware.drain import Drain
from octavo.api.scope import path_of
from octavo.api.streaming import ScopedResponse
from octavo.config.api_keys import KeyStore
from octavo.config.settings import Settings
from octavo.errors import DeadlineError, RequestError, invalid_field, one_line
from octavo.routing.policies import LocalRoutingTable, Policy, PolicyName, read_route
from octavo.tokenizer.types import Json

_PATHS = "/v1/chat/completions", "/v1/completions", "/generate"
_PROMPT_FIELDS = "messages", "prompt", "text", "input_ids"
_ATTEMPTS, _CONNECT_SECONDS, _PROBE_SECONDS = 3, 10, 30
_GRACE_SECONDS = 5  # how long one worker of a pair gets to finish after the other has
_COOLDOWN_SECONDS = 10  # how long a worker that failed is avoided
_UNFORWARDED_HEADERS = {
    *("host", "connection", "keep-alive", "proxy-authorization", "te", "trailer", "upgrade"),
    *("transfer-encoding", "content-length", "content-encoding", "accept-encoding", "expect"),
    *("date", "server"),
}


@dataclass(frozen=True)
class Workers:
    """The URLs of the prefill workers and of the decode workers."""

    prefill: Mapping[str, int | None]  # each URL's bootstrap port
    decode: tuple[str, ...]


class _WorkerPool:
    """The prefill or the decode workers, with their routing policy and a circuit breaker."""

    def __init__(self, name: str, urls: list[str], policy: PolicyName) -> None:
        self.name, self.urls = name, urls
        # Each worker's open requests, for the policies that go by load.
        self.load: collections.Counter[str] = collections.Counter()
        self._avoid_until: dict[str, float] = {}
        self._policy = Policy(policy, LocalRoutingTable(len(urls)), self.load.__getitem__)

    async def choose(self, headers: Mapping[str, str], body: Json) -> str:
        """Picks a worker's URL. One that failed lately is left out, unless all did."""
        usable = [url for url in self.urls if self._avoid_until.get(url, 0) < time.monotonic()]
        prompt = next((body[key] for key in _PROMPT_FIELDS if body.get(key)), "")
        return await self._policy.choose(
            self.urls, usable or self.urls, read_route(headers), lambda: json.dumps(prompt).encode()
        )

    def body(self, given: Json) -> Json:
        """Returns the body for this pool: without `smg_*` fields, and with its own priority."""
        body = {key: value for key, value in given.items() if not key.startswith("smg_")}
        field = f"smg_{self.name}_priority"
        if (priority := given.get(field)) is not None:
            if type(priority) is not int:
                raise invalid_field(field, "Input should be an integer")
            body["priority"] = priority
        return body

    def failure(self, url: str, cause: BaseException | str) -> RequestError:
        """Starts the worker's cooldown, and returns the 502 to raise."""
        self._avoid_until[url] = time.monotonic() + _COOLDOWN_SECONDS
        message = f"The {self.name} worker at {url} failed: {one_line(cause)}"
        return HttpError(message, code="worker_failed", status=502)


class _ProxiedResponse(Response):
    """Streams a worker's response on to the client. Its first chunk has already been read."""

    def __init__(self, upstream: aiohttp.ClientResponse, first: bytes) -> None:
        super().__init__(status_code=upstream.status)
        self._upstream, self._first = upstream, first

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given = ((name.lower(), value) for name, value in self._upstream.raw_headers)
        headers = [pair for pair in given if pair[0].decode() not in _UNFORWARDED_HEADERS]
        await send({"type": "http.response.start", "status": self.status_code, "headers": headers})
        chunk = self._first
        while chunk:
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
            chunk = await self._upstream.content.readany()
        await send({"type": "http.response.body"})


class SglangProxy:
    """Holds the proxy's ASGI `app`. Make it on the event loop that it is to run on."""

    def __init__(self, workers: Workers, settings: Settings, keys: KeyStore) -> None:
        self._workers, self._settings, self.drain = workers, settings, Drain()
        self._prefill = _WorkerPool("prefill", list(workers.prefill), settings.prefill_policy)
        self._decode = _WorkerPool("decode", list(workers.decode), settings.decode_policy)
        self.session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        routes = [Route(path, self._generate, methods=["POST"]) for path in _PATHS]
        routes += [Route("/v1/models", self._models), Route("/health", self._health)]
        routes += [Route("/health_generate", self._health_generate)]
        handlers: Any = {RequestError: lambda request, error: error_response(request.scope, error)}
        access = Middleware(AuthenticationMiddleware, keys, settings, open_paths={"/health"})
        middleware = [access, Middleware(self.drain.middleware), Middleware(BodyLimitMiddleware)]
        self.app = Starlette(False, routes, middleware, handlers)

    async def _health(self, request: Request) -> Response:
        if self.drain.begun:
            return JSONResponse({"status": "draining"}, 503)
        return JSONResponse({"status": "ok"})

    async def _generate(self, request: Request) -> Response:
        body = read_json(await request.body())
        return ScopedResponse(lambda: self._with_retries(request, body))

    @contextlib.asynccontextmanager
    async def _with_retries(self, request: Request, body: Json) -> AsyncIterator[Response]:
        """Gives the response, and tries another pair of workers if one of a pair fails.

        Leaving an attempt closes both its connections, on which the workers free their KV blocks.
        """
        deadline = time.monotonic() + self._settings.request_timeout_s
        for retries_left in reversed(range(_ATTEMPTS)):
            async with contextlib.AsyncExitStack() as stack:
                try:
                    response, prefill = await self._attempt(stack, request, body, deadline)
                except RequestError as error:
                    if status_of(error) == 502 and retries_left:
                        continue
                    raise
                yield response
                await asyncio.wait([prefill], timeout=_GRACE_SECONDS)
                return

    async def _attempt(
        self, stack: contextlib.AsyncExitStack, request: Request, given: Json, deadline: float
    ) -> tuple[Response, asyncio.Task[Response]]:
        """Calls one pair of workers. Returns the client's response and the prefill call's task."""
        pools = self._prefill, self._decode
        bodies = [pool.body(given) for pool in pools]
        urls = [await pool.choose(request.headers, given) for pool in pools]
        bootstrap = {
            "bootstrap_host": urllib.parse.urlsplit(urls[0]).hostname,
            "bootstrap_port": self._workers.prefill[urls[0]],
            "bootstrap_room": secrets.randbits(63),
        }

        async def call(pool: _WorkerPool, url: str, body: Json) -> Response:
            left = max(deadline - time.monotonic(), 0.001)
            try:
                post = self.session.post(
                    url + path_of(request.scope),
                    json=body | bootstrap,
                    headers=_forwarded_headers(request.headers),
                    allow_redirects=False,
                    timeout=aiohttp.ClientTimeout(total=left, sock_connect=_CONNECT_SECONDS),
                )
                upstream = await stack.enter_async_context(post)
                if pool is self._decode:  # it sends a stream's headers before it has the KV cache
                    return _ProxiedResponse(upstream, await upstream.content.readany())
                content = await upstream.read()
            except aiohttp.ClientError as error:
                raise pool.failure(url, error) from None
            except TimeoutError:
                message = f"The request took over {self._settings.request_timeout_s:g} s."
                raise DeadlineError(message, code="timeout") from None
            if upstream.status >= 500:
                raise pool.failure(url, f"status {upstream.status}")
            return Response(content, upstream.status, media_type=upstream.content_type)

        prefill, decode = calls = list(map(asyncio.create_task, map(call, pools, urls, bodies)))
        for pool, url, task in zip(pools, urls, calls, strict=True):
            pool.load[url] += 1
            stack.callback(pool.load.subtract, [url])
            stack.callback(task.cancel)
            # Retrieves the exception, so that asyncio does not log one that nobody awaits.
            task.add_done_callback(lambda task: task.cancelled() or task.exception())
        await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED)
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

    async def _health_generate(self, request: Request) -> Response:
        """Asks every worker's own /health_generate, and reports those that fail."""

        async def check(pool: str, index: int, url: str) -> Json:
            try:
                status = (await self._get(f"{url}/health_generate", request)).status_code
                error = None if status == 200 else f"status {status}"
            except (aiohttp.ClientError, TimeoutError) as cause:
                error = one_line(cause)
            return {"pool": pool, "index": index, "id": url, "error": error}

        pools = self._prefill, self._decode
        checks = (check(pool.name, *each) for pool in pools for each in enumerate(pool.urls))
        replicas = await asyncio.gather(*checks)
        failed = [replica["id"] for replica in replicas if replica["error"]]
        report = {"status": "failed" if failed else "ok", "failed": failed, "replicas": replicas}
        return JSONResponse(report, 503 if failed else 200)

    async def _get(self, url: str, request: Request) -> Response:
        headers = _forwarded_headers(request.headers)
        async with asyncio.timeout(_PROBE_SECONDS), self.session.get(url, headers=headers) as got:
            return Response(await got.read(), got.status, media_type=got.content_type)


def _forwarded_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """Returns the client's headers that go on to a worker, such as the API key that it checks."""
    dropped = _UNFORWARDED_HEADERS | {"content-type"}
    return {name: value for name, value in headers.items() if name not in dropped}
