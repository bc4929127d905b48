"""Decides at start-up, for the whole application, whether requests need an API key.

The check of each request's key is in octavo/api/middleware/auth.py.
"""

import contextlib
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from deployments import ray_compat
from octavo.config.api_keys import ADMIN_KEY_VARIABLE, API_KEY_VARIABLE, KeyStore, key_variables
from octavo.config.exposure import check_exposure
from octavo.config.settings import Settings
from octavo.errors import StartupError

_ASK_SECONDS = 60


def needed_variables(settings: Settings) -> list[str]:
    """Returns the key variables that any live node has, and that every ingress must then have.

    Called while the application is built. Raises if the server would be open to the network.
    """
    files = {API_KEY_VARIABLE: settings.api_key_file, ADMIN_KEY_VARIABLE: settings.admin_key_file}
    needed = sorted(name for name in key_variables() | _on_other_nodes() if not files[name])
    _check_exposure(settings, bool(needed) or any(files.values()))
    return needed


def load_keys(settings: Settings, needed: list[str]) -> KeyStore:
    """Loads this node's keys for an ingress. Raises if they would leave the API open."""
    keys = KeyStore(settings.api_key_file, settings.admin_key_file)
    if missing := sorted({*needed} - key_variables()):
        raise StartupError(
            f"the application needs an API key, but node {ray.util.get_node_ip_address()} lacks "
            f"{missing[0]}: set it for `ray start` on every node, or use a key file"
        )
    _check_exposure(settings, keys.required)
    return keys


def _check_exposure(settings: Settings, has_key: bool) -> None:
    """Raises if Serve listens beyond loopback with no key, unless the settings allow that."""
    if (host := ray_compat.http_host()) is not None:
        try:
            check_exposure(host, has_key, settings.allow_unauthenticated)
        except StartupError as error:
            advice = "Serve keeps the host that it started with until `serve shutdown`"
            raise StartupError(f"{error}. {advice}") from None


def _on_other_nodes() -> set[str]:
    """Asks every other live node which key variables are set there."""
    own = ray.get_runtime_context().get_node_id()
    others = [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["NodeID"] != own]
    ask: Any = ray.remote(num_cpus=0, max_calls=1, max_retries=0)(key_variables)
    answers = {
        ask.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, False)).remote(): node
        for node in others
    }
    ready, _ = ray.wait([*answers], num_returns=len(answers), timeout=_ASK_SECONDS)
    found: set[str] = set()
    for answer in ready:
        with contextlib.suppress(ray.exceptions.RayError):
            found |= ray.get(answer)
            del answers[answer]
    alive = {node["NodeID"] for node in ray.nodes() if node["Alive"]}
    if silent := alive.intersection(answers.values()):
        raise StartupError(
            f"node {min(silent)} did not say whether it has {API_KEY_VARIABLE}; try again"
        )
    return found
