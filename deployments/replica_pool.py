"""Calls to one pool of generators: which replicas run, and which of them gets each request.

The caller picks the replica itself, so it always knows where a request runs. Requests and aborts go
by RPC. Any other call passes a `ReplicaSelector`, which Serve's router (request_router.py) follows.
"""

import asyncio
import collections
import contextlib
import time
import uuid
from collections.abc import AsyncGenerator, Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ray.serve.exceptions import DeploymentUnavailableError

from deployments.actors.routing_table import SharedRoutingTable
from deployments.handles.call import call_handle
from deployments.handles.methods import ABORT, GENERATE, Submission
from deployments.ray_compat import caller_is_cancelled, with_transport
from deployments.replica_set import ReplicaSet
from octavo.config.model_version import ModelVersion
from octavo.config.settings import PoolPlan
from octavo.engine.types import Ack, Output, Request
from octavo.errors import OverloadedError, RequestError, UnavailableError, one_line
from octavo.routing.load_tracker import LoadTracker
from octavo.routing.policies import LocalRoutingTable, Policy
from octavo.routing.routing_table import routing_bytes
from octavo.rpc.client import Client
from octavo.rpc.codec import differences

_RESELECT_SECONDS = 3  # how long Serve may try the chosen replica before another is chosen
_CIRCUIT_OPEN_SECONDS = 30  # about as long as Ray takes to notice a lost node
# How often a waiting call checks that it still has somewhere to go.
_PREFILL_CHECK_SECONDS, _CALL_CHECK_SECONDS = 10, 0.2
_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 1.0  # seconds between tries to reach a replica


@dataclass(frozen=True)
class PoolHandle:
    """What the graph passes to a caller of a pool: its deployment's name, plan and Serve handle."""

    name: str
    plan: PoolPlan
    handle: Any


class ReplicaSelector:
    """Tells Serve's router which replica gets a call. This one always names the same replica.

    It is passed as the call's `selector` argument. Only the router in the caller's process reads
    it, so it is pickled as None.
    """

    def __init__(self, replica: str | None) -> None:
        self.replica = replica
        self.routed = False  # whether the call has been handed to a replica

    async def choose(self) -> str | None:
        return self.replica

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


class ReplicaPool:
    """One caller's client for a pool of generators, with load balancing and a circuit breaker.

    Start concurrent calls with `octavo.tasks.detach`, since Serve tells calls apart by the id of
    the HTTP request in whose context they are made.
    """

    def __init__(self, pool: PoolHandle) -> None:
        self.name, self.role = pool.name, pool.plan.role
        self.handle = with_transport(pool.handle)
        self.replicas = ReplicaSet(self.handle)
        # A KV payload comes back through the object store.
        self._prefill = with_transport(self.handle, grpc=False, method_name="prefill")
        table = SharedRoutingTable(pool.name) if pool.plan.shares_tables else LocalRoutingTable(1)
        self._policy = Policy(pool.plan.policy, table, self._load)
        self._caller = uuid.uuid4().hex
        self.requests = LoadTracker(self._caller)
        self._open_circuits: dict[str, float] = {}  # when each closes again, by replica

    def running(self) -> list[str]:
        """Returns the running replicas' ids, sorted. `x-smg-target-worker` indexes this list."""
        return self.replicas.running()

    async def generate(
        self, required: dict[str, str], requests: list[Request], version: ModelVersion | None = None
    ) -> AsyncGenerator[Ack | list[Output], None]:
        """Sends requests to one replica that has the `required` metadata, however long none runs.

        Yields the ack and then, if this call became the output stream, batches of outputs.
        """
        unadmitted, replica, call = [request.id for request in requests], None, None
        try:
            started_as = (requests[0].fingerprint or "").partition("/")[0]
            replica, client = await self._reach(requests, required | {"fingerprint": started_as})
            submission = Submission(self._caller, required, differences(requests), version)
            call = client.open(GENERATE, submission)
            async for message in call:
                if not isinstance(message, Ack):
                    self.requests.update(message, replica)
                    yield message
                    continue
                if message.refusal:
                    self.requests.remove(unadmitted)
                if version and isinstance(message.refusal, UnavailableError):
                    self.open_circuit(replica)  # it may be unable to load that version
                unadmitted = []
                yield replace(message, replica=replica)
        except ConnectionError:
            self.open_circuit(replica)
            raise
        finally:
            self.requests.remove(unadmitted)
            if call:
                call.close()

    async def prefill(
        self, required: dict[str, str], version: ModelVersion, request: Request
    ) -> Output | RequestError:
        """Has a replica compute a prompt's KV blocks.

        A refusal is returned as a `RequestError`. If the replica is lost, this raises.
        """
        selector = _PolicySelector(self, request, required)

        def check() -> None:
            # Serve says that a pool has failed or is gone only as a call is made.
            if not (selector.routed or self.running()):
                raise OverloadedError("no prefill replica is up")

        response = self._prefill.remote(self._caller, required, version, request, selector=selector)
        try:
            result: Output | RequestError = await _wait(response, _PREFILL_CHECK_SECONDS, check)
        except RequestError as error:
            return error
        except DeploymentUnavailableError as error:
            return UnavailableError(one_line(error))
        except asyncio.CancelledError:
            if caller_is_cancelled():
                raise
            raise ConnectionError("the replica cancelled the call") from None
        except Exception:
            self.open_circuit(selector.replica)
            raise
        finally:
            self.requests.remove(selector.ids)
        return result

    def abort(self, ids: list[str]) -> None:
        """Tells the requests' replicas to abort them, and waits for no answer."""
        by_replica = collections.defaultdict(list)
        for request_id in ids:
            by_replica[self.requests.replica_of.get(request_id, "")].append(request_id)
        self.requests.remove(ids)
        for replica, own in by_replica.items():
            if (client := self.replicas.clients.get(replica)) and client.open_calls:
                client.open(ABORT, own)

    async def choose(self, request: Request, required: Mapping[str, str | None]) -> str | None:
        """Picks a replica by the routing policy, or returns None if none runs.

        It prefers those with the `required` metadata, and among them those whose circuit breaker
        has not tripped. If none has the metadata, any replica gets the request, and refuses it.
        """
        now, running = time.monotonic(), self.running()
        self._open_circuits = {name: end for name, end in self._open_circuits.items() if end > now}
        entries = {key: value for key, value in required.items() if value}.items()
        suited = [n for n in running if entries <= self.replicas.metadata[n].items()]
        usable = [name for name in suited if name not in self._open_circuits] or suited or running
        if not usable:
            return None
        return await self._policy.choose(
            running, usable, request.route, lambda: routing_bytes(request)
        )

    def open_circuit(self, replica: str | None) -> None:
        """Trips the circuit breaker: for a while, the replica is chosen only as a last resort."""
        if replica:
            self._open_circuits[replica] = time.monotonic() + _CIRCUIT_OPEN_SECONDS

    async def call(self, replica: str, seconds: float, method: str, *arguments: Any) -> Any:
        """Calls a method of one replica. Raises if that leaves the pool or takes over `seconds`."""
        deadline = time.monotonic() + seconds

        def check() -> None:
            if replica not in self.running():  # the call would hold one of Serve's few router tasks
                raise ConnectionError("the replica is gone")
            if time.monotonic() > deadline:
                raise TimeoutError(f"no answer in {seconds} s")

        selector = ReplicaSelector(replica)
        response = getattr(self.handle, method).remote(*arguments, selector=selector)
        return await _wait(response, _CALL_CHECK_SECONDS, check)

    async def call_each(
        self, seconds: float, method: str, *arguments: Any
    ) -> list[tuple[str, Any]]:
        """Calls every running replica. Returns each one's id with its answer or its exception."""
        names = self.running()
        calls = (self.call(name, seconds, method, *arguments) for name in names)
        return list(zip(names, await asyncio.gather(*calls, return_exceptions=True), strict=True))

    async def _reach(
        self, requests: list[Request], required: Mapping[str, str | None]
    ) -> tuple[str, Client]:
        """Chooses replicas until one answers. The requests then count towards its load."""
        ids, pause = [request.id for request in requests], _FIRST_PAUSE
        while True:
            if not self.running():
                await self.wake()
            if replica := await self.choose(requests[0], required):
                self.requests.add(ids, replica)
                if (client := self.replicas.clients.get(replica)) and await client.reachable():
                    return replica, client
                self.requests.remove(ids)
                self.open_circuit(replica)
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    async def wake(self) -> None:
        """Waits for a replica to run. A call that waits in Serve scales the pool up from zero.

        Raises `DeploymentUnavailableError` if the pool has failed to start.
        """
        with contextlib.suppress(ConnectionError):  # it ran, and was lost
            await call_handle(self.handle.ping)

    def _load(self, name: str) -> int:
        return self.requests.load(name, self.replicas.routing_stats(name))


async def _wait(response: Any, period: float, check: Callable[[], None]) -> Any:
    """Waits for a call's answer. Runs `check` each `period`, and cancels the call if it raises."""
    answer = asyncio.ensure_future(response)
    try:
        while not (await asyncio.wait([answer], timeout=period))[0]:
            check()
        return answer.result()
    finally:
        if answer.cancel():
            response.cancel()


class _PolicySelector(ReplicaSelector):
    """Chooses a replica by the pool's policy, and another if the first stays out of reach.

    Serve asks again and again while the chosen replica does not answer, as a busy one may not. So
    a choice stands for `_RESELECT_SECONDS`.
    """

    def __init__(self, pool: ReplicaPool, request: Request, required: dict[str, str]) -> None:
        super().__init__(None)
        self.ids, self._chosen_at = [request.id], 0.0
        self._pool, self._request, self._required = pool, request, required

    async def choose(self) -> str | None:
        pool, recent = self._pool, time.monotonic() - self._chosen_at < _RESELECT_SECONDS
        if not (recent and self.replica in pool.running()):
            pool.open_circuit(self.replica)
            pool.requests.remove(self.ids)
            self.replica = await pool.choose(self._request, self._required)
            self._chosen_at = time.monotonic()
            if self.replica:
                pool.requests.add(self.ids, self.replica)
        return self.replica
