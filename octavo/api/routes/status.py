"""The routes that say what is served, and how it is doing."""

import asyncio
import dataclasses
import time
from collections.abc import Mapping, Sequence
from typing import Any

from fastapi import FastAPI, Request
from starlette.responses import HTMLResponse, JSONResponse, Response

import octavo
from octavo.api.middleware.body_limit import wants_page
from octavo.api.middleware.drain import Drain
from octavo.frontend.model_registry import ChatEntry, EmbeddingEntry, Health, ModelRegistry
from octavo.web import page


def add(app: FastAPI, registry: ModelRegistry, drain: Drain) -> None:
    started = time.time()

    def entry(name: str) -> dict[str, Any]:
        offer = registry.find_any(name)
        name = name if name in registry.named else offer.model.name
        return {
            "id": name,
            "object": "model",
            "created": int(started),
            "owned_by": "octavo",
            "parent": None if name == offer.model.name else offer.model.name,
            "max_model_len": offer.model.context_length,
            "quantization": offer.model.quantization if isinstance(offer, ChatEntry) else "none",
            # Anthropic's clients ask at the same path.
            "type": "model",
            "display_name": name,
            "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(started)),
        }

    def asked_for(request: Request) -> list[ChatEntry | EmbeddingEntry]:
        name = request.query_params.get("model")
        return [registry.find_any(name)] if name else registry.everything

    @app.get("/")
    async def root(request: Request) -> Response:
        varies = {"Vary": "Accept"}
        if wants_page(request.scope):
            live = page.render()
            return HTMLResponse(live.html, headers=live.headers | varies)
        name, status = registry.chat_models[0].model.name, worst(await look(registry.everything))
        about = {"model": name, "version": octavo.__version__, "status": status}
        return JSONResponse(about, headers=varies)

    @app.get("/v1/models")
    async def models() -> Response:
        entries = list(map(entry, registry.named))
        return JSONResponse({"object": "list", "data": entries, "has_more": False})

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        return JSONResponse(entry(name)) if name else await models()

    @app.get("/health")
    async def health(request: Request) -> Response:
        found = await look(chat_models := asked_for(request))
        stats = (stats for each in found.values() for _, stats in each.generators)
        briefs = {
            name: {"status": it.status, "runtime": it.runtime and dataclasses.asdict(it.runtime)}
            for name, it in found.items()
        }
        settings = (
            chat_models[0] if isinstance(chat_models[0], ChatEntry) else registry.chat_models[0]
        ).settings
        report = {
            "status": "draining" if drain.begun else worst(found),
            "model": chat_models[0].model.name,
            "uptime_seconds": round(time.time() - started, 3),
            "requests_served": sum(offer.pipeline.served for offer in chat_models),
            "max_batch_size": settings.max_batch_size,
            "batch_wait_ms": settings.batch_wait_ms,
            "cuda_allocated_gib": round(sum(s.cuda_allocated_bytes for s in stats) / 2**30, 3),
            "runtime": briefs[chat_models[0].model.name]["runtime"],
        }
        report |= {"models": briefs} if len(chat_models) > 1 else {}
        return JSONResponse(report, 200 if report["status"] == "ok" else 503)

    @app.get("/health_generate")
    async def health_generate(request: Request) -> Response:
        chat_models = asked_for(request)
        checks = await asyncio.gather(*(offer.probe.generate() for offer in chat_models))
        replicas = [
            {"model": offer.model.name, "pool": pool, "index": index, "id": name, "error": error}
            for offer, found in zip(chat_models, checks, strict=True)
            for pool, index, name, error in found
        ]
        failed = [replica["id"] for replica in replicas if replica["error"]]
        status = "failed" if failed else worst(await look(chat_models))
        status = "draining" if drain.begun else status
        report = {"status": status, "failed": failed, "replicas": replicas}
        return JSONResponse(report, 200 if status == "ok" else 503)


async def look(chat_models: Sequence[ChatEntry | EmbeddingEntry]) -> dict[str, Health]:
    found = await asyncio.gather(*(offer.probe.look() for offer in chat_models))
    return {offer.model.name: health for offer, health in zip(chat_models, found, strict=True)}


def worst(found: Mapping[str, Health]) -> str:
    return max((health.status for health in found.values()), key=["ok", "loading", "failed"].index)
