"""The routes that say what is served and whether it works: /, /v1/models and the health checks."""

import asyncio
import dataclasses
import time
from collections.abc import Mapping, Sequence
from typing import Any

from fastapi import FastAPI, Request
from starlette.responses import HTMLResponse, JSONResponse, Response

import octavo
from octavo.api.middleware.drain import Drain
from octavo.api.scope import wants_page
from octavo.frontend.model_registry import ChatEntry, Entry, Health, ModelRegistry
from octavo.web import page


def add_status_routes(app: FastAPI, registry: ModelRegistry, drain: Drain) -> None:
    started = time.time()

    def model_card(name: str) -> dict[str, Any]:
        """Describes a model or a LoRA adapter, in OpenAI's and Anthropic's fields at once."""
        entry = registry.find_any(name)
        name = name if name in registry.named else entry.model.name
        sees = isinstance(entry, ChatEntry) and entry.model.vision
        return {
            "id": name,
            "object": "model",
            "created": int(started),
            "owned_by": "octavo",
            "parent": None if name == entry.model.name else entry.model.name,
            "max_model_len": entry.model.context_length,
            "quantization": entry.model.quantization if isinstance(entry, ChatEntry) else "none",
            "task": entry.model.task,
            "input_modalities": ["text", "image"] if sees else ["text"],
            # Anthropic's clients ask at the same path.
            "type": "model",
            "display_name": name,
            "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(started)),
        }

    def requested_models(request: Request) -> list[Entry]:
        """Returns the model that `?model=` names, or else all of them."""
        name = request.query_params.get("model")
        return [registry.find_any(name)] if name else registry.everything

    @app.get("/")
    async def root(request: Request) -> Response:
        """Gives a browser the web page, and any other client the model, version and status."""
        varies = {"Vary": "Accept"}
        if wants_page(request.scope):
            rendered = page.render()
            return HTMLResponse(rendered.html, headers=rendered.headers | varies)
        name = registry.everything[0].model.name
        status = worst_status(await gather_health(registry.everything))
        about = {"model": name, "version": octavo.__version__, "status": status}
        return JSONResponse(about, headers=varies)

    @app.get("/v1/models")
    async def models() -> Response:
        """Lists the models and LoRA adapters that are served."""
        entries = list(map(model_card, registry.named))
        return JSONResponse({"object": "list", "data": entries, "has_more": False})

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        """Describes one model or LoRA adapter."""
        return JSONResponse(model_card(name)) if name else await models()

    @app.get("/health")
    async def health(request: Request) -> Response:
        """Reports the models' status without generating. Any status but `ok` is a 503."""
        entries = requested_models(request)
        first, found = entries[0], await gather_health(entries)
        stats = (stats for each in found.values() for _, stats in each.generators)
        by_model = {
            name: {"status": it.status, "runtime": it.runtime and dataclasses.asdict(it.runtime)}
            for name, it in found.items()
        }
        report = {
            "status": "draining" if drain.begun else worst_status(found),
            "model": first.model.name,
            "uptime_seconds": round(time.time() - started, 3),
            "requests_served": sum(entry.pipeline.served for entry in entries),
            "max_batch_size": first.settings.max_batch_size,
            "batch_wait_ms": first.settings.batch_wait_ms,
            "cuda_allocated_gib": round(sum(s.cuda_allocated_bytes for s in stats) / 2**30, 3),
            "runtime": by_model[first.model.name]["runtime"],
        }
        if len(entries) > 1:
            report["models"] = by_model
        return JSONResponse(report, 200 if report["status"] == "ok" else 503)

    @app.get("/health_generate")
    async def health_generate(request: Request) -> Response:
        """Has every running generator make one token, and reports those that fail."""
        entries = requested_models(request)
        checks = await asyncio.gather(*(entry.probe.generate() for entry in entries))
        replicas = [
            {"model": entry.model.name, "pool": pool, "index": index, "id": name, "error": error}
            for entry, found in zip(entries, checks, strict=True)
            for pool, index, name, error in found
        ]
        failed = [replica["id"] for replica in replicas if replica["error"]]
        status = "failed" if failed else worst_status(await gather_health(entries))
        status = "draining" if drain.begun else status
        report = {"status": status, "failed": failed, "replicas": replicas}
        return JSONResponse(report, 200 if status == "ok" else 503)


async def gather_health(entries: Sequence[Entry]) -> dict[str, Health]:
    """Returns each model's health, by its name."""
    found = await asyncio.gather(*(entry.probe.check() for entry in entries))
    return {entry.model.name: health for entry, health in zip(entries, found, strict=True)}


def worst_status(found: Mapping[str, Health]) -> str:
    return max((health.status for health in found.values()), key=["ok", "loading", "failed"].index)
