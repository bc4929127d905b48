"""`octavo route`: runs a prefill/decode router in front of SGLang workers."""

import contextlib
import urllib.parse
from typing import Annotated, Any

from typer import Argument, Option

from octavo.cli import options, startup
from octavo.config.flags import with_setting_flags
from octavo.config.settings import read_settings
from octavo.errors import StartupError

_ROUTING_SETTINGS = "prefill_policy", "decode_policy", "request_timeout_s", "shutdown_grace_s"
_ACCESS_SETTINGS = "allow_unauthenticated", "allowed_hosts", "allowed_origins", "api_key_file"
_PREFILL_HELP = "A prefill worker and its bootstrap port, which may be `none`. Repeat for each."


@with_setting_flags(*_ROUTING_SETTINGS, *_ACCESS_SETTINGS)
def route(
    prefill: Annotated[list[str], Option(metavar="URL BOOTSTRAP_PORT", help=_PREFILL_HELP)],
    decode: Annotated[list[str], Option(metavar="URL", help="A decode worker. Repeat for each.")],
    # Typer gives a repeated option one value, so each --prefill's second arrives as an argument.
    ports: Annotated[list[str] | None, Argument(hidden=True, metavar="")] = None,
    host: options.Host = "127.0.0.1",
    port: options.Port = 8000,
    api_key: options.ServerKey = None,
    **flags: Any,
) -> None:
    """Route requests to running SGLang prefill and decode workers."""
    from deployments import local_cluster
    from octavo.api.sglang_proxy import Workers

    if api_key is not None:
        startup.restart_with_key_in_environment(api_key, flags["api_key_file"])
    settings = read_settings(startup.given_flags(flags), environ={})
    ports = ports or []
    if len(ports) != len(prefill):
        raise StartupError("each --prefill takes a URL and a bootstrap port")
    workers = Workers(
        dict(zip(map(_worker_url, prefill), map(_bootstrap_port, ports), strict=True)),
        tuple(dict.fromkeys(map(_worker_url, decode))),
    )
    settings = startup.settings_for_address(host, port, settings)
    with local_cluster.routing(workers, settings, host, port) as running:
        counts = f"{len(workers.prefill)} prefill and {len(workers.decode)} decode worker(s)"
        url = startup.local_url(host, port)
        startup.wait_until_healthy(url, running.logs)
        print(f"octavo is ready at {url}/v1 with {counts}", flush=True)
        running.wait()


def _worker_url(url: str) -> str:
    """Checks a worker's URL, and returns it without a trailing slash."""
    with contextlib.suppress(ValueError):
        parts = urllib.parse.urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url.rstrip("/")
    raise StartupError(f"{url!r} is not a URL such as http://HOST:PORT")


def _bootstrap_port(word: str) -> int | None:
    if word.lower() == "none":
        return None
    if not (word.isdecimal() and 0 < int(word) < 65536):
        raise StartupError(f"{word!r} is not a bootstrap port")
    return int(word)
