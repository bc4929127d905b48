"""Derives pydantic fields from the tunable fields of `SamplingParams`."""

import dataclasses
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, Field, create_model

from octavo.engine.sampling_params import SamplingParams

Model = TypeVar("Model", bound=BaseModel)

_TUNABLE = {field.name: field for field in dataclasses.fields(SamplingParams) if field.metadata}


def with_sampling_fields(
    *validators: object, **defaults: float
) -> Callable[[type[Model]], type[Model]]:
    """Returns a class decorator that adds each tunable field, with its bounds and `validators`.

    A field that `defaults` does not name defaults to None, which means unset.
    """
    fields: dict[str, Any] = {
        name: (
            Annotated[field.type, Field(**field.metadata), *validators] | None,
            defaults.get(name),
        )
        for name, field in _TUNABLE.items()
    }
    return lambda cls: create_model(cls.__name__, __base__=cls, __module__=cls.__module__, **fields)


def sampling_overrides(model: BaseModel) -> dict[str, Any]:
    """Returns the tunable fields that are set, as keywords for `SamplingParams`."""
    return model.model_dump(include=set(_TUNABLE), exclude_none=True)
