"""Decides once, for the whole application, whether requests need an API key."""

import contextlib
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from deployments import ray_compat
from octavo.errors import StartupError
from octavo.exposure import check_exposure
from octavo.keys import VARIABLE, KeyStore, has_key_variable
from octavo.settings import Settings

_ASK_SECONDS = 60


def needs_key(settings: Settings) -> bool:
    """Whether a key file is named or any live node has a key. For the graph's builder."""
    has_file = bool(settings.api_key_file or settings.admin_key_file)
    needed = has_file or has_key_variable() or _another_node_has_key()
    _check_exposure(settings, needed)
    return needed


def load_keys(settings: Settings, needed: bool) -> KeyStore:
    """This node's keys, for an ingress. Raises if serving with them would leave the API open."""
    keys = KeyStore(settings.api_key_file, settings.admin_key_file)
    if needed and not keys.required:
        raise StartupError(
            f"the application needs an API key, but node {ray.util.get_node_ip_address()} has "
            f"none: set {VARIABLE} for `ray start` on every node, or use api_key_file"
        )
    _check_exposure(settings, keys.required)
    return keys


def _check_exposure(settings: Settings, has_key: bool) -> None:
    if (host := ray_compat.http_host()) is not None:
        try:
            check_exposure(host, has_key, settings.allow_unauthenticated)
        except StartupError as error:
            advice = "Serve keeps the host that it started with until `serve shutdown`"
            raise StartupError(f"{error}. {advice}") from None


def _another_node_has_key() -> bool:
    own = ray.get_runtime_context().get_node_id()
    others = [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["NodeID"] != own]
    ask: Any = ray.remote(num_cpus=0, max_calls=1, max_retries=0)(has_key_variable)
    answers = {
        ask.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, False)).remote(): node
        for node in others
    }
    ready, _ = ray.wait([*answers], num_returns=len(answers), timeout=_ASK_SECONDS)
    for answer in ready:
        with contextlib.suppress(ray.exceptions.RayError):
            if ray.get(answer):
                return True
            del answers[answer]
    alive = {node["NodeID"] for node in ray.nodes() if node["Alive"]}
    if silent := alive.intersection(answers.values()):
        raise StartupError(f"node {min(silent)} did not say whether it has {VARIABLE}; try again")
    return False
