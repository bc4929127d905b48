"""The answers and errors of /v1/messages."""

from octavo.api.errors import anthropic_error
from octavo.api.protocols.anthropic.request import MessagesBody
from octavo.api.protocols.common.events import Block, Blocks, named
from octavo.api.protocols.common.fields import read_arguments
from octavo.errors import RequestError
from octavo.frontend.types import Delta, Generation, Usage
from octavo.tokenizer.types import Json

_STOP_REASONS = {
    "stop": "end_turn",
    "length": "max_tokens",
    "tool_calls": "tool_use",
    "abort": None,  # Anthropic has no word for it
}
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesWriter:
    def __init__(self, body: MessagesBody, generation: Generation) -> None:
        self._generation, self._blocks = generation, Blocks()
        self._started = False

    def whole(self, choices: list[Delta]) -> Json:
        (choice,) = choices
        content = {"content": list(map(_content, Blocks.of(choice)))}
        return self._message(choice.usage) | content | self._ending(choice)

    def event(self, delta: Delta) -> str:
        events = [self._start(delta.usage)]
        for change, block, text in self._blocks.add(delta):
            if change == "open":
                start = {"index": block.index, "content_block": _content(block)}
                events.append(named("content_block_start", **start))
            elif change == "grow":
                kind, key = _DELTAS[block.kind]
                growth = {"type": kind, key: text}
                events.append(named("content_block_delta", index=block.index, delta=growth))
            else:
                events.append(named("content_block_stop", index=block.index))
        if delta.finish_reason:
            ending = self._ending(delta)
            events.append(named("message_delta", delta=ending, usage=_usage(delta.usage)))
        return "".join(events)

    def keep_alive(self) -> str:
        return self._start(self._generation.usage) + named("ping")

    def end(self) -> str:
        return named("message_stop")

    def error(self, error: RequestError) -> str:
        return named("error", error=anthropic_error(error)["error"])

    def _start(self, usage: Usage) -> str:
        """The opening event, if it is still to be sent."""
        if self._started:
            return ""
        self._started = True
        return named("message_start", message=self._message(usage))

    def _message(self, usage: Usage) -> Json:
        return {
            "id": f"msg_{self._generation.id}",
            "type": "message",
            "role": "assistant",
            "model": self._generation.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(usage),
        }

    def _ending(self, delta: Delta) -> Json:
        if delta.finish_reason == "stop" and delta.stop in self._generation.requests[0].stops:
            return {"stop_reason": "stop_sequence", "stop_sequence": delta.stop}
        reason = _STOP_REASONS[delta.finish_reason or "stop"]
        allowed = self._generation.sampling.max_tokens
        if delta.finish_reason == "length" and delta.usage.completion_tokens < allowed:
            reason = "model_context_window_exceeded"
        return {"stop_reason": reason, "stop_sequence": None}


def _content(block: Block) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": block.id}
    call = {"id": f"toolu_{block.id}", "name": block.name, "input": read_arguments(block.text)}
    return {"type": "tool_use"} | call


def _usage(usage: Usage) -> Json:
    """Anthropic counts cached tokens apart from the input."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }
