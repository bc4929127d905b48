"""A server, as its clients reach it."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from octavo.errors import StartupError, one_line


@dataclass(frozen=True)
class Server:
    address: str
    key: str | None = field(default=None, repr=False)

    def url(self, path: str) -> str:
        base = self.address if "://" in self.address else f"http://{self.address}"
        return base.rstrip("/").removesuffix("/v1") + path

    @contextlib.asynccontextmanager
    async def session(self, reuse: bool = True) -> AsyncIterator[aiohttp.ClientSession]:
        idle: Any = {"keepalive_timeout": 2} if reuse else {"force_close": True}
        async with aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {self.key}"} if self.key else None,
            connector=aiohttp.TCPConnector(limit=0, **idle),
            timeout=aiohttp.ClientTimeout(sock_connect=30),
            read_bufsize=1 << 20,
        ) as session:
            yield session

    async def first_model(self) -> str:
        """Also shows that the address and the key are right."""
        url = self.url("/v1/models")
        try:
            async with self.session() as session, session.get(url) as response:
                if response.status == 401:
                    raise StartupError(f"{url} wants an API key: give --api-key or OCTAVO_API_KEY")
                response.raise_for_status()
                return str((await response.json())["data"][0]["id"])
        except (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError) as error:
            raise StartupError(f"no server answers at {url}: {one_line(error)}") from None


def error_of(body: Any) -> tuple[str | None, str]:
    """The code and the message of an error's body."""
    error = body.get("error") if isinstance(body, dict) else None
    if isinstance(error, dict):
        return error.get("code"), str(error.get("message"))
    return None, one_line(str(body))[:500]
