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
    """null means "left out". Unknown fields are ignored, but known ones are never dropped."""

    model_config = ConfigDict(allow_inf_nan=False)

    # Fields that we cannot honour, each with the values that ask for nothing.
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {}
    # Fields that do not bear on the answer.
    ignored: ClassVar[frozenset[str]] = frozenset()

    @model_validator(mode="before")
    @classmethod
    def _sift(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        body = {key: value for key, value in body.items() if value is not None}
        for key in sorted(body.keys() - cls.model_fields.keys() - cls.ignored):
            if key not in cls.unsupported:
                _log_once(key[:64])
            elif not any(_same(body[key], neutral) for neutral in cls.unsupported[key]):
                raise RequestError(f"{key} is not supported", key, "unsupported_parameter")
        return body


SchemaT = TypeVar("SchemaT", bound=Schema)


def parse(schema: type[SchemaT], body: bytes) -> SchemaT:
    try:
        value = pydantic_core.from_json(body.removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        raise RequestError(f"The body is not valid JSON: {error}", code="invalid_json") from None
    if not isinstance(value, dict):
        raise RequestError("The body must be a JSON object.", code="invalid_json")
    try:
        return schema.model_validate(value)
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        name = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in problem["loc"])[1:]
        message = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "model_type":
            message = "Input should be an object"
        raise RequestError(f"{name}: {message}", name) from None


def _same(value: object, neutral: object) -> bool:
    return value == neutral and isinstance(value, bool) == isinstance(neutral, bool)


def _log_once(key: str) -> None:
    if key not in _logged and len(_logged) < _MOST_LOGGED:
        _logged.add(key)
        logger.warning("ignoring the unknown request field %r", key)
