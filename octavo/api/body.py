"""Reads a request's JSON body into a pydantic schema, or raises a 400 that names the field."""

import codecs
import logging
import re
from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

import pydantic_core
from pydantic import AliasChoices, BaseModel, ConfigDict, Tag, ValidationError, model_validator

from octavo.errors import RequestError, invalid_field

logger = logging.getLogger(__name__)

T = TypeVar("T")

_MAX_LOGGED_FIELDS = 256
_logged_fields: set[str] = set()
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
_HIGH, _LOW = rb"ud[89ab][0-9a-f]{2}", rb"ud[c-f][0-9a-f]{2}"
_LONE_SURROGATE = re.compile(
    rb"\\(?:%b(?!\\%b)|(?<!\\%b\\)%b)" % (_HIGH, _LOW, _HIGH, _LOW), re.IGNORECASE
)

# Fields that cannot be obeyed. Each maps to its neutral values, which ask for nothing and so pass.
Unsupported = dict[str, tuple[object, ...]]
# Annotates a union's first member, whose class's name would otherwise be in an error's `param`.
UNNAMED = Tag("")


class Schema(BaseModel):
    """The base of every JSON object in a request. A null counts as a field that was left out.

    A field that the class declares is obeyed. Any other is refused if it is in `unsupported`,
    passed over if it is in `ignored`, and otherwise passed over and logged once. A class's
    `unsupported` and `ignored` add to those of its bases.
    """

    model_config = ConfigDict(allow_inf_nan=False)

    unsupported: ClassVar[Unsupported] = {}
    ignored: ClassVar[frozenset[str]] = frozenset()  # fields that do not bear on the answer
    accepted: ClassVar[frozenset[str]]  # the names of all declared and ignored fields
    _refused: ClassVar[Unsupported]  # its own `unsupported` and that of its bases
    _synonyms: ClassVar[list[list[str]]]  # the names of each field that has several

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        bases = [base for base in reversed(cls.__mro__) if issubclass(base, Schema)]
        cls._refused = {name: values for b in bases for name, values in b.unsupported.items()}
        cls._synonyms = [
            list(map(str, field.validation_alias.choices))
            for field in cls.model_fields.values()
            if isinstance(field.validation_alias, AliasChoices)
        ]
        names = frozenset(field.alias or name for name, field in cls.model_fields.items())
        cls.accepted = names.union(*cls._synonyms, *(base.ignored for base in bases))

    @classmethod
    def normalized(cls, body: dict[str, Any]) -> dict[str, Any]:
        """Rewrites a body, already free of nulls, before its fields are read. For overriding."""
        return body

    @model_validator(mode="before")
    @classmethod
    def _check_fields(cls, body: Any) -> Any:
        """Refuses unsupported fields and synonyms that disagree, and logs unknown fields."""
        if not isinstance(body, dict):
            return body
        body = cls.normalized(without_nulls(body))
        for key in sorted(body.keys() - cls.accepted):
            if key not in cls._refused:
                _log_once(key[:64])
            elif not any(_same(body[key], neutral) for neutral in cls._refused[key]):
                raise not_supported(key, cls._refused[key])
        for names in cls._synonyms:
            _check_synonyms(body, [name for name in names if name in body])
        return body


SchemaT = TypeVar("SchemaT", bound=Schema)


def read_json(body: bytes) -> dict[str, Any]:
    """Parses a request's body, which must be a JSON object."""
    try:
        value = load_json(body.removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        message = f"The body is not valid JSON in UTF-8: {error}"
        raise RequestError(message, code="invalid_json") from None
    if not isinstance(value, dict):
        raise RequestError("The body must be a JSON object.", code="invalid_json")
    return value


def load_json(text: bytes, **options: Any) -> Any:
    """Parses JSON. Half a surrogate pair, which a client leaves by cutting a string, is U+FFFD."""
    if _SURROGATE.search(text):
        # Once escaped backslashes are respelt, every backslash begins an escape.
        text = _LONE_SURROGATE.sub(rb"\\ufffd", text.replace(rb"\\", rb"\u005c"))
    return pydantic_core.from_json(text, **options)


def validate(schema: type[SchemaT], value: dict[str, Any]) -> SchemaT:
    """Reads parsed JSON into `schema`. The first problem becomes a 400 that names its field."""
    try:
        return schema.model_validate(value)
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        path = (step for step in problem["loc"] if step != UNNAMED.tag)
        parts = (f"[{step}]" if isinstance(step, int) else f".{step[:64]}" for step in path)
        name, message = "".join(parts)[1:], problem["msg"].removeprefix("Value error, ")[:500]
        if problem["type"] == "model_type":
            message = "Input should be an object"
        raise invalid_field(name, message) from None


def not_supported(field: str, neutral: tuple[object, ...] = ()) -> RequestError:
    """Makes the error for a field that cannot be obeyed, except with a `neutral` value."""
    allowed = " or ".join(pydantic_core.to_json(value).decode() for value in neutral)
    message = f"{field} is not supported here" + (f", except as {allowed}" if neutral else "")
    return RequestError(message, field, "unsupported_parameter")


def agreed(values: dict[str, T | None]) -> T | None:
    """Returns the one value of several fields that mean the same. Raises a 400 if they disagree."""
    given = list(without_nulls(values).items())
    for name, value in given[1:]:
        if value != given[0][1]:
            raise invalid_field(name, f"it disagrees with {given[0][0]}")
    return given[0][1] if given else None


def without_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _check_synonyms(body: dict[str, Any], synonyms: list[str]) -> None:
    """Checks that the synonyms in a body agree. An empty one is dropped in favour of the others."""
    filled = [name for name in synonyms if body[name] not in ("", [])]
    if filled and len(synonyms) > 1:
        agreed({n: body[n] if isinstance(body[n], list) else [body[n]] for n in filled})
        for name in set(synonyms) - set(filled):
            del body[name]


def _same(value: object, neutral: object) -> bool:
    """Compares as JSON does, where false is not 0 and true is not 1."""
    return value == neutral and isinstance(value, bool) == isinstance(neutral, bool)


def _log_once(key: str) -> None:
    if key not in _logged_fields and len(_logged_fields) < _MAX_LOGGED_FIELDS:
        _logged_fields.add(key)
        logger.warning("ignoring the unknown request field %r", key)
