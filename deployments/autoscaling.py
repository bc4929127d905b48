"""How many generators to run. Serve sees one call for a whole carrier, so the engines count."""

import math
from typing import Any

from ray.serve.config import AutoscalingContext


def by_engine_load(context: AutoscalingContext) -> tuple[int, dict[str, Any]]:
    reported = (context.aggregated_metrics or {}).get("requests", {})
    requests = sum(reported.values()) + (context.total_queued_requests or 0)
    config: Any = context.config
    return math.ceil(requests / config.target_ongoing_requests), {}
