"""The routes that say what is served, and how it is doing."""

import dataclasses
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any, Literal

from fastapi import FastAPI
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import GaugeMetricFamily
from starlette.responses import JSONResponse, Response

import octavo
from octavo.api.pipeline import Pipeline
from octavo.engine.messages import Runtime, Stats
from octavo.served import ServedModel
from octavo.settings import Settings


@dataclasses.dataclass(frozen=True)
class Health:
    status: Literal["ok", "loading", "failed"]
    runtime: Runtime | None = None  # None until a generator has run
    generators: tuple[tuple[Runtime, Stats], ...] = ()


def add(
    app: FastAPI,
    pipeline: Pipeline,
    model: ServedModel,
    settings: Settings,
    probe: Callable[[], Awaitable[Health]],
) -> None:
    started = time.time()
    entry = {
        "id": model.name,
        "object": "model",
        "created": int(started),
        "owned_by": "octavo",
        "max_model_len": model.context_length,
        "quantization": settings.quantization,
        # Anthropic's clients ask at the same path.
        "type": "model",
        "display_name": model.name,
        "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(started)),
    }

    @app.get("/")
    async def root() -> Response:
        found = (await probe()).status
        return JSONResponse({"model": model.name, "version": octavo.__version__, "status": found})

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [entry], "has_more": False})

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        return JSONResponse(entry) if name else await models()

    @app.get("/health")
    async def health() -> Response:
        found = await probe()
        allocated = sum(stats.cuda_allocated_bytes for _, stats in found.generators)
        report = {
            "status": found.status,
            "model": model.name,
            "uptime_seconds": round(time.time() - started, 3),
            "requests_served": pipeline.served,
            "max_batch_size": settings.max_batch_size,
            "batch_wait_ms": settings.batch_wait_ms,
            "cuda_allocated_gib": round(allocated / 2**30, 3),
            "runtime": found.runtime and dataclasses.asdict(found.runtime),
        }
        return JSONResponse(report, 200 if found.status == "ok" else 503)

    @app.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        gauges: Any = _Gauges(await probe(), {"model_name": model.name})
        return Response(generate_latest(gauges), media_type=CONTENT_TYPE_PLAIN_0_0_4)


@dataclasses.dataclass(frozen=True)
class _Gauges:
    """Over all generators, under the names that gateways route by."""

    health: Health
    labels: Mapping[str, str]

    def collect(self) -> Iterator[GaugeMetricFamily]:
        stats = [stats for _, stats in self.health.generators]
        blocks = sum(runtime.num_blocks for runtime, _ in self.health.generators)
        used = sum(each.used_blocks for each in stats) / max(blocks, 1)
        for name, meaning, value in [
            ("num_requests_running", "Requests in a batch.", sum(s.running for s in stats)),
            ("num_requests_waiting", "Requests in a queue.", sum(s.waiting for s in stats)),
            ("kv_cache_usage_perc", "The share of KV blocks in use, from 0 to 1.", used),
        ]:
            gauge = GaugeMetricFamily(f"vllm:{name}", meaning, labels=list(self.labels))
            gauge.add_metric(list(self.labels.values()), value)
            yield gauge
