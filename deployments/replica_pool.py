"""A caller's view of one pool of generators: who runs, how loaded, and where each request went."""

import asyncio
import collections
import contextlib
import time
import uuid
from array import array
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import xxhash
from ray.serve.exceptions import DeploymentUnavailableError
from ray.serve.request_router import RequestRouter, RunningReplica

from deployments.actors.routing_table import SharedMemory
from octavo.config.settings import PoolPlan
from octavo.engine.types import Ack, Output, Request
from octavo.errors import OverloadedError, RequestError, UnavailableError, one_line
from octavo.routing.policies import OwnMemory, Policy

ROUTERS: dict[str, RequestRouter] = {}  # this process's, by the name of their deployment

_UNREACHED_SECONDS = 3  # of Serve's tries at the chosen replica, before another is chosen
_SHUNNED_SECONDS = 30  # about as long as Ray takes to notice a lost node
_UNPLACED_SECONDS, _LOOK_SECONDS = 10, 0.2
_RECEIPT_SECONDS, _ABORT_SECONDS, _PROBE_SECONDS = 30, 5, 20


@dataclass(frozen=True)
class PoolLink:
    name: str  # of the deployment
    plan: PoolPlan
    handle: Any


class Seat:
    """An argument of a call, for the router in the caller's process. It travels on as None."""

    def __init__(self, replica: str | None) -> None:
        self.replica = replica
        self.routed = False  # whether the call has been handed to a replica

    async def choose(self) -> str | None:
        return self.replica

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


class Pool:
    """Calls to it must come from an empty context: Serve tells them apart by the request's id."""

    def __init__(self, link: PoolLink) -> None:
        self.name, self.role = link.name, link.plan.role
        # gRPC costs half of what Ray's actor transport does, and only this option selects it.
        self.handle = link.handle.options(_by_reference=False)
        self._generate = self.handle.options(method_name="generate", stream=True)
        self._prefill = self.handle.options(method_name="prefill", _by_reference=True)
        memory = SharedMemory(link.name) if link.plan.shares_tables else OwnMemory(1)
        self._policy = Policy(link.plan.policy, memory, self._load)
        self._caller = uuid.uuid4().hex
        self._running: dict[str, RunningReplica] = {}
        self._replica_of: dict[str, str] = {}  # each request that is not known to have ended
        self._own: collections.Counter[str] = collections.Counter()
        self._shunned: dict[str, float] = {}

    def running(self) -> list[str]:
        """In the order that `x-smg-target-worker` counts in."""
        replicas = ROUTERS[self.name].curr_replicas if self.name in ROUTERS else {}
        self._running = {key.unique_id: replica for key, replica in replicas.items()}
        return sorted(self._running)

    async def generate(
        self, wanted: dict[str, str], requests: list[Request]
    ) -> AsyncGenerator[Ack | list[Output], None]:
        marks = wanted | {"fingerprint": requests[0].fingerprint}
        limit, clock = asyncio.timeout(None), asyncio.get_running_loop().time
        seat = _Choice(self, requests, marks, lambda: limit.reschedule(clock() + _RECEIPT_SECONDS))
        messages, admitted = None, False
        try:
            async with limit:
                messages = self._generate.remote(self._caller, wanted, requests, seat=seat)
                ack: Ack = await anext(messages)
            admitted, replica = ack.refusal is None, str(seat.replica)
            if not admitted:
                self.release(seat.ids)
            yield replace(ack, replica=replica)
            async for outputs in messages:
                self.release(output.id for output in outputs if output.finish_reason)
                self.place((o.id for o in outputs if not o.finish_reason), replica)
                yield outputs
        except BaseException as error:
            if not isinstance(error, GeneratorExit):
                self.shun(seat.replica)
            if messages is not None:
                messages.cancel()
            raise
        finally:
            if not admitted:
                self.release(seat.ids)

    async def prefill(self, wanted: dict[str, str], request: Request) -> Output | RequestError:
        """The parcel comes through Ray's object store, which only the actor transport uses."""
        seat = _Choice(self, [request], wanted)

        def check() -> None:
            # Serve says that a pool has failed or is gone only as a call is made.
            if not (seat.routed or self.running()):
                raise OverloadedError("no prefill replica is up")

        response = self._prefill.remote(self._caller, wanted, request, seat=seat)
        try:
            outcome: Output | RequestError = await _watched(response, _UNPLACED_SECONDS, check)
        except RequestError as error:
            return error
        except DeploymentUnavailableError as error:
            return UnavailableError(one_line(error))
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise ConnectionError("the replica cancelled the call") from None
        except Exception:
            self.shun(seat.replica)
            raise
        finally:
            self.release(seat.ids)
        return outcome

    async def abort(self, ids: list[str]) -> None:
        """No call reaches a replica that is draining."""
        at, running = collections.defaultdict(list), self.running()
        for key in ids:
            if (replica := self._replica_of.get(key)) in running:
                at[replica].append(key)
        self.release(ids)
        await asyncio.gather(*(self.ask(name, _ABORT_SECONDS, "abort", at[name]) for name in at))

    async def probe(self) -> dict[str, str | None]:
        """Each running replica, and why it generates no token."""

        async def one(name: str) -> str | None:
            try:
                fault: str | None = await self.ask(name, _PROBE_SECONDS, "probe")
            except Exception as error:
                return one_line(error)
            return fault

        names = self.running()
        return dict(zip(names, await asyncio.gather(*map(one, names)), strict=True))

    async def choose(self, request: Request, wanted: Mapping[str, str | None]) -> str | None:
        """If no replica suits, any gets the request, and refuses it."""
        now, running = time.monotonic(), self.running()
        self._shunned = {name: until for name, until in self._shunned.items() if until > now}
        marks = {(key, value) for key, value in wanted.items() if value}
        suited = [n for n in running if marks <= self._running[n].replica_metadata.items()]
        usable = [name for name in suited if name not in self._shunned] or suited or running
        if not usable:
            return None
        return await self._policy.choose(running, usable, request.route, lambda: cached_as(request))

    def place(self, ids: Iterable[str], replica: str) -> None:
        for key in ids:
            if key not in self._replica_of:
                self._replica_of[key] = replica
                self._own[replica] += 1

    def release(self, ids: Iterable[str]) -> None:
        for key in ids:
            if replica := self._replica_of.pop(key, None):
                self._own[replica] -= 1
                if not self._own[replica]:
                    del self._own[replica]

    def shun(self, replica: str | None) -> None:
        if replica:
            self._shunned[replica] = time.monotonic() + _SHUNNED_SECONDS

    def _load(self, name: str) -> int:
        """Our own requests as they stand, and the others' as the replica last counted them."""
        stats = self._running[name].routing_stats if name in self._running else {}
        own = self._own[name]
        counted = stats["most"] if stats.get("caller") == self._caller else own
        return own + max(0, int(stats.get("requests", 0) - counted))

    async def ask(self, replica: str, seconds: float, method: str, *arguments: Any) -> Any:
        deadline = time.monotonic() + seconds

        def check() -> None:
            if replica not in self.running():  # the call would hold one of few routing tasks
                raise ConnectionError("the replica is gone")
            if time.monotonic() > deadline:
                raise TimeoutError(f"no answer in {seconds} s")

        response = getattr(self.handle, method).remote(*arguments, seat=Seat(replica))
        return await _watched(response, _LOOK_SECONDS, check)


async def _watched(response: Any, period: float, check: Callable[[], None]) -> Any:
    """A call's answer, unless `check` raises first. A call that is given up is cancelled."""
    answer = asyncio.ensure_future(response)
    try:
        while not (await asyncio.wait([answer], timeout=period))[0]:
            check()
        return answer.result()
    finally:
        if answer.cancel():
            response.cancel()


class _Choice(Seat):
    """Serve asks again for as long as the replica does not answer, as a busy one may not."""

    def __init__(
        self,
        pool: Pool,
        requests: list[Request],
        wanted: Mapping[str, str | None],
        on_choice: Callable[[], None] = lambda: None,
    ) -> None:
        super().__init__(None)
        self.ids = [request.id for request in requests]
        self._pool, self._request, self._wanted = pool, requests[0], wanted
        self._on_choice, self._chosen_at = on_choice, 0.0

    async def choose(self) -> str | None:
        pool, recent = self._pool, time.monotonic() - self._chosen_at < _UNREACHED_SECONDS
        if not (recent and self.replica in pool.running()):
            pool.shun(self.replica)
            pool.release(self.ids)
            self.replica = await pool.choose(self._request, self._wanted)
            self._chosen_at = time.monotonic()
            if self.replica:
                pool.place(self.ids, self.replica)
                with contextlib.suppress(RuntimeError):  # its caller has left
                    self._on_choice()
        return self.replica


def load_report(requests_of: Mapping[str, int]) -> dict[str, Any]:
    """A replica's side of `_load`. Every caller gets it, so it names only the largest of them."""
    caller = max(requests_of, key=requests_of.__getitem__, default="")
    return {
        "requests": sum(requests_of.values()),
        "caller": caller,
        "most": requests_of.get(caller),
    }


def cached_as(request: Request) -> bytes:
    """The bytes whose prefixes `cache_aware` routing compares.

    As in the engine's cache, requests with different adapters or cache salts share no prefix.
    """
    scope = request.adapter, request.cache_salt
    salt = xxhash.xxh3_64_digest(repr(scope).encode()) if any(scope) else b""
    try:
        return salt + array("i", request.prompt).tobytes()
    except OverflowError:  # the engine will refuse it
        return b""
