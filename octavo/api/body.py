"""Reads a request's JSON into a schema, or says which field is wrong."""

import codecs
import logging
from typing import Any, ClassVar, TypeVar

import pydantic_core
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from octavo.errors import RequestError

logger = logging.getLogger(__name__)

_MOST_LOGGED = 256
_logged: set[str] = set()


class Schema(BaseModel):
    # null means "left out". Unknown fields are ignored, but known ones are never dropped.
    model_config = ConfigDict(allow_inf_nan=False)

    # Fields that we cannot honour, each with the values that ask for nothing.
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {}
    # Fields that do not bear on the answer.
    ignored: ClassVar[frozenset[str]] = frozenset()
    _known: ClassVar[frozenset[str]]

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        names = {field.alias or name for name, field in cls.model_fields.items()}
        cls._known = cls.ignored | names

    @model_validator(mode="before")
    @classmethod
    def _sift(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        body = {key: value for key, value in body.items() if value is not None}
        for key in sorted(body.keys() - cls._known):
            if key not in cls.unsupported:
                _log_once(key[:64])
            elif not any(_same(body[key], neutral) for neutral in cls.unsupported[key]):
                raise RequestError(f"{key} is not supported", key, "unsupported_parameter")
        return body


SchemaT = TypeVar("SchemaT", bound=Schema)


def parse(schema: type[SchemaT], body: bytes) -> SchemaT:
    return validate(schema, read_json(body))


def read_json(body: bytes) -> dict[str, Any]:
    try:
        value = pydantic_core.from_json(body.removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        raise RequestError(f"The body is not valid JSON: {error}", code="invalid_json") from None
    if not isinstance(value, dict):
        raise RequestError("The body must be a JSON object.", code="invalid_json")
    return value


def validate(schema: type[SchemaT], value: dict[str, Any]) -> SchemaT:
    try:
        return schema.model_validate(value)
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        parts = (f"[{p}]" if isinstance(p, int) else f".{p[:64]}" for p in problem["loc"])
        name, message = "".join(parts)[1:], problem["msg"].removeprefix("Value error, ")[:500]
        if problem["type"] == "model_type":
            message = "Input should be an object"
        raise RequestError(f"{name}: {message}", name) from None


def refusal(field: str, reason: str) -> RequestError:
    return RequestError(f"{field}: {reason}", field)


def _same(value: object, neutral: object) -> bool:
    return value == neutral and isinstance(value, bool) == isinstance(neutral, bool)


def _log_once(key: str) -> None:
    if key not in _logged and len(_logged) < _MOST_LOGGED:
        _logged.add(key)
        logger.warning("ignoring the unknown request field %r", key)
