"""Keeps what a tokenizer or detokenizer replica has loaded for each model."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

T = TypeVar("T")


class ModelCache(Generic[T]):
    """Holds one loaded object for each model, and loads a missing one on first use.

    During a redeploy an ingress may be older or newer than this replica, and ask for a model that
    the replica did not start with. Loading it then lets that ingress's streams go on.
    """

    def __init__(self, ready: Mapping[str, T]) -> None:
        self._ready, self._lock = dict(ready), asyncio.Lock()

    async def get(self, key: str, load: Callable[[], T]) -> T:
        """Returns the object for `key`. If it is missing, `load` runs once, on another thread."""
        if key not in self._ready:
            async with self._lock:
                if key not in self._ready:
                    self._ready[key] = await asyncio.to_thread(load)
        return self._ready[key]
