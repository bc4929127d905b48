"""The answers of /v1/responses."""

import itertools
import time
from typing import Any

from octavo.api.errors import openai_error, status_of
from octavo.api.protocols.common.events import Block, Blocks, named
from octavo.api.protocols.responses.echo import echo
from octavo.api.protocols.responses.output_items import CALLS, Event, Message, OutputItem, Reasoning
from octavo.api.protocols.responses.request import ResponsesBody
from octavo.errors import RequestError
from octavo.frontend.types import Delta, Finish, Generation, TokenLogprob
from octavo.tokenizer.types import Json

_STATUSES: dict[Finish, str] = {
    "stop": "completed",
    "tool_calls": "completed",
    "length": "incomplete",
    "abort": "cancelled",
}


class ResponsesWriter:
    def __init__(self, body: ResponsesBody, generation: Generation) -> None:
        self._generation, self._tools = generation, body.resolved.tools.defined
        self._echo = echo(body, generation.sampling)
        self._blocks, self._numbers = Blocks(), itertools.count()
        self._items: list[OutputItem] = []
        self._scores: list[TokenLogprob] = []
        self._finish: Finish | None = None
        self._status, self._started = "in_progress", False

    def whole(self, choices: list[Delta]) -> Json:
        (choice,) = choices
        self._note(choice)
        for block in Blocks.of(choice):
            self._close(self._add_item(block))
        return self._response()

    def event(self, delta: Delta) -> str:
        events = [self._start()]
        self._note(delta)
        for change, block, text in self._blocks.add(delta):
            if change == "open":
                item = self._add_item(block)
                events += [self._whole_item("added", item, item.empty_json())]
                events += self._about(item, item.opened())
            elif change == "grow":
                events += self._about(self._items[-1], self._items[-1].grown(text))
            else:
                item = self._items[-1]
                self._close(item)
                events += self._about(item, item.closed())
                events += [self._whole_item("done", item, item.json())]
        return "".join(events)

    def keep_alive(self) -> str:
        return self._start() or self._event("in_progress", response=self._response())

    def end(self) -> str:
        kind = "completed" if self._status == "completed" else "incomplete"
        return self._event(kind, response=self._response())

    def error(self, error: RequestError) -> str:
        """The official clients raise on `error`, and Codex reads only `response.failed`."""
        start, inner = self._start(), openai_error(error)["error"]
        # OpenAI's schema has these fields at the top, and that of Open Responses under `error`.
        fields = {key: inner[key] for key in ("code", "message", "param")}
        event = named("error", sequence_number=next(self._numbers), error=inner, **fields)
        self._status = "failed"
        for item in self._items[-1:]:
            item.status = "incomplete"
        failure = {"error": {"code": _failure_code(error), "message": error.message}}
        return start + event + self._event("failed", response=self._response() | failure)

    def _start(self) -> str:
        """The opening events, if they are still to be sent."""
        if self._started:
            return ""
        self._started = True
        return "".join(
            self._event(k, response=self._response()) for k in ("created", "in_progress")
        )

    def _note(self, delta: Delta) -> None:
        self._scores += delta.logprobs
        self._finish = delta.finish_reason
        if delta.finish_reason:
            self._status = _STATUSES[delta.finish_reason]

    def _add_item(self, block: Block) -> OutputItem:
        if block.kind == "call":
            tool = self._tools[block.name]
            self._items.append(CALLS[tool.type](block, tool))
        elif block.kind == "reasoning":
            self._items.append(Reasoning(block))
        else:
            self._items.append(
                Message(block, self._scores, self._generation.usage.reasoning_tokens)
            )
        return self._items[-1]

    def _close(self, item: OutputItem) -> None:
        block = item.block
        if block.last and block.kind == "call" and self._finish == "stop":
            self._status = "incomplete"  # a whole call would have ended with `tool_calls`
        item.status = "incomplete" if block.last and self._status != "completed" else "completed"

    def _whole_item(self, stage: str, item: OutputItem, json: Json) -> str:
        return self._event(f"output_item.{stage}", output_index=item.block.index, item=json)

    def _about(self, item: OutputItem, events: list[Event]) -> list[str]:
        place = {"item_id": item.id, "output_index": item.block.index}
        return [self._event(kind, **place, **fields) for kind, fields in events]

    def _event(self, kind: str, **fields: Any) -> str:
        return named(f"response.{kind}", sequence_number=next(self._numbers), **fields)

    def _response(self) -> Json:
        generation, status = self._generation, self._status
        return {
            "id": f"resp_{generation.id}",
            "object": "response",
            "created_at": int(generation.started),
            "completed_at": int(time.time()) if status == "completed" else None,
            "model": generation.model,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"}
            if self._finish == "length"
            else None,
            "output": [item.json() for item in self._items],
            "usage": self._usage(),
        } | self._echo

    def _usage(self) -> Json:
        usage = self._generation.usage
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }


def _failure_code(error: RequestError) -> str:
    """One of the few that OpenAI's schema allows. Codex retries all but `invalid_prompt`."""
    if status_of(error) == 429:
        return "rate_limit_exceeded"
    return "invalid_prompt" if status_of(error) < 500 else "server_error"
