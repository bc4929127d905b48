"""Autoscaling: the load that each replica reports, and the policy that acts on it.

Serve's default signal is the number of ongoing calls, but it does not see RPC calls. So a generator
measures its engine with `AutoscalingMetrics`, the ingress, tokenizer and detokenizer measure their
`CpuLoad`, and `by_reported_load` adds the figures up.
"""

import math
import time
from collections.abc import Sequence
from typing import Any

from ray.serve.config import AutoscalingContext

from octavo.config.settings import Settings
from octavo.config.types import ReplicaRange
from octavo.engine.types import EngineStats, Request, RuntimeInfo

_TARGET_KV_USAGE = 0.8  # the share of the KV cache that a fully loaded replica uses
_TARGET_WAITING_STEPS = 8  # steps' worth of prompt tokens waiting at a fully loaded replica
_MIN_LOAD_IN_USE = 0.01  # above zero, so that a replica in use is not scaled away
# The share of a core that a fully loaded ingress, tokenizer or detokenizer uses. An event loop on a
# busy node may get little more than this, however much work waits for it.
_TARGET_CPU = 0.5


class CpuLoad:
    """Measures this process's CPU time since the last call, as a share of one replica's target."""

    def __init__(self) -> None:
        self._cpu, self._clock = time.process_time(), time.monotonic()

    def __call__(self) -> dict[str, float]:
        cpu, clock = time.process_time(), time.monotonic()
        share = (cpu - self._cpu) / max(clock - self._clock, 0.1)  # two calls may come at once
        self._cpu, self._clock = cpu, clock
        return {"cpu": share / _TARGET_CPU}


class AutoscalingMetrics:
    """Measures one engine's load in three ways: requests, waiting prompt tokens and KV blocks.

    Each figure is in replicas: 1 means the load that one replica should carry.
    """

    def __init__(self, runtime: RuntimeInfo, target_requests: int, step_tokens: int) -> None:
        self._runtime, self._target_requests = runtime, target_requests
        self._target_tokens = _TARGET_WAITING_STEPS * step_tokens
        self._admitted = 0

    def __call__(self, stats: EngineStats, in_prefill: Sequence[Request] = ()) -> dict[str, float]:
        """Returns the three figures.

        The requests `in_prefill` are left out. They wait for the prefill pool, which more replicas
        of this pool would not speed up.
        """
        waiting = max(0, stats.waiting_tokens - sum(len(request.prompt) for request in in_prefill))
        blocks = stats.used_blocks + waiting / self._runtime.block_size
        requests = (stats.running + stats.waiting - len(in_prefill)) / self._target_requests
        # Short requests may all come and go between two samples.
        floor = _MIN_LOAD_IN_USE if in_prefill or stats.admitted > self._admitted else 0.0
        self._admitted = stats.admitted
        return {
            "requests": max(requests, floor),
            "waiting_tokens": (waiting + stats.uncomputed_tokens) / self._target_tokens,
            "kv": blocks / (_TARGET_KV_USAGE * self._runtime.num_blocks),
        }


def by_reported_load(context: AutoscalingContext) -> tuple[int, dict[str, Any]]:
    """Returns how many replicas a deployment needs: enough for the largest of its loads.

    This is a Serve autoscaling policy. It runs in the controller, which applies the delays and the
    bounds to its answer.
    """
    reported: Any = context.aggregated_metrics or {}
    loads = [sum(by_replica.values()) for by_replica in reported.values()]
    config: Any = context.config
    # Calls queued in Serve count only while no replica reports, to scale up from zero. Later they
    # just pass through the queue, and counting the polls for events would keep an idle replica up.
    if not (context.running_replicas and reported):
        loads.append((context.total_queued_requests or 0) / config.target_ongoing_requests)
    return math.ceil(max(loads)), {}


def autoscaling_config(settings: Settings, replicas: ReplicaRange, target: float) -> dict[str, Any]:
    """Returns Serve's autoscaling options for a deployment with `target` requests a replica."""
    window = min(max(settings.upscale_delay_s, 1.5), 30)  # seconds
    return {
        "min_replicas": replicas.min,
        "max_replicas": replicas.max,
        "target_ongoing_requests": target,
        "upscale_delay_s": settings.upscale_delay_s,
        "downscale_delay_s": settings.downscale_delay_s,
        "look_back_period_s": window,
        "metrics_interval_s": window / 3,
    }
