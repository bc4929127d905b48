"""Serve's request router for every pool of generators. The caller's seat makes the choice.

Serve pickles this module by value, so it keeps no state of its own.
"""

from typing import Any

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica


class SeatRouter(RequestRouter):
    def initialize_state(self, **options: Any) -> None:
        from deployments.replica_pool import ROUTERS

        ROUTERS[options["pool"]] = self

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        if pending_request is None:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True  # or Serve retries without a pause
        if (seat := pending_request.kwargs.get("seat")) is None:
            return [candidate_replicas]
        name = await seat.choose()
        return [[r for r in self.curr_replicas.values() if r.replica_id.unique_id == name]]

    def on_request_routed(self, pending_request: PendingRequest, *where: Any, **named: Any) -> None:
        if seat := pending_request.kwargs.get("seat"):
            seat.routed = True
