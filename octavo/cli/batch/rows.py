"""Turns the rows of a batch's input into requests, and gives each the `id` of its output line.

An `id` is `batch_req_ROWKEY_REQUESTHASH`, or only `batch_req_ROWKEY` for an invalid row. Output
files outlive a release: a change to either hash would make every answer in them look outdated.
"""

import hashlib
import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import pydantic_core

from octavo.cli.batch.jsonl import Json, Line

ID_PREFIX = "batch_req_"
_DELIVERY_FIELDS = "priority", "stream", "stream_options"  # they do not change the answer
_LOW_PRIORITY = 100
_EMBEDDINGS = "/v1/embeddings"
_PATH_OF_FIELD = {"messages": "/v1/chat/completions", "prompt": "/v1/completions"}
_ROW_FIELDS = "custom_id", "method", "url"  # of a plain row, those that are not sent
_TOKEN_LIMITS = "max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens"
_EXAMPLE = '{"prompt": "..."} or {"messages": [...]}'


class Defaults(NamedTuple):
    """Values for the requests that have none of their own."""

    model: str | None = None
    max_tokens: int | None = None


class Row(NamedTuple):
    """One line of input: a request to send, or the reason why it is not one."""

    line: int
    key: str
    labels: Json  # the fields of the output line that say which row it is for
    request_hash: str | None = None
    path: str = ""
    body: Json | None = None
    problem: str | None = None

    def output_line(self, response: Json | None, error: Json | None) -> Json:
        """Returns what is written to the output for this row."""
        line_id = ID_PREFIX + "_".join(filter(None, (self.key, self.request_hash)))
        return {"id": line_id, **self.labels, "response": response, "error": error}


class RowParser:
    """Parses the lines of one input, in order, and gives each row a key that no other has.

    `occurrence` is told each key that is seen, and returns how many times it has been by now.
    """

    def __init__(
        self, defaults: Defaults, first_model: str, occurrence: Callable[[str], int]
    ) -> None:
        self._defaults, self._first_model, self._occurrence = defaults, first_model, occurrence

    def parse(self, line: Line) -> Row:
        key = row_key(["line", line.number])
        labels: Json = {"custom_id": None, "line": line.number}
        try:
            row = _parse_object(line.text)
            if (custom_id := row.get("custom_id")) is not None:
                key, labels = self._claim(custom_id), {"custom_id": custom_id}
            path, body = _request(row)
            body = self._with_defaults(path, body)
            _require_finite(row if custom_id is None else body)
        except ValueError as error:
            return Row(line.number, key, labels, problem=str(error))
        request = request_hash(path, body)
        if custom_id is None:
            # It is known by its content, so that it may move. Identical rows each get an answer.
            key, labels = row_key([request, self._occurrence(request)]), labels | {"input": row}
        return Row(line.number, key, labels, request, path, body)

    def _claim(self, custom_id: object) -> str:
        """Returns the row key for a custom_id. Refuses one that an earlier row has."""
        if type(custom_id) not in (str, int):
            raise ValueError("custom_id should be a string or an integer")
        if self._occurrence(key := row_key(custom_id)) > 1:
            raise ValueError(f"an earlier line has the custom_id {custom_id!r}")
        return key

    def _with_defaults(self, path: str, body: Json) -> Json:
        """Returns the body with streaming off, and the priority, model and limit filled in."""
        model, max_tokens = self._defaults
        added: Json = {"stream": False}
        if body.get("priority") is None:
            added["priority"] = _LOW_PRIORITY
        if path != _EMBEDDINGS:
            # Naming the model puts it in the request hash, so a rerun notices a change of model.
            model = model or self._first_model
            if max_tokens and all(body.get(name) is None for name in _TOKEN_LIMITS):
                added["max_output_tokens" if path == "/v1/responses" else "max_tokens"] = max_tokens
        if model and body.get("model") in (None, ""):
            added["model"] = model
        return body | added


def _parse_object(text: str) -> Json:
    if text.startswith("["):
        raise ValueError("it is a JSON array, not an object; jq -c '.[]' puts each item on a line")
    if not text.startswith("{"):
        raise ValueError(f"it should be a JSON object such as {_EXAMPLE}, not CSV or plain text")
    try:
        row: Json = pydantic_core.from_json(text)
    except ValueError as error:
        reason = str(error).replace(" at line 1 column ", " at column ")
        reason = reason.replace("must be a string", 'must be in plain double quotes (")')
        raise ValueError(f"it is not JSON: {reason}") from None
    return row


def _request(row: Json) -> tuple[str, Json]:
    """Returns the path and the body of a plain row, or of one in OpenAI's batch format."""
    path, body = row.get("url"), row.get("body")
    if str(row.get("method") or "POST").upper() != "POST":
        raise ValueError("method should be POST")
    if not isinstance(body, dict):
        if body is not None and not _paths_for(row):
            raise ValueError("body should be an object")
        body = {name: value for name, value in row.items() if name not in _ROW_FIELDS}
    if path is None:
        paths = _paths_for(body)
        if not paths:
            fields = ", ".join(map(repr, body)) or "no fields"
            raise ValueError(f"it needs prompt, messages or url, but has {fields}")
        if len(paths) > 1:
            raise ValueError("it has both prompt and messages; remove one, or add a url")
        path = paths[0]
    if not (isinstance(path, str) and re.fullmatch(r"/v1(/\w+)+", path, re.ASCII)):
        raise ValueError("url should be a path such as /v1/chat/completions")
    return path, body


def _paths_for(body: Json) -> list[str]:
    return [path for name, path in _PATH_OF_FIELD.items() if body.get(name) is not None]


def _require_finite(value: Json) -> None:
    try:
        json.dumps(value, allow_nan=False)
    except ValueError:
        raise ValueError("it holds NaN or Infinity, which JSON does not allow; use null") from None


def row_key(identity: Any) -> str:
    """Hashes what a row is known by: its custom_id if it has one."""
    return _hash(json.dumps(identity))


def request_hash(path: str, body: Json) -> str:
    """Hashes a request, whatever its order of keys or its spelling of text and numbers."""
    fields = {k: v for k, v in body.items() if v is not None and k not in _DELIVERY_FIELDS}
    normalized = json.loads(json.dumps(fields), parse_float=_whole_as_int)
    return _hash(json.dumps([path, normalized], sort_keys=True))


def split_id(line_id: str) -> tuple[str, str | None]:
    """Returns the row key and, if the `id` has one, the request hash."""
    key, _, request = line_id.removeprefix(ID_PREFIX).partition("_")
    return key, request or None


def _whole_as_int(literal: str) -> float | int:
    number = float(literal)
    return int(number) if number.is_integer() else number


def _hash(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()
