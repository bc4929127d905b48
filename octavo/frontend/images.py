"""Takes a conversation's images through a vision encoder, before and after it is tokenized.

A client sends its whole history with every turn, so refusing an old image would refuse all later
turns. Only an image in the turn that is being answered can fail its request.
"""

import base64
import collections
import re
import urllib.parse
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import NamedTuple, Protocol

from octavo.config.settings import Settings
from octavo.engine.types import EmbeddingSpan
from octavo.errors import RequestError, invalid_field
from octavo.frontend.stages import call_stage
from octavo.models.vision.types import (
    INVALID_IMAGE,
    ImageEmbeddings,
    ImageJob,
    ImageLayout,
    invalid_image,
)
from octavo.tokenizer.types import Conversation, Prompt

MAX_IMAGE_BYTES, MAX_TOTAL_BYTES = 20 << 20, 64 << 20  # of one file, and of a request's files
STAGE = "vision encoder"
# Downloads a URL of up to so many bytes, or raises an `invalid_image` error.
Fetch = Callable[[str, int], Awaitable[bytes]]
_DATA_URL = re.compile(r"\s*data:[^,]{0,200};base64,", re.IGNORECASE)


class ImageEncoders(Protocol):
    """One model's vision encoders. In a server these are remote calls."""

    async def layout(self, job: ImageJob) -> ImageLayout: ...

    async def embed(self, job: ImageJob) -> ImageEmbeddings: ...

    async def failed(self, stage: str) -> bool: ...


class LaidOutImage(NamedTuple):
    """An image that has been found readable, and is yet to be embedded."""

    job: ImageJob
    layout: ImageLayout


class ImagePipeline:
    """Serves one model's images. With no `encoders`, the model reads only text."""

    def __init__(
        self, settings: Settings, encoders: ImageEncoders | None = None, fetch: Fetch | None = None
    ) -> None:
        self._encoders, self._fetch = encoders, fetch
        self._max_images, self._timeout = settings.max_images, settings.request_timeout_s

    async def lay_out(self, prompt: Prompt, cache_salt: str) -> tuple[Prompt, list[LaidOutImage]]:
        """Returns the prompt for the tokenizer, and its readable images in the prompt's order."""
        if not (isinstance(prompt, Conversation) and prompt.images):
            return prompt, []
        if self._encoders and len(prompt.images) > self._max_images:
            reason = f"it has {len(prompt.images)} images, and max_images is {self._max_images}"
            raise invalid_field("messages", reason)
        laid_out: dict[str, LaidOutImage] = {}
        counts, room, messages = collections.Counter[str | None](), MAX_TOTAL_BYTES, []
        for message in prompt.messages:
            lines = message["content"].split("\n")
            for index, mark in enumerate(lines):
                if not (image := prompt.images.get(mark)):
                    continue
                counts[image.field] += 1
                try:
                    data = await self._read(image.url, min(MAX_IMAGE_BYTES, room))
                    room -= len(data)
                    job = ImageJob(data, image.low_detail, cache_salt)
                    laid_out[mark] = LaidOutImage(job, await self._layout(job))
                except RequestError as error:
                    if error.code != INVALID_IMAGE:
                        raise
                    if image.field:
                        reason = f"{image.field}: image {counts[image.field]} {error.message}"
                        raise RequestError(reason, image.field, INVALID_IMAGE) from None
                    cause = "it cannot be read" if self._encoders else "this model reads only text"
                    lines[index] = f"[image omitted: {cause}]"
            messages.append(message | {"content": "\n".join(lines)})
        layouts = {mark: image.layout for mark, image in laid_out.items()}
        return replace(prompt, messages=messages, images={}, layouts=layouts), [*laid_out.values()]

    async def embed(
        self, images: list[LaidOutImage], starts: tuple[int, ...]
    ) -> tuple[EmbeddingSpan, ...]:
        """Returns a span for each run of image tokens, given the positions at which they start.

        A request's images go one after another, so that other requests' get their turns between.
        """
        spans: list[EmbeddingSpan] = []
        for job, layout in images:
            assert self._encoders
            call = self._encoders.embed(job)
            found = await call_stage(STAGE, call, self._encoders.failed, self._timeout)
            vectors, about = found.vectors, (found.dtype, found.content_hash, layout.columns)
            row_bytes, end = len(vectors) // sum(layout.runs), 0
            for length in layout.runs:
                own, end = vectors[end : end + length * row_bytes], end + length * row_bytes
                spans.append(EmbeddingSpan(starts[len(spans)], length, own, *about))
        return tuple(spans)

    async def _layout(self, job: ImageJob) -> ImageLayout:
        assert self._encoders
        call = self._encoders.layout(job)
        return await call_stage(STAGE, call, self._encoders.failed, self._timeout)

    async def _read(self, url: str, max_bytes: int) -> bytes:
        """Returns the content of an image's file."""
        if not self._encoders:
            raise invalid_image("is not supported: this model reads text")
        if header := _DATA_URL.match(url):
            try:  # this form takes both alphabets, and line breaks
                data = base64.urlsafe_b64decode(urllib.parse.unquote(url[header.end() :]) + "==")
            except ValueError:
                raise invalid_image("is not valid base64") from None
            if len(data) > max_bytes:
                raise too_many_bytes()
            return data
        if self._fetch and url.strip().lower().startswith(("http://", "https://")):
            return await self._fetch(url.strip(), max_bytes)
        raise invalid_image(
            "must be a data: URL in base64, or an http(s) URL of a host in allowed_media_domains"
        )


def too_many_bytes() -> RequestError:
    sizes = MAX_IMAGE_BYTES >> 20, MAX_TOTAL_BYTES >> 20
    return invalid_image("is over {} MiB, or takes the request's images past {} MiB".format(*sizes))
