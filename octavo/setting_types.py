"""The types of settings, each with the spellings that flags and YAML give it."""

import json
import re
from typing import Annotated, NamedTuple

from pydantic import BeforeValidator, Field


def from_json(value: object) -> object:
    return json.loads(value) if isinstance(value, str) else value


def number_list(value: object) -> object:
    if isinstance(value, str):
        return value.strip("[]").replace(",", " ").split()
    return [] if value is False else [value] if isinstance(value, int) else value


def origin_list(value: object) -> object:
    """A list, or one as JSON or with commas. A browser sends no slash at the end."""
    if isinstance(value, str):
        value = json.loads(value) if value.startswith("[") else value.replace(",", " ").split()
    if isinstance(value, list | tuple):
        return [origin.rstrip("/") if isinstance(origin, str) else origin for origin in value]
    return [] if value is False else value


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


def _range(value: object) -> Range:
    if type(value) is int and value >= 60:
        raise ValueError(f'put it in quotes, since YAML reads 1:4 as 64: "{value}" or "MIN:MAX"')
    ends = value if isinstance(value, list | tuple) else str(value).split(":")
    counts = [str(end).strip() for end in ends]
    if not (1 <= len(counts) <= 2 and all(count.isdecimal() for count in counts)):
        raise ValueError("a count or MIN:MAX is needed")
    if int(counts[-1]) < max(int(counts[0]), 1):
        raise ValueError("the most must be at least 1, and no less than the fewest")
    return Range(int(counts[0]), int(counts[-1]))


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


Replicas = Annotated[Range, BeforeValidator(_range)]
Seconds = Annotated[float, BeforeValidator(_not_bool), Field(ge=0, le=1e7)]
POLICY = BeforeValidator(lambda value: str(value).lower().replace("-", "_"))
Count = Annotated[int, BeforeValidator(_not_bool), Field(ge=1)]
Name = Annotated[str, Field(min_length=1)]
Milliseconds = Annotated[float, Field(ge=0, le=60_000)]
