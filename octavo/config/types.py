"""Defines the types of settings, which accept the spellings that flags and YAML give a value.

The types are at the end of the file. Each function before them turns a raw value into what
pydantic then validates.
"""

import json
import re
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field, PlainValidator

from octavo.config.exposure import host_name
from octavo.routing.policies import PolicyName

_DEFAULT_PORTS = {"http": ":80", "https": ":443"}
# vLLM has users name a checkpoint's format. Here it is read from the checkpoint.
_STORED_FORMATS = ("compressed-tensors", "fbgemm_fp8", "modelopt", "modelopt_fp4", "mxfp4", "gguf")
_INTEGER_FORMATS = "awq", "awq_marlin", "gptq", "gptq_marlin"
_STORED = dict.fromkeys(_STORED_FORMATS + _INTEGER_FORMATS, "fp8")
_BITSANDBYTES = {"bitsandbytes": "nf4", "bnb_int8": "bnb-int8"}


def _from_json(value: object) -> object:
    return json.loads(value) if isinstance(value, str) else value


def _as_list(value: object) -> list[object]:
    """Wraps a single value in a list. False, which is YAML's `no` and `off`, is the empty list."""
    if isinstance(value, list | tuple):
        return list(value)
    return [] if value is False else [value]


def _number_list(value: object) -> object:
    """Reads one number, a list, or text with commas."""
    if isinstance(value, str):
        return value.strip("[]").replace(",", " ").split()
    return _as_list(value) if isinstance(value, int) else value


def _texts(value: object) -> list[str]:
    """Reads one name, a list, a list as JSON, or text with commas."""
    if isinstance(value, str) and value.startswith("["):
        value = json.loads(value)
    entries = _as_list(value)
    if not all(isinstance(entry, str) for entry in entries):
        raise ValueError("a list of names is needed")
    return " ".join(map(str, entries)).replace(",", " ").split()


def _origin_list(value: object) -> list[str]:
    """Spells each origin as a browser sends it. One with no scheme means both http and https."""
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


def _host_list(value: object) -> list[str]:
    """Keeps only the host name of each URL or `HOST:PORT`. `.DOMAIN` means `*.DOMAIN`."""
    names = [re.sub(r"^\.", "*.", host_name(entry)) for entry in _texts(value)]
    if not all(re.fullmatch(r"\*|(\*\.)?[^*]+", name) for name in names):
        raise ValueError("each entry must be a host's name, *.DOMAIN or *")
    return names


def _media_host_list(value: object) -> list[str]:
    if "*" in (names := _host_list(value)):
        raise ValueError("* would let any client make the server call any address: list the hosts")
    return names


def _folder_list(value: object) -> list[str]:
    """Reads folders from a list, or from text with commas, and makes their paths absolute."""
    if isinstance(value, str):
        value = json.loads(value) if value.startswith("[") else value.split(",")
    if not all(isinstance(each, str) and each.strip() for each in _as_list(value)):
        raise ValueError("a list of folders is needed")
    return [str(Path(str(each).strip()).expanduser().absolute()) for each in _as_list(value)]


def _not_bool(value: object) -> object:
    """Refuses YAML's `yes` and `no`, which pydantic would take for 1 and 0."""
    if isinstance(value, bool):
        raise ValueError("a number is needed")
    return value


def _synonyms(**synonyms: str) -> BeforeValidator:
    """Lower-cases a word and replaces a synonym. YAML's `no` and `off` arrive as "false"."""
    return BeforeValidator(lambda value: synonyms.get(word := str(value).lower(), word))


class ReplicaRange(NamedTuple):
    """The bounds, both included, between which a deployment autoscales."""

    min: int
    max: int


def read_range(value: object) -> ReplicaRange:
    """Reads a count, or a range as `1-4`, `1..4`, `1:4` or `[1, 4]`."""
    ends = value if isinstance(value, list | tuple) else re.split(r"-|\.\.|:", str(value))
    counts = [str(end).strip() for end in ends]
    if not (1 <= len(counts) <= 2 and all(count.isdecimal() for count in counts)):
        raise ValueError("a count or a range such as 1-4 is needed")
    if int(counts[-1]) < max(int(counts[0]), 1):
        raise ValueError("the most must be at least 1, and no less than the fewest")
    return ReplicaRange(int(counts[0]), int(counts[-1]))


def _count_or_auto(value: object) -> int | str:
    text = str(value).strip().lower().removesuffix(".0")
    if text != "auto" and not (text.isdecimal() and int(text)):
        raise ValueError("a count of at least 1, or auto, is needed")
    return text if text == "auto" else int(text)


def _model_entries(value: object) -> object:
    """Reads a list in which a bare name stands for `{"model": name}`."""
    value = _from_json(value)
    if isinstance(value, list):
        return [{"model": entry} if isinstance(entry, str) else entry for entry in value]
    return value


def _adapter_paths(value: object) -> object:
    """Reads a mapping, or one or more of vLLM's `NAME=PATH` and `{"name": ..., "path": ...}`."""
    if isinstance(value, str):
        text = value.strip()
        is_json = text.startswith(("{", "["))
        value = json.loads(text) if is_json else re.split(r"[, ]+(?=\S+=)", text)
    if isinstance(value, dict) and not {"name", "path"} <= value.keys():
        return value
    named: dict[object, object] = {}
    for entry in _as_list(value):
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


Name = Annotated[str, Field(min_length=1)]
Count = Annotated[int, BeforeValidator(_not_bool), Field(ge=1)]
Seconds = Annotated[float, BeforeValidator(_not_bool), Field(ge=0, le=1e7)]
Milliseconds = Annotated[float, Field(ge=0, le=60_000)]
Fraction = Annotated[float, BeforeValidator(_not_bool), Field(ge=0.01, le=1)]
CountOrAuto = Annotated[int | Literal["auto"], PlainValidator(_count_or_auto)]
Replicas = Annotated[ReplicaRange, BeforeValidator(read_range)]

FROM_JSON = BeforeValidator(_from_json)
JsonObject = Annotated[dict[str, Any], FROM_JSON]
Counts = Annotated[tuple[Count, ...], BeforeValidator(_number_list)]
Hosts = Annotated[tuple[str, ...], BeforeValidator(_host_list)]
MediaHosts = Annotated[tuple[str, ...], BeforeValidator(_media_host_list)]
Folders = Annotated[tuple[str, ...], BeforeValidator(_folder_list)]
Origins = Annotated[tuple[str, ...], BeforeValidator(_origin_list)]
ModelEntries = Annotated[tuple[dict[str, Any], ...], BeforeValidator(_model_entries)]
AdapterPaths = Annotated[dict[Name, Name], BeforeValidator(_adapter_paths)]

Policy = Annotated[PolicyName, BeforeValidator(lambda name: str(name).lower().replace("-", "_"))]
Backend = Annotated[Literal["auto", "native", "transformers", "onnx"], _synonyms()]
Task = Annotated[
    Literal["auto", "generate", "embed", "rerank"], _synonyms(embedding="embed", score="rerank")
]
Device = Annotated[Literal["auto", "cpu", "cuda"], _synonyms(gpu="cuda", **{"cuda:0": "cuda"})]
KvCacheDtype = Annotated[Literal["auto", "fp8"], _synonyms(fp8_e4m3="fp8")]
Quantization = Annotated[
    Literal["fp8", "int8", "w8a8", "int4", "none", "nf4", "fp4", "bnb-int8"],
    _synonyms(false="none", no="none", off="none", **_STORED, **_BITSANDBYTES),
]
Dtype = Annotated[
    Literal["auto", "bfloat16", "float16", "float32"],
    _synonyms(bf16="bfloat16", fp16="float16", half="float16", fp32="float32", float="float32"),
]
