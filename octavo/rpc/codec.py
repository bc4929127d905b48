"""Turns messages into msgpack and back. The receiver names the type that it expects."""

import dataclasses
import enum
import functools
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import msgpack
import msgspec

from octavo import errors
from octavo.errors import RequestError

Argument = TypeVar("Argument")
Reply = TypeVar("Reply")
Record = TypeVar("Record")
# A list of records of one class, in which each has only the fields that differ from the last's.
Differences = list[dict[str, Any]]

_ERROR_CLASSES = {
    name: value
    for name, value in vars(errors).items()
    if isinstance(value, type) and issubclass(value, RequestError)
}


@dataclasses.dataclass(frozen=True)
class Method(Generic[Argument, Reply]):
    """Declares a remote method: its name, and the types of its argument and of each reply."""

    name: str
    argument: type[Argument]
    reply: type[Reply]


class _Extension(enum.IntEnum):
    """The values that msgpack has no type for."""

    LONG_INTEGER = 0  # beyond 64 bits, as JSON allows
    ERROR_CLASS = 1
    ERROR = 2


def pack(value: Any) -> bytes:
    packed: bytes = msgpack.packb(
        value, default=_to_plain, unicode_errors="surrogatepass", buf_size=512
    )
    return packed


def unpack(packed: bytes | bytearray, kind: Any = Any) -> Any:
    """Returns a packed value as the type `kind`. Raises `ValueError` if it does not fit."""
    plain = msgpack.unpackb(
        packed, ext_hook=_from_extension, unicode_errors="surrogatepass", strict_map_key=False
    )
    return plain if kind is Any else msgspec.convert(plain, kind)


def differences(records: Sequence[Any]) -> Differences:
    """Leaves out each field that is the same object as in the record before.

    The choices of a request share a prompt and a grammar, which are then sent once.
    """
    names = _field_types(type(records[0]))
    return [
        {
            name: getattr(record, name)
            for name in names
            if not index or getattr(record, name) is not getattr(records[index - 1], name)
        }
        for index, record in enumerate(records)
    ]


def from_differences(kind: type[Record], rows: Iterable[dict[str, Any]]) -> list[Record]:
    """Rebuilds the records that `differences` was given. They share the same fields again."""
    types, fields, records = _field_types(kind), {}, []
    for row in rows:
        for name, value in row.items():
            fields[name] = msgspec.convert(value, types[name])
        records.append(kind(**fields))
    return records


_field_types: Callable[[type], dict[str, Any]] = functools.cache(typing.get_type_hints)


def _to_plain(value: Any) -> Any:
    if isinstance(value, type):
        return _pack_error_class(value)
    if isinstance(value, RequestError):
        fields = value.message, value.param, value.code, value.overflow
        return msgpack.ExtType(_Extension.ERROR, pack((type(value), *fields)))
    if isinstance(value, set | frozenset):
        return list(value)
    if isinstance(value, int):
        return msgpack.ExtType(_Extension.LONG_INTEGER, hex(value).encode())
    if isinstance(value, Mapping):
        return dict(value)
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


@functools.cache
def _pack_error_class(kind: type[RequestError]) -> Any:
    return msgpack.ExtType(_Extension.ERROR_CLASS, kind.__name__.encode())


def _from_extension(code: int, data: bytes) -> Any:
    if code == _Extension.ERROR_CLASS:
        return _ERROR_CLASSES[data.decode()]
    if code == _Extension.LONG_INTEGER:
        return int(data, 16)
    kind, message, param, error_code, overflow = unpack(data)
    return kind(message, param, error_code, overflow and tuple(overflow))
