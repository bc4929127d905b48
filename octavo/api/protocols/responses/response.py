"""Writes the response and the stream of /v1/responses."""

import itertools
import time
from typing import Any

from octavo.api.errors import openai_error, status_of
from octavo.api.protocols.common.writer import Block, Blocks, Writer, sse_event
from octavo.api.protocols.responses import output_items
from octavo.api.protocols.responses.input_items import TextFormat
from octavo.api.protocols.responses.output_items import Event, OutputItem
from octavo.api.protocols.responses.request import ResponsesBody
from octavo.engine.sampling_params import SamplingParams
from octavo.errors import RequestError
from octavo.frontend.types import Delta, Finish, Generation, TokenLogprob
from octavo.tokenizer.types import Json

_STATUSES: dict[Finish, str] = {
    "stop": "completed",
    "tool_calls": "completed",
    "length": "incomplete",
    "abort": "cancelled",
}
_EFFORTS = "none", "low", "medium", "high", "xhigh"  # all that Open Responses allows
_BARE_FUNCTION = {"type": "function", "description": None, "parameters": None, "strict": False}


class ResponsesWriter(Writer[ResponsesBody]):
    """Writes a response object, with an output item for each block, or its numbered events."""

    def __init__(self, body: ResponsesBody, generation: Generation) -> None:
        super().__init__(body, generation)
        self._echo = _echo(body, generation.sampling)
        self._blocks, self._sequence_numbers = Blocks(), itertools.count()
        self._items: list[OutputItem] = []
        self._all_logprobs: list[TokenLogprob] = []
        self._finish: Finish | None = None
        self._status, self._started = "in_progress", False

    def response(self, choices: list[Delta]) -> Json:
        (choice,) = choices
        self._record(choice)
        for block in Blocks.of(choice):
            self._close(self._add_item(block))
        return self._response()

    def stream_delta(self, delta: Delta) -> str:
        events = [self._start()]
        self._record(delta)
        for change, block, text in self._blocks.add(delta):
            if change == "open":
                item = self._add_item(block)
                events += [self._item_event("added", item, item.empty_json())]
                events += self._events_of(item, item.opened())
            elif change == "grow":
                events += self._events_of(self._items[-1], self._items[-1].grown(text))
            else:
                item = self._items[-1]
                self._close(item)
                events += self._events_of(item, item.closed())
                events += [self._item_event("done", item, item.json())]
        return "".join(events)

    def stream_keep_alive(self) -> str:
        """Returns a real event, since this API's clients time out despite comments."""
        return self._start() or self._event("in_progress", response=self._response())

    def stream_end(self) -> str:
        kind = "completed" if self._status == "completed" else "incomplete"
        return self._event(kind, response=self._response())

    def stream_error(self, error: RequestError) -> str:
        """Returns `error`, on which the official clients raise, and `response.failed` for Codex."""
        start, inner = self._start(), openai_error(error)["error"]
        # OpenAI's schema has these fields at the top, and that of Open Responses under `error`.
        fields = {key: inner[key] for key in ("code", "message", "param")}
        event = sse_event(
            "error", sequence_number=next(self._sequence_numbers), error=inner, **fields
        )
        self._status = "failed"
        if self._items:
            self._items[-1].status = "incomplete"
        failure = {"error": {"code": _failure_code(error), "message": error.message}}
        return start + event + self._event("failed", response=self._response() | failure)

    def _start(self) -> str:
        """Returns the opening events, if they are still to be sent."""
        if self._started:
            return ""
        self._started = True
        response = self._response()
        return "".join(self._event(kind, response=response) for kind in ("created", "in_progress"))

    def _record(self, delta: Delta) -> None:
        """Keeps the delta's logprobs, and its finish reason as the response's status."""
        self._all_logprobs += delta.logprobs
        self._finish = delta.finish_reason
        if delta.finish_reason:
            self._status = _STATUSES[delta.finish_reason]

    def _add_item(self, block: Block) -> OutputItem:
        if block.kind == "call":
            tool = self.body.resolved.tools.defined[block.name]
            self._items.append(output_items.CALL_ITEMS[tool.type](block, tool))
        elif block.kind == "reasoning":
            self._items.append(output_items.ReasoningItem(block))
        else:
            skipped = self.generation.usage.reasoning_tokens
            self._items.append(output_items.MessageItem(block, self._all_logprobs, skipped))
        return self._items[-1]

    def _close(self, item: OutputItem) -> None:
        """Gives a finished item its status."""
        block = item.block
        if block.last and block.kind == "call" and self._finish == "stop":
            self._status = "incomplete"  # a whole call would have ended with `tool_calls`
        item.status = "incomplete" if block.last and self._status != "completed" else "completed"

    def _item_event(self, stage: str, item: OutputItem, json: Json) -> str:
        return self._event(f"output_item.{stage}", output_index=item.block.index, item=json)

    def _events_of(self, item: OutputItem, events: list[Event]) -> list[str]:
        where = {"item_id": item.id, "output_index": item.block.index}
        return [self._event(kind, **where, **fields) for kind, fields in events]

    def _event(self, kind: str, **fields: Any) -> str:
        return sse_event(f"response.{kind}", sequence_number=next(self._sequence_numbers), **fields)

    def _response(self) -> Json:
        """Returns the response object as it is so far."""
        generation, status = self.generation, self._status
        incomplete = {"reason": "max_output_tokens"} if self._finish == "length" else None
        return {
            "id": f"resp_{generation.id}",
            "object": "response",
            "created_at": int(generation.started),
            "completed_at": int(time.time()) if status == "completed" else None,
            "model": generation.model,
            "status": status,
            "error": None,
            "incomplete_details": incomplete,
            "output": [item.json() for item in self._items],
            "usage": self._usage(),
        } | self._echo

    def _usage(self) -> Json:
        usage = self.generation.usage
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }


def _failure_code(error: RequestError) -> str:
    """Returns one of the few codes of OpenAI's schema. Codex retries all but `invalid_prompt`."""
    if status_of(error) == 429:
        return "rate_limit_exceeded"
    return "invalid_prompt" if status_of(error) < 500 else "server_error"


def _echo(body: ResponsesBody, sampling: SamplingParams) -> Json:
    """Returns the fields that repeat the request, in forms that every published schema takes."""
    resolved = body.resolved
    effort = resolved.effort if resolved.effort in _EFFORTS else None
    return {
        "instructions": body.instructions,
        "tools": [_BARE_FUNCTION | spec["function"] for spec in resolved.tools.specs],
        "tool_choice": _echo_tool_choice(body),
        "parallel_tool_calls": body.parallel_tool_calls,
        "text": {"format": _echo_format(resolved.format)},
        "reasoning": {"effort": effort, "summary": None},
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "top_logprobs": body.top_logprobs,
        "max_output_tokens": body.max_output_tokens,
        "max_tool_calls": body.max_tool_calls,
        "metadata": body.metadata,
        "prompt_cache_key": body.prompt_cache_key,
        "safety_identifier": body.safety_identifier,
        "previous_response_id": None,
        "truncation": "disabled",
        "store": False,
        "background": False,
        "service_tier": "default",
    }


def _echo_tool_choice(body: ResponsesBody) -> str | Json:
    choice, allowed_tools = body.tool_choice, body.resolved.allowed_tools
    if not (allowed_tools and allowed_tools.names):
        return choice.mode
    functions = [{"type": "function", "name": name} for name in allowed_tools.names]
    if choice.type != "allowed_tools" and len(functions) == 1:
        return functions[0]
    mode = "required" if allowed_tools.required else "auto"
    return {"type": "allowed_tools", "mode": mode, "tools": functions}


def _echo_format(form: TextFormat) -> Json:
    if form.type != "json_schema":
        return {"type": form.type}
    named = form.json_schema or form
    about = {"name": form.name, "description": form.description or ""}
    return {"type": form.type, "schema": named.schema_, "strict": bool(named.strict)} | about
