"""Sends a load of streaming requests, and records when each chunk of each answer arrives."""

import asyncio
import json
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from octavo.cli.bench.workloads import TEMPERATURE, TOP_P, BenchRequest, Load
from octavo.cli.http_client import Server, error_of
from octavo.errors import one_line

_READ_TIMEOUT_SECONDS = 1800
# A chat chunk counts as output if its delta has one of these. A role alone does not.
_OUTPUT_FIELDS = "content", "reasoning_content", "reasoning", "tool_calls"


@dataclass
class Trace:
    """The timings of one request, as `time.perf_counter` values, and its token counts."""

    request: BenchRequest
    sent: float
    arrivals: list[float] = field(default_factory=list)  # one for each chunk with output
    tokens: int = 0
    prompt_tokens: int = 0
    ended: float = 0.0
    error: str | None = None


@dataclass(frozen=True)
class Target:
    """The server to measure, and the form of the requests that it is sent."""

    server: Server
    fields: Mapping[str, Any]  # added to every body; a value of None removes the field
    chat: bool = False

    def body(self, request: BenchRequest) -> dict[str, Any]:
        messages = [{"role": "user", "content": request.text}]
        body = {
            **({"messages": messages} if self.chat else {"prompt": request.text}),
            "max_tokens": request.max_tokens,
            "temperature": TEMPERATURE,
            "top_p": TOP_P,
            "ignore_eos": True,
            "stream_options": {"include_usage": True},
            **self.fields,
            "stream": True,
        }
        return {name: value for name, value in body.items() if value is not None}


async def drive(
    target: Target, load: Load, on_done: Callable[[], None] = lambda: None
) -> list[Trace]:
    """Sends the load and returns a trace of each request. Calls `on_done` as each one ends."""
    requests, traces, start = iter(load.requests), [], time.perf_counter()

    async def stream(session: aiohttp.ClientSession) -> None:
        for request in requests:
            await asyncio.sleep(start + request.due - time.perf_counter())
            trace = Trace(request, time.perf_counter())
            traces.append(trace)
            try:
                await _send(session, target, trace)
            except (aiohttp.ClientError, TimeoutError) as error:
                trace.error = one_line(error)
            except (ValueError, LookupError, TypeError, AttributeError) as error:
                trace.error = f"the answer is not in OpenAI's form: {one_line(error)}"
            on_done()

    # Some servers close an idle connection just as it is reused.
    async with target.server.session(reuse=False) as session:
        await asyncio.gather(*(stream(session) for _ in range(load.streams)))
    return traces


async def _send(session: aiohttp.ClientSession, target: Target, trace: Trace) -> None:
    """Sends one request, and fills in its trace from the stream."""
    url = target.server.url("/v1/chat/completions" if target.chat else "/v1/completions")
    timeout = aiohttp.ClientTimeout(sock_connect=30, sock_read=_READ_TIMEOUT_SECONDS)
    finished = False
    async with session.post(url, json=target.body(trace.request), timeout=timeout) as response:
        if response.status != 200:
            is_json = response.content_type == "application/json"
            body = await response.json() if is_json else await response.text(errors="replace")
            trace.error = f"status {response.status}: {error_of(body)[1]}"
            return
        async for line in response.content:
            if not line.startswith(b"data:") or line[5:].strip() in (b"", b"[DONE]"):
                continue
            event = json.loads(line[5:])
            if event.get("error"):
                trace.error = error_of(event)[1]
                return
            for choice in (event.get("choices") or ())[:1]:
                delta = choice.get("delta") or {}
                has_output = choice.get("text") or any(map(delta.get, _OUTPUT_FIELDS))
                finished |= bool(choice.get("finish_reason"))
                if has_output or (finished and not trace.arrivals):
                    trace.arrivals.append(time.perf_counter())
            if usage := event.get("usage"):
                trace.tokens = int(usage["completion_tokens"])
                trace.prompt_tokens = int(usage["prompt_tokens"])
    trace.ended = time.perf_counter()
    if not finished:
        trace.error = "the stream ended with no finish_reason"
    elif not trace.tokens:
        trace.error = "the stream gave no usage, so its tokens cannot be counted"
