"""Prepares settings as users write them, in flags, YAML or the environment, for validation."""

import difflib
from collections.abc import Collection, Mapping
from typing import Any

from octavo.config.types import read_range
from octavo.errors import StartupError

# The environment variables that give a setting when no flag or key does. The first one set wins.
_ENVIRONMENT_VARIABLES = {
    "MODEL_PATH": "model",
    "TINY_VLLM_MODEL": "model",
    "TINY_VLLM_DEVICE": "device",
    "TINY_VLLM_DTYPE": "dtype",
    "MAX_MODEL_LEN": "max_model_len",
    "GPU_MEMORY_UTILIZATION": "gpu_memory_utilization",
    "TENSOR_PARALLEL_SIZE": "tensor_parallel_size",
}
_YAML_BASE = 60  # YAML reads an unquoted 1:4 as a number in this base, which is 64
_LIKELY_MAX_REPLICAS = 16


def normalize_keys(given: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """Returns the given values by field name, so that `--max-model-len` is `max_model_len`.

    Drops the keys that have no value, and refuses those that are unknown or repeated.
    """
    values: dict[str, Any] = {}
    for key, value in given.items():
        name = str(key).lstrip("-").replace("-", "_")
        if name not in known:
            raise StartupError(_unknown_key_message(str(key), name, known))
        if name in values:
            raise StartupError(f"setting {name} is given twice")
        if value is None and name.endswith("_key_file"):  # dropping it would open the server
            raise StartupError(f"{name} has no value: give it a file, or leave it out")
        if value is not None:
            _check_yaml_number(name, value)
            values[name] = value
    return _split_replica_range(values)


def fallback_variables(values: Mapping[str, Any], environ: Mapping[str, str]) -> dict[str, str]:
    """Maps each setting that `values` lacks, and the environment gives, to that variable's name."""
    given = {*values, "model"} if values.get("models") else {*values}
    variables: dict[str, str] = {}
    for variable, name in _ENVIRONMENT_VARIABLES.items():
        if name not in given and environ.get(variable):
            variables.setdefault(name, variable)
    return variables


def _unknown_key_message(key: str, name: str, known: Collection[str]) -> str:
    if name in ("host", "port"):
        return f"{name} belongs under http_options, not under args"
    if name == "api_key":
        return "Ray logs args, so api_key cannot be there: use api_key_file or OCTAVO_API_KEY"
    nearest = difflib.get_close_matches(name.lower(), known, n=1, cutoff=0)[0]
    return f"unknown setting {key!r}; the nearest is {nearest!r}"


def _check_yaml_number(name: str, value: object) -> None:
    """Refuses a number that YAML may have made of something else. Flags arrive as text."""
    if name == "revision" and type(value) is float:
        raise StartupError(f"revision is {value}: put it in quotes, since YAML reads 1.10 as 1.1")
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if not (name.endswith("_replicas") and type(value) is int):
        return
    low, high = divmod(value, _YAML_BASE)
    # A high limit on autoscaling is often meant, so only a likely range is refused there.
    if low >= 1 and (name != "max_replicas" or low <= high <= _LIKELY_MAX_REPLICAS):
        key = "min_replicas" if name == "max_replicas" else name
        raise StartupError(
            f"{name} is {value}, which is also how YAML reads {low}:{high}. "
            f"For a range write {key}: {min(low, high)}-{max(low, high)}, "
            f'and for the count use quotes: "{value}"'
        )


def _split_replica_range(values: dict[str, Any]) -> dict[str, Any]:
    """Turns a range under `min_replicas` into `min_replicas` and `max_replicas`."""
    given = values.get("min_replicas")
    if not isinstance(given, str | list) or str(given).strip().isdecimal():
        return values
    try:
        replicas = read_range(given)
    except ValueError as error:
        raise StartupError(f"setting min_replicas is {given!r}: {error}") from None
    if str(values.get("max_replicas", replicas.max)) != str(replicas.max):
        raise StartupError(f"min_replicas is the range {given!r}, so leave max_replicas out")
    return values | {"min_replicas": replicas.min, "max_replicas": replicas.max}
