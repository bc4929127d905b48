"""Serve's request router for every deployment that has an RPC port.

Serve pickles this module by value, so its globals are not those of the process that runs it. That
is why `ROUTERS` lives in replica_set.py, and is imported late.
"""

from typing import Any

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica


class SelectorRouter(RequestRouter):
    """Sends each call to the replica that its `selector` argument chooses, or else to any."""

    def __init__(self, deployment_id: Any, *arguments: Any, **options: Any) -> None:
        super().__init__(deployment_id, *arguments, **options)
        self._deployment = deployment_id

    def initialize_state(self, **options: Any) -> None:
        """Registers this router, from which a `ReplicaSet` learns which replicas run."""
        from deployments.replica_set import ROUTERS

        ROUTERS[self._deployment] = self
        if options.get("is_ingress"):
            from deployments.proxy.forwarding import forward_requests_for

            forward_requests_for(self._deployment)

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        if pending_request is None:
            return [candidate_replicas]
        # Otherwise, given no candidate, Serve asks again without a pause and blocks the event loop.
        pending_request.routing_context.should_backoff = True
        if (selector := pending_request.kwargs.get("selector")) is None:
            return [candidate_replicas]
        name = await selector.choose()
        return [[r for r in self.curr_replicas.values() if r.replica_id.unique_id == name]]

    def on_request_routed(self, pending_request: PendingRequest, *where: Any, **named: Any) -> None:
        if selector := pending_request.kwargs.get("selector"):
            selector.routed = True
