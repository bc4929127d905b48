"""The HTTP client that `octavo chat`, `octavo batch` and `octavo bench` share."""

import functools
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from octavo.errors import StartupError, one_line


@dataclass(frozen=True)
class Server:
    """The address and the API key of an OpenAI-compatible server."""

    address: str
    key: str | None = field(default=None, repr=False)
    socket: str | None = None  # a Unix socket to connect to, whatever the address

    def url(self, path: str) -> str:
        """Returns the URL of a path. The address may lack its scheme, and may end in `/v1`."""
        base = self.address if "://" in self.address else f"http://{self.address}"
        return base.rstrip("/").removesuffix("/v1") + path

    def session(self, reuse: bool = True) -> aiohttp.ClientSession:
        """Returns a session with no limit on connections. `reuse` keeps idle ones for a moment."""
        idle: Any = {"keepalive_timeout": 2} if reuse else {"force_close": True}
        connect: Any = aiohttp.TCPConnector
        if self.socket:
            connect = functools.partial(aiohttp.UnixConnector, self.socket)
        return aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {self.key}"} if self.key else None,
            connector=connect(limit=0, **idle),
            timeout=aiohttp.ClientTimeout(sock_connect=30),
            read_bufsize=1 << 20,
        )

    async def first_model(self) -> str:
        """Returns the id of the server's first model, which also checks the address and the key."""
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
    """Returns the code and the message of an error response, in OpenAI's form or any other."""
    error = body.get("error") if isinstance(body, dict) else None
    if isinstance(error, dict):
        return error.get("code"), str(error.get("message"))
    return None, one_line(str(body))[:500]
