"""`LLMPredictor`: a class for Ray Data's `map_batches`. It needs no import of Ray."""

import asyncio
import json
import math
import os
from collections.abc import Mapping
from typing import Any

import pyarrow

from octavo.errors import InternalError, RequestError, invalid_field
from octavo.frontend.types import GenerationRequest
from octavo.library.inputs import Params, chat_request, completion_request, plain
from octavo.library.local_model import Job, LocalModel, local_settings
from octavo.library.outputs import RequestOutput

# The types are stated, or a batch of failed rows would have other types than the rest.
_COLUMNS = pyarrow.schema(
    {
        "generated_text": pyarrow.large_string(),
        "generated_tokens": pyarrow.list_(pyarrow.int32()),
        "logprobs": pyarrow.list_(pyarrow.float32()),
        "reasoning": pyarrow.large_string(),
        "tool_calls": pyarrow.large_string(),
        "num_input_tokens": pyarrow.int64(),
        "finish_reason": pyarrow.string(),
        "error": pyarrow.string(),
    }
)
_INPUTS = "prompt", "messages", "sampling_params"


class LLMPredictor:
    """Answers the rows of each batch, and adds the answers as columns.

    A row has `prompt` or `messages`, and may have `sampling_params` that override those given
    here. `settings` are those of `LLM`. The call is asynchronous, so Ray Data can hand over the
    next batch before the last one's long answers end.
    """

    def __init__(self, model: str, sampling_params: Params = None, **settings: Any) -> None:
        # Ray sets this to the number of CPUs that it has reserved for the worker.
        threads = {"threads": os.environ.get("OMP_NUM_THREADS")}
        self._params = sampling_params
        self._request({"messages": [{"role": "user", "content": "-"}]})  # or every row would fail
        self._local = LocalModel(local_settings({"model": model} | threads | settings))

    async def __call__(self, batch: Any) -> Any:
        """Takes and returns a batch in the format `numpy` or `pyarrow`."""
        is_table = isinstance(batch, pyarrow.Table)
        names = batch.column_names if is_table else list(batch)
        if not {"prompt", "messages"} & set(names):
            raise invalid_field("batch", f"it has no column prompt or messages, only {names}")
        given = [name for name in _INPUTS if name in names]
        columns = [batch[name].to_pylist() if is_table else batch[name] for name in given]
        results: dict[int, RequestOutput | RequestError] = {}
        jobs = []
        for index, values in enumerate(zip(*columns, strict=True)):
            try:
                request = self._request(dict(zip(given, values, strict=True)))
                jobs.append(Job(index, self._local.seeded(request)))
            except RequestError as error:
                results[index] = error

        def on_done(index: int, result: RequestOutput | RequestError) -> None:
            if isinstance(result, InternalError) and result.code == "engine_died":
                raise result  # no row is at fault
            results[index] = result

        await asyncio.wrap_future(self._local.submit(self._local.answer(jobs, on_done)))
        rows = [_columns(results[index]) for index in range(len(results))]
        added = dict(
            zip(_COLUMNS.names, pyarrow.Table.from_pylist(rows, _COLUMNS).columns, strict=True)
        )
        merged = {name: batch[name] for name in names} | added
        return pyarrow.table(merged) if is_table else merged

    def _request(self, row: Mapping[str, Any]) -> GenerationRequest:
        prompt, messages, own = (_cell(name, row.get(name)) for name in _INPUTS)
        if (prompt is None) == (messages is None):
            raise invalid_field("prompt", "a row needs either this or messages")
        if not isinstance(own := own or {}, dict):
            raise invalid_field("sampling_params", "it must be an object")
        if messages is None:
            request = completion_request(prompt, self._params, **own)
        else:
            request = chat_request(messages, self._params, **own)
        if request.n > 1:
            raise invalid_field("n", "a row has one answer: repeat the row with other seeds")
        return request


def _cell(name: str, value: Any) -> Any:
    """Reads a cell. Messages and parameters may be JSON text, as Arrow needs for mixed types."""
    if name == "prompt" or not isinstance(value, str):
        value = plain(value)
        return None if isinstance(value, float) and math.isnan(value) else _without_nulls(value)
    try:
        return json.loads(value) if value.strip() else None
    except ValueError as error:
        raise invalid_field(name, f"it is text, but not JSON: {error}") from None


def _without_nulls(value: Any) -> Any:
    """Drops the nulls with which Arrow fills the keys that only other rows have."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _columns(result: RequestOutput | RequestError) -> dict[str, Any]:
    if isinstance(result, RequestError):
        return {"error": result.message}
    (answer,) = result.outputs
    scores = answer.logprobs and zip(answer.token_ids, answer.logprobs, strict=True)
    return {
        "generated_text": answer.text,
        "generated_tokens": answer.token_ids,
        "logprobs": scores and [position[token].logprob for token, position in scores],
        "reasoning": answer.reasoning or None,
        "tool_calls": json.dumps(list(map(vars, answer.tool_calls))) if answer.tool_calls else None,
        "num_input_tokens": len(result.prompt_token_ids),
        "finish_reason": answer.finish_reason,
    }
