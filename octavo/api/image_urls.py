"""Downloads the images that requests name by URL, from the hosts that the settings list."""

import asyncio
from collections.abc import Collection

import aiohttp
from yarl import URL

import octavo
from octavo.config.exposure import is_listed
from octavo.frontend.images import too_many_bytes
from octavo.models.vision.types import invalid_image

TIMEOUT_SECONDS = 10  # for one image, with its redirects
_MAX_REDIRECTS = 5
_REDIRECTS = 301, 302, 303, 307, 308
_HEADERS = {"User-Agent": f"octavo/{octavo.__version__}", "Accept-Encoding": "identity"}


async def fetch_image(allowed_hosts: Collection[str], url: str, max_bytes: int) -> bytes:
    """Returns the file at a URL, or raises an `invalid_image` error that says why not."""
    try:
        async with (
            asyncio.timeout(TIMEOUT_SECONDS),
            aiohttp.ClientSession(headers=_HEADERS, auto_decompress=False) as session,
        ):
            return await _follow(session, allowed_hosts, URL(url), max_bytes)
    except TimeoutError:
        raise invalid_image(f"took over {TIMEOUT_SECONDS} s to download") from None
    except (aiohttp.ClientError, ValueError) as error:
        raise invalid_image(f"could not be downloaded ({type(error).__name__})") from None


async def _follow(
    session: aiohttp.ClientSession, allowed_hosts: Collection[str], url: URL, max_bytes: int
) -> bytes:
    """Follows redirects by hand, so that each one's host is checked before it is contacted."""
    for _ in range(1 + _MAX_REDIRECTS):
        host = (url.raw_host or "").removesuffix(".")
        if url.scheme not in ("http", "https") or not is_listed(host, allowed_hosts):
            raise invalid_image(
                f"is on the host {host[:200]!r}, which is not in the server's "
                "allowed_media_domains. Send the image as a data: URL"
            )
        async with session.get(url, allow_redirects=False) as response:
            if response.status in _REDIRECTS:
                url = url.join(URL(response.headers.get("Location", "")))
                continue
            if response.status != 200:
                raise invalid_image(f"could not be downloaded (HTTP {response.status})")
            data = bytearray()
            async for part in response.content.iter_any():
                data += part
                if max(len(data), response.content_length or 0) > max_bytes:
                    raise too_many_bytes()
            return bytes(data)
    raise invalid_image(f"is behind over {_MAX_REDIRECTS} redirects")
