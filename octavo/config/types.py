"""The types of settings, each with the spellings that flags and YAML give it."""

import json
import re
from typing import Annotated, NamedTuple

from pydantic import BeforeValidator, Field

from octavo.config.exposure import host_name
from octavo.errors import StartupError

_LIKELY_MAX_REPLICAS = 16
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


def from_json(value: object) -> object:
    return json.loads(value) if isinstance(value, str) else value


def number_list(value: object) -> object:
    if isinstance(value, str):
        return value.strip("[]").replace(",", " ").split()
    return [] if value is False else [value] if isinstance(value, int) else value


def _texts(value: object) -> list[str]:
    """A list, or one as JSON or with commas."""
    if isinstance(value, str) and value.startswith("["):
        value = json.loads(value)
    entries = value if isinstance(value, list | tuple) else [] if value is False else [value]
    if not all(isinstance(entry, str) for entry in entries):
        raise ValueError("a list of names is needed")
    return " ".join(map(str, entries)).replace(",", " ").split()


def origin_list(value: object) -> list[str]:
    """Each entry as a browser would send it. One with no scheme means both http and https."""
    origins = []
    for entry in _texts(value):
        scheme, _, rest = entry.lower().rpartition("://")
        if entry in ("*", "null"):
            origins.append(entry)
        elif "*" in entry:
            raise ValueError("an origin can have no wildcard: list each, or give * alone")
        else:
            for each in [scheme] if scheme else ["http", "https"]:
                origin = f"{each}://{rest.partition('/')[0]}"
                origins.append(origin.removesuffix(_DEFAULT_PORTS.get(each, "")))
    return origins


def host_list(value: object) -> list[str]:
    """Of a URL or `HOST:PORT`, only the name counts."""
    names = [re.sub(r"^\.", "*.", host_name(entry)) for entry in _texts(value)]
    if not all(re.fullmatch(r"\*|(\*\.)?[^*]+", name) for name in names):
        raise ValueError("each entry must be a host's name, *.DOMAIN or *")
    return names


def _not_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("a number is needed")
    return value


def words(**synonyms: str) -> BeforeValidator:
    """YAML reads `no` and `off` as False, which arrives here as "false"."""
    return BeforeValidator(lambda value: synonyms.get(word := str(value).lower(), word))


class Range(NamedTuple):
    least: int
    most: int


def read_range(value: object) -> Range:
    """Reads a count, or a range as `1-4`, `1..4`, `1:4` or `[1, 4]`."""
    ends = value if isinstance(value, list | tuple) else re.split(r"-|\.\.|:", str(value))
    counts = [str(end).strip() for end in ends]
    if not (1 <= len(counts) <= 2 and all(count.isdecimal() for count in counts)):
        raise ValueError("a count or a range such as 1-4 is needed")
    if int(counts[-1]) < max(int(counts[0]), 1):
        raise ValueError("the most must be at least 1, and no less than the fewest")
    return Range(int(counts[0]), int(counts[-1]))


def check_yaml_number(name: str, value: object) -> None:
    """Refuses a number that YAML may have made of something else. Flags arrive as text."""
    if name == "revision" and type(value) is float:
        raise StartupError(f"revision is {value}: put it in quotes, since YAML reads 1.10 as 1.1")
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if not (name.endswith("_replicas") and type(value) is int):
        return
    least, most = divmod(value, 60)  # YAML reads 1:4 in base 60
    # A high limit on autoscaling is often meant, so only a likely range is refused there.
    if least >= 1 and (name != "max_replicas" or least <= most <= _LIKELY_MAX_REPLICAS):
        key = "min_replicas" if name == "max_replicas" else name
        raise StartupError(
            f"{name} is {value}, which is also how YAML reads {least}:{most}. "
            f"For a range write {key}: {min(least, most)}-{max(least, most)}, "
            f'and for the count use quotes: "{value}"'
        )


def model_entries(value: object) -> object:
    if isinstance(value := from_json(value), list):
        return [{"model": entry} if isinstance(entry, str) else entry for entry in value]
    return value


def adapter_paths(value: object) -> object:
    """A mapping, or vLLM's forms: `NAME=PATH` and `{"name": ..., "path": ...}`, one or a list."""
    if isinstance(value, str):
        text = value.strip()
        value = (
            json.loads(text) if text.startswith(("{", "[")) else re.split(r"[, ]+(?=\S+=)", text)
        )
    if isinstance(value, dict) and not {"name", "path"} <= value.keys():
        return value
    named: dict[object, object] = {}
    for entry in value if isinstance(value, list | tuple) else [] if value is False else [value]:
        if isinstance(entry, dict):
            name, path = str(entry.get("name") or ""), entry.get("path")
        else:
            name, _, path = str(entry).partition("=")
        if not (name and path):
            raise ValueError("each adapter needs a name and a path, as in NAME=PATH")
        if name in named:
            raise ValueError(f"two adapters are named {name!r}")
        named[name] = path
    return named


Replicas = Annotated[Range, BeforeValidator(read_range)]
Seconds = Annotated[float, BeforeValidator(_not_bool), Field(ge=0, le=1e7)]
POLICY = BeforeValidator(lambda value: str(value).lower().replace("-", "_"))
Count = Annotated[int, BeforeValidator(_not_bool), Field(ge=1)]
Name = Annotated[str, Field(min_length=1)]
Milliseconds = Annotated[float, Field(ge=0, le=60_000)]
