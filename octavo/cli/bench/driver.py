"""Sends a load, and notes when each piece of each answer comes."""

import asyncio
import json
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from octavo.cli.bench.workloads import TEMPERATURE, TOP_P, Job, Load
from octavo.cli.http_client import Server, error_of
from octavo.errors import one_line

_SILENCE_SECONDS = 1800
_SAID = "content", "reasoning_content", "reasoning", "tool_calls"


@dataclass
class Trace:
    """One request: when it was sent, and when each piece of its answer came."""

    job: Job
    sent: float
    arrivals: list[float] = field(default_factory=list)
    tokens: int = 0
    prompt_tokens: int = 0
    ended: float = 0.0
    error: str | None = None


@dataclass(frozen=True)
class Target:
    server: Server
    fields: Mapping[str, Any]  # for every body. None takes one out
    chat: bool = False

    def body(self, job: Job) -> dict[str, Any]:
        messages = [{"role": "user", "content": job.text}]
        body = {
            **({"messages": messages} if self.chat else {"prompt": job.text}),
            "max_tokens": job.max_tokens,
            "temperature": TEMPERATURE,
            "top_p": TOP_P,
            "ignore_eos": True,
            "stream_options": {"include_usage": True},
            **self.fields,
            "stream": True,
        }
        return {name: value for name, value in body.items() if value is not None}


async def drive(
    target: Target, load: Load, ended: Callable[[], None] = lambda: None
) -> list[Trace]:
    jobs, traces, start = iter(load.jobs), [], time.perf_counter()

    async def stream(session: aiohttp.ClientSession) -> None:
        for job in jobs:
            await asyncio.sleep(start + job.due - time.perf_counter())
            traces.append(trace := Trace(job, time.perf_counter()))
            try:
                await _ask(session, target, trace)
            except (aiohttp.ClientError, TimeoutError) as error:
                trace.error = one_line(error)
            except (ValueError, LookupError, TypeError, AttributeError) as error:
                trace.error = f"the answer is not in OpenAI's form: {one_line(error)}"
            ended()

    # Some servers close an idle connection just as it is reused.
    async with target.server.session(reuse=False) as session:
        await asyncio.gather(*(stream(session) for _ in range(load.streams)))
    return traces


async def _ask(session: aiohttp.ClientSession, target: Target, trace: Trace) -> None:
    url = target.server.url("/v1/chat/completions" if target.chat else "/v1/completions")
    timeout = aiohttp.ClientTimeout(sock_connect=30, sock_read=_SILENCE_SECONDS)
    finished = False
    async with session.post(url, json=target.body(trace.job), timeout=timeout) as response:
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
                said = choice.get("text") or any(map((choice.get("delta") or {}).get, _SAID))
                finished |= bool(choice.get("finish_reason"))
                if said or (finished and not trace.arrivals):
                    trace.arrivals.append(time.perf_counter())
            if usage := event.get("usage"):
                trace.tokens = int(usage["completion_tokens"])
                trace.prompt_tokens = int(usage["prompt_tokens"])
    trace.ended = time.perf_counter()
    if not finished:
        trace.error = "the stream ended with no finish_reason"
    elif not trace.tokens:
        trace.error = "the stream gave no usage, so its tokens cannot be counted"
