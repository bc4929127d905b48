"""Protects a server that has no API key.

It may listen only on loopback, and it answers only to `Host` names that DNS rebinding cannot use.
"""

import ipaddress
import urllib.parse
from collections.abc import Collection

from octavo.errors import StartupError

# Nobody can register a name under these, so no web page can make one point at this server.
_PRIVATE_SUFFIXES = ".localhost", ".internal", ".svc", ".cluster.local"


def is_loopback(host: str) -> bool:
    address = _ip_address(host)
    return address.is_loopback if address else host == "localhost"


def check_exposure(host: str, has_key: bool, allow_unauthenticated: bool) -> None:
    """Refuses to serve beyond loopback with no key, unless an open server is meant."""
    if not (has_key or allow_unauthenticated or is_loopback(host)):
        raise StartupError(
            f"anyone who reaches {host or 'this machine'} could use this server: give it a key "
            "(OCTAVO_API_KEY or api_key_file), or set allow_unauthenticated if that is meant"
        )


def is_allowed_host(header: str, allowed_hosts: Collection[str] = ()) -> bool:
    """Whether a `Host` header is safe from DNS rebinding, or is one of `allowed_hosts`."""
    name = host_name(header)
    if "." not in name or name.endswith(_PRIVATE_SUFFIXES) or _ip_address(name):
        return bool(name) or not header
    return is_listed(name, allowed_hosts)


def is_listed(name: str, hosts: Collection[str]) -> bool:
    """Whether a host's name is one of `hosts`, in which `*` stands for any start."""
    return any(name == each or (each.startswith("*") and name.endswith(each[1:])) for each in hosts)


def host_name(authority: str) -> str:
    """Returns the lower-case name in `HOST:PORT` or in a URL, or "" if there is none."""
    try:
        name = urllib.parse.urlsplit(authority if "//" in authority else f"//{authority}").hostname
    except ValueError:
        return ""
    return (name or "").removesuffix(".")


def _ip_address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None
