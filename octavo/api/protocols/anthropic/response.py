"""Writes the response and the stream of Anthropic's /v1/messages."""

from octavo.api.errors import anthropic_error
from octavo.api.protocols.anthropic.request import MessagesBody
from octavo.api.protocols.common.tools import read_arguments
from octavo.api.protocols.common.writer import Block, Blocks, Writer, sse_event
from octavo.errors import RequestError
from octavo.frontend.types import Delta, Generation, Usage
from octavo.tokenizer.types import Json

_STOP_REASONS = {
    "stop": "end_turn",
    "length": "max_tokens",
    "tool_calls": "tool_use",
    "abort": None,  # Anthropic has no word for it
}
# For each kind of block, the type of its deltas and the key of their text.
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesWriter(Writer[MessagesBody]):
    """Writes a message, with a content block for each block of the answer, or its events."""

    def __init__(self, body: MessagesBody, generation: Generation) -> None:
        super().__init__(body, generation)
        self._blocks, self._started = Blocks(), False

    def response(self, choices: list[Delta]) -> Json:
        (choice,) = choices
        content = {"content": list(map(_content, Blocks.of(choice)))}
        return self._message(choice.usage) | content | self._ending(choice)

    def stream_delta(self, delta: Delta) -> str:
        events = [self._start(delta.usage)]
        for change, block, text in self._blocks.add(delta):
            if change == "open":
                start = {"index": block.index, "content_block": _content(block)}
                events.append(sse_event("content_block_start", **start))
            elif change == "grow":
                kind, key = _DELTAS[block.kind]
                added = {"type": kind, key: text}
                events.append(sse_event("content_block_delta", index=block.index, delta=added))
            else:
                events.append(sse_event("content_block_stop", index=block.index))
        if delta.finish_reason:
            ending = self._ending(delta)
            events.append(sse_event("message_delta", delta=ending, usage=_usage(delta.usage)))
        return "".join(events)

    def stream_keep_alive(self) -> str:
        """Returns a real event, since this API's clients time out despite comments."""
        return self._start(self.generation.usage) + sse_event("ping")

    def stream_end(self) -> str:
        return sse_event("message_stop")

    def stream_error(self, error: RequestError) -> str:
        return sse_event("error", error=anthropic_error(error)["error"])

    def _start(self, usage: Usage) -> str:
        """Returns the opening event, if it is still to be sent."""
        if self._started:
            return ""
        self._started = True
        return sse_event("message_start", message=self._message(usage))

    def _message(self, usage: Usage) -> Json:
        """Returns the message as it begins, with no content."""
        return {
            "id": f"msg_{self.generation.id}",
            "type": "message",
            "role": "assistant",
            "model": self.generation.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(usage),
        }

    def _ending(self, delta: Delta) -> Json:
        """Returns the `stop_reason` and the `stop_sequence` of a finished choice."""
        if delta.finish_reason == "stop" and delta.stop in self.generation.requests[0].stops:
            return {"stop_reason": "stop_sequence", "stop_sequence": delta.stop}
        reason = _STOP_REASONS[delta.finish_reason or "stop"]
        allowed = self.generation.sampling.max_tokens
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
    """Returns the usage in Anthropic's form, where cached tokens are not part of `input_tokens`."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }
