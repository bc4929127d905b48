"""The application with generators whose model is a timer, at the pace of a busy GPU.

They have the real RPC port, `serve.batch` and output streams, but no engine. Sixteen of them then
leave a small machine's cores to the front end.
"""

import asyncio
import collections
import contextlib
import itertools
import os
import random
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ray import serve

from deployments import app
from deployments.generator import Generator
from deployments.handles.methods import ABORT, GENERATE
from deployments.rpc_replica import RpcReplica
from octavo.config.settings import Settings
from octavo.engine.config import EngineConfig
from octavo.engine.types import Output, Request
from octavo.replica.output_streams import OutputStreams
from octavo.tasks import detach
from tests.support.cluster import Cluster, cluster
from tests.support.waiting import until

GPU_TOKENS, GPU_STREAMS = 10_000, 128  # assumed of a busy GPU: tokens a second, and streams
_STEP_SECONDS = GPU_STREAMS / GPU_TOKENS
# With this variable at N, a timer sends each interval's tokens in N messages, like N generators.
SPLIT_VARIABLE = "OCTAVO_TIMER_SPLIT"
_WORD_IDS = range(300, 20_000)


class _Timer:
    """Gives each request a token a step, and sends them as `EngineLoop` does.

    That is once an `interval`, except that a request's first and last tokens go at once.
    """

    def __init__(self, deliver: Callable[[list[Output]], None], interval: float) -> None:
        self._deliver, self._interval, self._loop = deliver, interval, asyncio.get_running_loop()
        self._running: dict[str, tuple[float, int]] = {}  # its last token's time, and tokens left
        detach(self._send_each_interval())

    def submit(self, calls: list[list[Request]]) -> list[None]:
        for request in (request for requests in calls for request in requests):
            self._running[request.id] = self._loop.time(), request.sampling.max_tokens
            self._loop.call_later(_STEP_SECONDS, self._send, request.id, 1)
            self._loop.call_later(
                _STEP_SECONDS * request.sampling.max_tokens, self._end, request.id
            )
        return [None] * len(calls)

    def abort(self, ids: Iterable[str]) -> None:
        self._deliver(
            [Output(name, [], 0, "abort") for name in ids if self._running.pop(name, None)]
        )

    def _take(self, name: str, count: int) -> Output:
        at, left = self._running.pop(name)
        if count < left:
            self._running[name] = at + count * _STEP_SECONDS, left - count
        return Output(
            name, random.choices(_WORD_IDS, k=count), 0, None if count < left else "length"
        )

    def _send(self, name: str, count: int) -> None:
        if name in self._running:
            self._deliver([self._take(name, count)])

    def _end(self, name: str) -> None:
        self._send(name, self._running.get(name, (0, 0))[1])

    async def _send_each_interval(self) -> None:
        split, start = int(os.environ[SPLIT_VARIABLE]), self._loop.time()
        for turn in itertools.count():
            await asyncio.sleep(start + turn * self._interval / split - self._loop.time())
            now = self._loop.time()
            due = {
                name: min(int((now - at) / _STEP_SECONDS), left - 1)
                for name, (at, left) in self._running.items()
                if (hash(name) + turn) % split == 0
            }
            self._deliver([self._take(name, count) for name, count in due.items() if count > 0])


class TimerGenerator(Generator):
    """The generator deployment, with a `_Timer` in place of its engine."""

    async def __init__(  # type: ignore[misc]
        self, config: EngineConfig, settings: Settings, vocabulary: str, *unused: Any
    ) -> None:
        RpcReplica.__init__(self)
        self.metadata = {"name": settings.name, "vocabulary": vocabulary, "fingerprint": "timer"}
        self._admit, self._batch_wait = self.admit, 0
        self._prefills = collections.Counter()
        timer = _Timer(lambda outputs: streams.deliver(outputs), settings.stream_interval_ms / 1e3)
        streams = OutputStreams(lambda each: asyncio.sleep(0, each), self._enqueue, timer.abort)
        idle = types.SimpleNamespace(idle=True, fault=lambda: None)
        parts: Any = types.SimpleNamespace(output_streams=streams, intake=timer, loop=idle)
        self._replica, self._workers = parts, []
        self.rpc.streaming(GENERATE, self._generate)
        self.rpc.unary(ABORT, self._abort)

    record_autoscaling_stats = RpcReplica.record_autoscaling_stats


def build(args: dict[str, Any]) -> serve.Application:
    vars(app)["Generator"] = TimerGenerator
    return app.build(args)


@contextlib.contextmanager
def timer_cluster(
    generators: int, split: int = 1, head_places: int = 16, **args: Any
) -> Iterator[Cluster]:
    """Runs this application on a test cluster, with all its generators on one worker node."""
    variables = {SPLIT_VARIABLE: str(split)}
    with cluster(1, gpus=generators, variables=variables, head_places=head_places) as nodes:
        nodes.deploy(f"{__name__}:build", min_replicas=generators, **args)
        until(nodes.settled)
        yield nodes
