"""What a text stage keeps for each model."""

import asyncio
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class Loaded(Generic[T]):
    """During a redeploy an ingress may be older or newer than this replica, and ask for a model
    that it did not start with. That one is loaded then, so that its streams keep their text.
    """

    def __init__(self, ready: dict[Hashable, T]) -> None:
        self._ready, self._lock = ready, asyncio.Lock()

    async def get(self, key: Hashable, load: Callable[[], T]) -> T:
        if key not in self._ready:
            async with self._lock:
                if key not in self._ready:
                    self._ready[key] = await asyncio.to_thread(load)
        return self._ready[key]
