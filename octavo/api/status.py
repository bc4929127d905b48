"""The routes that say what is served, and how it is doing."""

import asyncio
import dataclasses
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fastapi import FastAPI, Request
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import GaugeMetricFamily
from starlette.responses import JSONResponse, Response

import octavo
from octavo.api.catalog import Catalog, EmbeddingOffer, Health, Offer

_GAUGES = {
    "num_requests_running": "Requests in a batch.",
    "num_requests_waiting": "Requests in a queue.",
    "kv_cache_usage_perc": "The share of KV blocks in use, from 0 to 1.",
}


def add(app: FastAPI, catalog: Catalog) -> None:
    started = time.time()

    def entry(name: str) -> dict[str, Any]:
        offer = catalog.find_any(name)
        name = name if name in catalog.named else offer.model.name
        return {
            "id": name,
            "object": "model",
            "created": int(started),
            "owned_by": "octavo",
            "parent": None if name == offer.model.name else offer.model.name,
            "max_model_len": offer.model.context_length,
            "quantization": offer.model.quantization if isinstance(offer, Offer) else "none",
            # Anthropic's clients ask at the same path.
            "type": "model",
            "display_name": name,
            "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(started)),
        }

    def asked_for(request: Request) -> list[Offer | EmbeddingOffer]:
        name = request.query_params.get("model")
        return [catalog.find_any(name)] if name else catalog.everything

    @app.get("/")
    async def root() -> Response:
        name, status = catalog.offers[0].model.name, _worst(await _look(catalog.everything))
        return JSONResponse({"model": name, "version": octavo.__version__, "status": status})

    @app.get("/v1/models")
    async def models() -> Response:
        entries = list(map(entry, catalog.named))
        return JSONResponse({"object": "list", "data": entries, "has_more": False})

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        return JSONResponse(entry(name)) if name else await models()

    @app.get("/health")
    async def health(request: Request) -> Response:
        found = await _look(offers := asked_for(request))
        stats = (stats for each in found.values() for _, stats in each.generators)
        briefs = {
            name: {"status": it.status, "runtime": it.runtime and dataclasses.asdict(it.runtime)}
            for name, it in found.items()
        }
        settings = (offers[0] if isinstance(offers[0], Offer) else catalog.offers[0]).settings
        report = {
            "status": _worst(found),
            "model": offers[0].model.name,
            "uptime_seconds": round(time.time() - started, 3),
            "requests_served": sum(offer.pipeline.served for offer in offers),
            "max_batch_size": settings.max_batch_size,
            "batch_wait_ms": settings.batch_wait_ms,
            "cuda_allocated_gib": round(sum(s.cuda_allocated_bytes for s in stats) / 2**30, 3),
            "runtime": briefs[offers[0].model.name]["runtime"],
        }
        report |= {"models": briefs} if len(offers) > 1 else {}
        return JSONResponse(report, 200 if report["status"] == "ok" else 503)

    @app.get("/health_generate")
    async def health_generate(request: Request) -> Response:
        offers = asked_for(request)
        checks = await asyncio.gather(*(offer.probe.generate() for offer in offers))
        replicas = [
            {"model": offer.model.name, "pool": pool, "index": index, "id": name, "error": error}
            for offer, found in zip(offers, checks, strict=True)
            for pool, index, name, error in found
        ]
        failed = [replica["id"] for replica in replicas if replica["error"]]
        status = "failed" if failed else _worst(await _look(offers))
        report = {"status": status, "failed": failed, "replicas": replicas}
        return JSONResponse(report, 200 if status == "ok" else 503)

    @app.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        gauges: Any = _Gauges(await _look(catalog.offers))
        return Response(generate_latest(gauges), media_type=CONTENT_TYPE_PLAIN_0_0_4)


async def _look(offers: Sequence[Offer | EmbeddingOffer]) -> dict[str, Health]:
    found = await asyncio.gather(*(offer.probe.look() for offer in offers))
    return {offer.model.name: health for offer, health in zip(offers, found, strict=True)}


def _worst(found: Mapping[str, Health]) -> str:
    return max((health.status for health in found.values()), key=["ok", "loading", "failed"].index)


@dataclasses.dataclass(frozen=True)
class _Gauges:
    """Over each model's generators, under the names that gateways route by."""

    models: Mapping[str, Health]

    def collect(self) -> Iterator[GaugeMetricFamily]:
        gauges = [
            GaugeMetricFamily(f"vllm:{n}", t, labels=["model_name"]) for n, t in _GAUGES.items()
        ]
        for model, health in self.models.items():
            stats = [stats for _, stats in health.generators]
            blocks = sum(runtime.num_blocks for runtime, _ in health.generators)
            used = sum(each.used_blocks for each in stats) / max(blocks, 1)
            values = sum(s.running for s in stats), sum(s.waiting for s in stats), used
            for gauge, value in zip(gauges, values, strict=True):
                gauge.add_metric([model], value)
        return iter(gauges)
