"""The output items of /v1/responses. Each kind gives its JSON, and the events that stream it."""

import bisect

from octavo.api.body import without_nulls
from octavo.api.protocols.common.tools import CUSTOM_INPUT, read_arguments
from octavo.api.protocols.common.writer import Block
from octavo.api.protocols.openai.response import chat_logprobs
from octavo.api.protocols.responses.tools import ClientTool
from octavo.frontend.types import TokenLogprob
from octavo.tokenizer.types import Json

Event = tuple[str, Json]  # its type without `response.`, and its own fields


class OutputItem:
    """One output item: a view of a block of the answer, which may still grow."""

    id_prefix: str
    emptied: tuple[str, ...] = ()  # the lists that are empty in its announcement

    def __init__(self, block: Block) -> None:
        self.block, self.id = block, f"{self.id_prefix}_{block.id}"
        self.status = "in_progress"

    def json(self) -> Json:
        """Returns the item as it is so far. Each kind adds its own fields."""
        return {"id": self.id, "status": self.status}

    def empty_json(self) -> Json:
        """Returns the item as it is announced, before any of its events."""
        return self.json() | {name: [] for name in self.emptied}

    def opened(self) -> list[Event]:
        """Returns the events that follow the item's announcement."""
        return []

    def grown(self, text: str) -> list[Event]:
        """Returns the events for `text`, which the block has just gained."""
        return []

    def closed(self) -> list[Event]:
        """Returns the events that come before the item's `output_item.done`."""
        return []


class MessageItem(OutputItem):
    """The answer's text, with its logprobs."""

    id_prefix = "msg"
    emptied = ("content",)

    def __init__(self, block: Block, logprobs: list[TokenLogprob], reasoning_tokens: int) -> None:
        """`logprobs` has those of the whole answer so far, and the writer appends to it."""
        super().__init__(block)
        self._all_logprobs = logprobs
        self._first, self._start = _start_of_text(logprobs, reasoning_tokens)
        self._sent_tokens, self._sent_characters = self._first, 0

    def opened(self) -> list[Event]:
        part: Json = self._part() | {"logprobs": []}
        return [("content_part.added", {"content_index": 0, "part": part})]

    def grown(self, text: str) -> list[Event]:
        self._sent_characters += len(text)
        logprobs = self._logprobs(self._sent_tokens, self._sent_characters)
        self._sent_tokens += len(logprobs)
        return [("output_text.delta", {"content_index": 0, "delta": text, "logprobs": logprobs})]

    def closed(self) -> list[Event]:
        part = self._part()
        whole = {"content_index": 0, "text": part["text"], "logprobs": part["logprobs"]}
        done = {"content_index": 0, "part": part}
        return [("output_text.done", whole), ("content_part.done", done)]

    def json(self) -> Json:
        return super().json() | {"type": "message", "role": "assistant", "content": [self._part()]}

    def _part(self) -> Json:
        extras = {"annotations": [], "logprobs": self._logprobs(self._first, len(self.block.text))}
        return {"type": "output_text", "text": self.block.text} | extras

    def _logprobs(self, first: int, length: int) -> list[Json]:
        """Returns those of the tokens from `first` on that begin before character `length`."""
        end = bisect.bisect_left(
            self._all_logprobs, self._start + length, key=lambda each: each.offset
        )
        return chat_logprobs(self._all_logprobs[first:end])


def _start_of_text(logprobs: list[TokenLogprob], reasoning_tokens: int) -> tuple[int, int]:
    """Returns the text's first token and character, after any reasoning and white space."""
    if not reasoning_tokens:
        return 0, 0
    for index, each in enumerate(logprobs[reasoning_tokens:], reasoning_tokens):
        if visible := each.token.lstrip():
            return index, each.offset + len(each.token) - len(visible)
    return len(logprobs), 0


class ReasoningItem(OutputItem):
    """The model's reasoning.

    It streams as a summary, because OpenAI and Open Responses differ on the events of `content`.
    """

    id_prefix = "rs"
    emptied = "summary", "content"

    def opened(self) -> list[Event]:
        return [("reasoning_summary_part.added", {"summary_index": 0, "part": self._part()})]

    def grown(self, text: str) -> list[Event]:
        return [("reasoning_summary_text.delta", {"summary_index": 0, "delta": text})]

    def closed(self) -> list[Event]:
        return [
            ("reasoning_summary_text.done", {"summary_index": 0, "text": self.block.text}),
            ("reasoning_summary_part.done", {"summary_index": 0, "part": self._part()}),
        ]

    def json(self) -> Json:
        content = [{"type": "reasoning_text", "text": self.block.text}]
        return super().json() | {"type": "reasoning", "summary": [self._part()], "content": content}

    def _part(self) -> Json:
        return {"type": "summary_text", "text": self.block.text}


class Call(OutputItem):
    """The base of the items that are a tool call."""

    def __init__(self, block: Block, tool: ClientTool) -> None:
        super().__init__(block)
        self._call_id = f"call_{block.id}"
        self._names = without_nulls({"name": tool.name, "namespace": tool.namespace})


class FunctionCall(Call):
    """A call of a function. Its arguments stream as JSON text."""

    id_prefix = "fc"

    def grown(self, text: str) -> list[Event]:
        return [("function_call_arguments.delta", {"delta": text})]

    def closed(self) -> list[Event]:
        whole = {"name": self._names["name"], "arguments": self.block.text}
        return [("function_call_arguments.done", whole)]

    def json(self) -> Json:
        call = {"call_id": self._call_id, "arguments": self.block.text}
        return super().json() | {"type": "function_call"} | self._names | call


class CustomCall(Call):
    """A call of a custom tool. The model writes a JSON string, and the client gets it unquoted."""

    id_prefix = "ctc"
    _sent = 0  # characters

    def grown(self, text: str) -> list[Event]:
        # Half of a surrogate pair reads as U+FFFD until the other half comes.
        return self._deltas(self._input().rstrip("\ufffd"))

    def closed(self) -> list[Event]:
        whole = self._input()
        return [*self._deltas(whole), ("custom_tool_call_input.done", {"input": whole})]

    def _deltas(self, known: str) -> list[Event]:
        """Returns the event for the part of `known` that has not been sent, if there is any."""
        new = known[self._sent :]
        self._sent += len(new)
        return [("custom_tool_call_input.delta", {"delta": new})] if new else []

    def json(self) -> Json:
        call = {"call_id": self._call_id, "input": self._input()}
        return super().json() | {"type": "custom_tool_call"} | self._names | call

    def _input(self) -> str:
        return str(read_arguments(self.block.text).get(CUSTOM_INPUT, ""))


class SearchCall(Call):
    """A call of the tool search. Its arguments have no events of their own."""

    id_prefix = "tsc"

    def json(self) -> Json:
        call = {"call_id": self._call_id, "arguments": read_arguments(self.block.text)}
        return super().json() | {"type": "tool_search_call", "execution": "client"} | call


CALL_ITEMS: dict[str, type[Call]] = {
    "function": FunctionCall,
    "custom": CustomCall,
    "tool_search": SearchCall,
}
