"""Serves one vision tower to many requests, with a cache of the images that it has encoded.

A request first asks for each image's layout, which is cheap and says how long its prompt is. Only
if that fits the context does it ask for the embeddings.
"""

import asyncio
import contextlib
import hashlib
import logging
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from cachetools import LRUCache

from octavo.errors import OverloadedError, StartupError
from octavo.models.vision.config import VisionConfig
from octavo.models.vision.tower import PreparedImage, VisionTower
from octavo.models.vision.types import ImageEmbeddings, ImageJob, ImageLayout, invalid_image

logger = logging.getLogger(__name__)

_EMBEDDING_BYTES, _PIXEL_BYTES, _LAYOUTS = 1 << 30, 256 << 20, 1 << 16  # the caches' sizes
_MAX_WAITING = 256  # images
_READERS = 2  # each may hold a gigabyte while it decodes the largest image
_NICENESS = 10
_Key = tuple[str, bool, bytes]


class ImageEncoder:
    """Turns images into embeddings. Not thread-safe: use it from one event loop.

    A tower that cannot be loaded does not stop the server, which can still answer about text. Each
    image is then refused with the reason.
    """

    def __init__(self, config: VisionConfig, device: str, threads: int) -> None:
        self._tower: VisionTower | StartupError
        try:
            self._tower = VisionTower(config, device)
        except StartupError as error:
            logger.warning("images will be refused: %s", error)
            self._tower = error
        self._layouts = LRUCache[_Key, ImageLayout](_LAYOUTS)
        self._prepared = LRUCache[_Key, PreparedImage](_PIXEL_BYTES, lambda image: image.size)
        self._embedded = LRUCache[_Key, ImageEmbeddings](_EMBEDDING_BYTES, lambda e: len(e.vectors))
        self._readers = ThreadPoolExecutor(_READERS)
        self._runner = ThreadPoolExecutor(1, initializer=_run_in_background, initargs=(threads,))
        self._turn = asyncio.Lock()
        self.waiting = 0  # images that wait for the tower or are in it
        self.asked = 0  # calls of `layout` so far

    async def layout(self, job: ImageJob) -> ImageLayout:
        """Returns an image's tokens. Raises a `RequestError` if the image is bad."""
        key = _key_of(job)
        self.asked += 1
        if not (layout := self._layouts.get(key)):
            image = await self._prepare(job)
            layout = self._layouts[key] = image.layout
            with contextlib.suppress(ValueError):  # it is larger than the whole cache
                self._prepared[key] = image
        return layout

    async def embed(self, job: ImageJob) -> ImageEmbeddings:
        """Returns an image's embeddings. A call that is cancelled gives up its place in line."""
        key = _key_of(job)
        if found := self._embedded.get(key):
            return found
        if self.waiting >= _MAX_WAITING:
            message = "Too many images are waiting for the vision encoder. Try again shortly."
            raise OverloadedError(message, code="queue_full")
        self.waiting += 1
        try:
            async with self._turn:
                return self._embedded.get(key) or await self._encode(key, job)
        finally:
            self.waiting -= 1

    async def _prepare(self, job: ImageJob) -> PreparedImage:
        return await asyncio.wrap_future(self._readers.submit(self._loaded().prepare, job))

    async def _encode(self, key: _Key, job: ImageJob) -> ImageEmbeddings:
        image = self._prepared.pop(key, None) or await self._prepare(job)
        embeddings = await asyncio.wrap_future(self._runner.submit(self._loaded().embed, image))
        with contextlib.suppress(ValueError):
            self._embedded[key] = embeddings
        return embeddings

    def _loaded(self) -> VisionTower:
        if isinstance(self._tower, StartupError):
            raise invalid_image(f"cannot be read, since the server {self._tower}")
        return self._tower


def _key_of(job: ImageJob) -> _Key:
    return job.cache_salt, job.low_detail, hashlib.sha256(job.data).digest()


def _run_in_background(threads: int) -> None:
    """Gives the tower's thread every core, at a priority that leaves a generator's streams first.

    On Linux a thread has its own priority, which the threads that it starts inherit.
    """
    torch.set_num_threads(threads)
    with contextlib.suppress(OSError):
        own = threading.get_native_id()
        os.setpriority(os.PRIO_PROCESS, own, os.getpriority(os.PRIO_PROCESS, own) + _NICENESS)
