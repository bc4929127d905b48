"""What an engine feels, for the autoscaler. Each figure is in replicas: 1 is one's fair share."""

from collections.abc import Sequence

from octavo.engine.types import EngineStats, Request, RuntimeInfo

KINDS = "requests", "waiting_tokens", "kv"
_KV_SHARE = 0.8  # of the pool
_WAITING_STEPS = 8
_TRACE = 0.01


class AutoscalingMetrics:
    def __init__(self, runtime: RuntimeInfo, fair_requests: int, step_tokens: int) -> None:
        self._runtime, self._fair_requests = runtime, fair_requests
        self._fair_tokens = _WAITING_STEPS * step_tokens
        self._admitted = 0

    def __call__(self, stats: EngineStats, away: Sequence[Request] = ()) -> dict[str, float]:
        """Those `away` wait for the prefill pool, which more of this pool would not speed up."""
        waiting = max(0, stats.waiting_tokens - sum(len(request.prompt) for request in away))
        blocks = stats.used_blocks + waiting / self._runtime.block_size
        requests = (stats.running + stats.waiting - len(away)) / self._fair_requests
        # Short requests may all come and go between two looks.
        in_use, self._admitted = bool(away) or stats.admitted > self._admitted, stats.admitted
        return {
            "requests": max(requests, _TRACE * in_use),
            "waiting_tokens": (waiting + stats.uncomputed_tokens) / self._fair_tokens,
            "kv": blocks / (_KV_SHARE * self._runtime.num_blocks),
        }
