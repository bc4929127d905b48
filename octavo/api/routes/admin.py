"""The routes that change a running model: its weights, its LoRA adapters and its prefix cache.

Their paths and fields are vLLM's and SGLang's. They need an admin key that is not also an API key.
"""

import asyncio
from collections.abc import Coroutine
from pathlib import Path
from typing import Annotated, Any, ClassVar

from fastapi import FastAPI, Request
from pydantic import AfterValidator, Field
from starlette.responses import JSONResponse, Response

from octavo.api.body import Schema, SchemaT, Unsupported, read_json, validate
from octavo.api.protocols.common.vendor_fields import only
from octavo.api.scope import CALLER
from octavo.errors import ForbiddenError, invalid_field
from octavo.frontend.model_registry import ChatEntry, ModelRegistry
from octavo.tasks import detach


def _require_absolute(path: str) -> str:
    if not Path(path).is_absolute():
        raise ValueError("it must be the absolute path of a folder within update_folders")
    return path


_PRINTABLE = r"^[^\x00-\x1f\x7f]+$"
_Name = Annotated[str, Field(max_length=256, pattern=_PRINTABLE)]
_Folder = Annotated[
    str,
    Field(max_length=4096, pattern=_PRINTABLE),
    AfterValidator(_require_absolute),
]


class AdminBody(Schema):
    """A change to one model. By default that is the server's first."""

    model: str | None = None


class WeightsBody(AdminBody):
    """The body of /update_weights_from_disk."""

    ignored = frozenset({"load_format", "flush_cache", "weight_version", "torch_empty_cache"})
    unsupported: ClassVar[Unsupported] = only(False, "abort_all_requests", "is_async", "keep_pause")

    model_path: _Folder


class UnloadBody(AdminBody):
    """The body of /v1/unload_lora_adapter."""

    ignored = frozenset({"lora_int_id", "lora_path"})

    lora_name: _Name


class LoadBody(AdminBody):
    """The body of /v1/load_lora_adapter."""

    lora_name: _Name
    lora_path: _Folder
    load_inplace: bool = False


def add_admin_routes(app: FastAPI, registry: ModelRegistry) -> None:
    @app.post("/update_weights_from_disk")
    async def update_weights(request: Request) -> Response:
        """Replaces the model's weights with those in the folder `model_path`."""
        body = await _read(request, WeightsBody)
        updates = _updatable(registry.find(body.model)[0]).updates
        return await _run(updates.update_weights(body.model_path), "The weights are replaced.")

    @app.post("/v1/load_lora_adapter")
    async def load_adapter(request: Request) -> Response:
        """Serves the adapter in the folder `lora_path` under the name `lora_name`."""
        body = await _read(request, LoadBody)
        entry, name = _updatable(registry.find(body.model)[0]), body.lora_name
        if name in registry.named and name not in entry.updates.adapters:
            raise invalid_field("lora_name", f"{name!r} is a model's name, or its adapter's")
        change = entry.updates.load_adapter(name, body.lora_path, body.load_inplace)
        return await _run(change, f"The adapter {name!r} is loaded.")

    @app.post("/v1/unload_lora_adapter")
    async def unload_adapter(request: Request) -> Response:
        """Stops serving the adapter `lora_name`."""
        name = (await _read(request, UnloadBody)).lora_name
        updates = _updatable(registry.find(name)[0]).updates
        return await _run(updates.unload_adapter(name), f"The adapter {name!r} is unloaded.")

    @app.post("/reset_prefix_cache")
    async def reset_prefix_cache(request: Request) -> Response:
        """Empties the prefix cache of every generator."""
        _require_admin(request)
        for entry in registry.chat_models:
            await detach(entry.updates.generators.reset_prefix_cache())
        return JSONResponse({"success": True, "message": "The prefix cache is empty."})


def _require_admin(request: Request) -> None:
    if not request.scope[CALLER].may_update:
        raise ForbiddenError(
            "This route needs an admin key that is not also an API key: "
            "see OCTAVO_ADMIN_KEY and admin_key_file.",
            code="admin_key_required",
        )


async def _read(request: Request, schema: type[SchemaT]) -> SchemaT:
    _require_admin(request)
    return validate(schema, read_json(await request.body()))


def _updatable(entry: ChatEntry) -> ChatEntry:
    if not entry.settings.update_folders:
        message = "This route is off, since update_folders lists no folder."
        raise ForbiddenError(message, code="folder_not_allowed")
    return entry


async def _run(change: Coroutine[Any, Any, str], message: str) -> Response:
    """Runs a change to its end, even if the client leaves."""
    fingerprint = await asyncio.shield(detach(change))
    return JSONResponse({"success": True, "message": message, "system_fingerprint": fingerprint})
