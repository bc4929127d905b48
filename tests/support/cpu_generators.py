"""The graph for clusters whose GPUs exist in name only: generators hold one and use the CPU."""

import dataclasses
from typing import Any

from ray import serve

from deployments import app
from deployments.generator import Generator
from octavo.engine.config import EngineConfig


class CpuGenerator(Generator):
    """A generator that computes on the CPU, whatever its config says."""

    async def __init__(self, config: EngineConfig, *arguments: Any) -> None:  # type: ignore[misc]
        await super().__init__(dataclasses.replace(config, device="cpu"), *arguments)


def build(args: dict[str, Any]) -> serve.Application:
    app.Generator = CpuGenerator  # type: ignore[attr-defined,assignment]
    return app.build(args)
