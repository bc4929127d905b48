"""JSON schemas of many kinds, each named by what a model is asked to describe."""

from typing import Any

Schema = dict[str, Any]
STRING, INTEGER, NUMBER, BOOLEAN = (
    {"type": kind} for kind in ("string", "integer", "number", "boolean")
)


def _object(**properties: Any) -> Schema:
    return {"type": "object", "properties": properties, "required": list(properties)}


def _list(items: Any, **bounds: int) -> Schema:
    return {"type": "array", "items": items, **bounds}


def _between(kind: str, least: float, most: float) -> Schema:
    return {"type": kind, "minimum": least, "maximum": most}


SCHEMAS: dict[str, Schema] = {
    "a person": _object(name=STRING, age=INTEGER),
    "a city": _object(name=STRING, population=INTEGER, capital=BOOLEAN, area=NUMBER),
    "a review's sentiment": _object(label={"enum": ["positive", "neutral", "negative"]}),
    "three colours": _list(STRING, minItems=3, maxItems=3),
    "a shopping list": _object(items=_list(_object(name=STRING, count=INTEGER))),
    "a phone number": _object(phone={"type": "string", "pattern": r"^\d{3}-\d{3}-\d{4}$"}),
    "a meeting": _object(
        title=STRING,
        day={"type": "string", "format": "date"},
        time={"type": "string", "format": "time"},
    ),
    "a user account": _object(
        id={"type": "string", "format": "uuid"}, host={"type": "string", "format": "ipv4"}
    ),
    "a place on a map": _object(lat=_between("number", -90, 90), lon=_between("number", -180, 180)),
    "a film's rating": _object(title=STRING, stars=_between("integer", 1, 5)),
    "an optional nickname": _object(name=STRING, nickname={"type": ["string", "null"]}),
    "a book, with what you know of it": _object(title=STRING)
    | {"properties": {"title": STRING, "author": STRING, "year": INTEGER}},
    "a letter's sender and receiver": _object(
        sender={"$ref": "#/$defs/party"}, receiver={"$ref": "#/$defs/party"}
    )
    | {"$defs": {"party": _object(name=STRING, town=STRING)}},
    "a small tree": _object(value=INTEGER, children=_list({"$ref": "#"}, maxItems=2)),
    "a shape": {
        "anyOf": [
            _object(kind={"const": "circle"}, radius=NUMBER),
            _object(kind={"const": "box"}, width=NUMBER, height=NUMBER),
        ]
    },
    "a pet": {
        "oneOf": [
            _object(kind={"const": kind}, name=STRING) | {"additionalProperties": False}
            for kind in ("cat", "dog")
        ]
    },
    "an employee": {"allOf": [_object(name=STRING), _object(salary=_between("integer", 0, 10**6))]},
    "a name and a score": {
        "type": "array",
        "prefixItems": [STRING, INTEGER],
        "items": False,
        "minItems": 2,
    },
    "prices of fruit": {"type": "object", "additionalProperties": NUMBER, "maxProperties": 4},
    "a short slogan": {"type": "string", "minLength": 5, "maxLength": 60},
    "a two by two matrix": _list(_list(INTEGER, minItems=2, maxItems=2), minItems=2, maxItems=2),
    "a pack size": _object(count={"type": "integer", "multipleOf": 6, "exclusiveMinimum": 0}),
    "a mixed choice": _object(größe={"enum": [1, "zwei", None, [3]]}),
    "the steps of a sum": _object(steps=_list(STRING, minItems=1), answer=NUMBER),
    "anything at all": {"type": "object"},
}
