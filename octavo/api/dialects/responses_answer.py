"""The answers of /v1/responses."""

import itertools
from typing import Any

from octavo.api.dialects.events import Block, Blocks, named
from octavo.api.dialects.openai_answer import chat_logprobs, error_body
from octavo.api.dialects.responses_request import ResponsesBody
from octavo.api.generation import Delta, Finish, Generation
from octavo.errors import RequestError
from octavo.text.prompts import Json

_PREFIXES = {"text": "msg", "reasoning": "rs", "call": "fc"}
_STREAMS = {"text": "output_text", "reasoning": "reasoning_text", "call": "function_call_arguments"}
_INCOMPLETE = {"length": "max_output_tokens", "abort": "abort"}


class ResponsesWriter:
    def __init__(self, body: ResponsesBody, generation: Generation) -> None:
        self._body, self._generation = body, generation
        self._blocks, self._numbers = Blocks(), itertools.count()
        self._logprobs: list[Json] = []  # of all tokens, given with the text
        self._sent_logprobs = 0
        self._finish: Finish | None = None

    def whole(self, choices: list[Delta]) -> Json:
        (choice,) = choices
        self._blocks.all, self._finish = Blocks.of(choice), choice.finish_reason
        self._logprobs = chat_logprobs(choice.scores)
        return self._response()

    def event(self, delta: Delta) -> str:
        events = []
        if not self._blocks.all and (delta.pieces or delta.finish_reason):
            events += [
                self._event(k, response=self._response()) for k in ("created", "in_progress")
            ]
        self._logprobs += chat_logprobs(delta.scores)
        self._finish = delta.finish_reason
        for change, block, text in self._blocks.add(delta):
            events += self._changed(change, block, text)
        return "".join(events)

    def end(self) -> str:
        return self._event(self._status, response=self._response())

    def error(self, error: RequestError) -> str:
        # The specification has the fields at the top, and the official clients raise on `error`.
        inner = error_body(error)["error"]
        fields = {key: inner[key] for key in ("code", "message", "param")}
        return named("error", sequence_number=next(self._numbers), error=inner, **fields)

    @property
    def _status(self) -> str:
        if self._finish is None:
            return "in_progress"
        return "incomplete" if self._finish in _INCOMPLETE else "completed"

    def _changed(self, change: str, block: Block, text: str) -> list[str]:
        stream, is_call = _STREAMS[block.kind], block.kind == "call"
        place: Json = {"item_id": _id(block), "output_index": block.index}
        place |= {} if is_call else {"content_index": 0}
        if change == "grow":
            if block.kind == "text":
                place["logprobs"] = self._logprobs[self._sent_logprobs :]
                self._sent_logprobs = len(self._logprobs)
            return [self._event(f"{stream}.delta", delta=text, **place)]
        if change == "open":
            item: Json = self._item(block, "in_progress") | ({} if is_call else {"content": []})
            added = [self._event("output_item.added", output_index=block.index, item=item)]
            if not is_call:
                part: Json = self._part(block) | ({"logprobs": []} if block.kind == "text" else {})
                added.append(self._event("content_part.added", part=part, **place))
            return added
        if is_call:
            done = [self._event(f"{stream}.done", name=block.name, arguments=block.text, **place)]
        else:
            scores = {"logprobs": self._logprobs} if block.kind == "text" else {}
            done = [
                self._event(f"{stream}.done", text=block.text, **place, **scores),
                self._event("content_part.done", part=self._part(block), **place),
            ]
        item = self._item(block, self._status if block.last else "completed")
        return [*done, self._event("output_item.done", output_index=block.index, item=item)]

    def _event(self, kind: str, **fields: Any) -> str:
        return named(f"response.{kind}", sequence_number=next(self._numbers), **fields)

    def _part(self, block: Block) -> Json:
        part = {"type": _STREAMS[block.kind], "text": block.text}
        extras = {"annotations": [], "logprobs": self._logprobs}
        return part | extras if block.kind == "text" else part

    def _item(self, block: Block, status: str) -> Json:
        item: Json = {"id": _id(block), "status": status}
        if block.kind == "call":
            call = {"call_id": f"call_{block.id}", "name": block.name, "arguments": block.text}
            return item | {"type": "function_call"} | call
        item["content"] = [self._part(block)]
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant"}
        return item | {"type": "reasoning", "summary": []}

    def _response(self) -> Json:
        body, generation, choice = self._body, self._generation, self._body.tool_choice
        reason = _INCOMPLETE.get(self._finish or "")
        return {
            "id": f"resp_{generation.id}",
            "object": "response",
            "created_at": int(generation.started),
            "model": generation.model,
            "status": self._status,
            "error": None,
            "incomplete_details": reason and {"reason": reason},
            "output": [
                self._item(block, self._status if block.last else "completed")
                for block in self._blocks.all
            ],
            "usage": self._finish and self._usage(),
            "store": False,
            "tool_choice": {"type": "function", "name": choice.tool}
            if choice.type == "function"
            else (choice.allowed_tools or choice).mode,
        } | body.model_dump(
            include={"instructions", "max_output_tokens", "metadata", "parallel_tool_calls"}
            | {"temperature", "tools", "top_p"}
        )

    def _usage(self) -> Json:
        usage = self._generation.usage
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }


def _id(block: Block) -> str:
    return f"{_PREFIXES[block.kind]}_{block.id}"
