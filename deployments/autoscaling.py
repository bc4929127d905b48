"""How many generators to run. Serve sees one call for a whole carrier, so the engines count."""

import math
from typing import Any

from ray.serve.config import AutoscalingContext

from octavo.replica.autoscaling_metrics import KINDS


def by_engine_load(context: AutoscalingContext) -> tuple[int, dict[str, Any]]:
    """Enough for whichever kind of pressure asks for most."""
    reported: Any = context.aggregated_metrics or {}
    needs = {kind: sum(reported.get(kind, {}).values()) for kind in KINDS}
    config: Any = context.config
    # Once a generator runs, calls only pass through the queue, and a watcher's would keep it up.
    if not (context.running_replicas and reported):
        needs["requests"] += (context.total_queued_requests or 0) / config.target_ongoing_requests
    return math.ceil(max(needs.values())), {}
