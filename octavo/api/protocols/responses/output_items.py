"""The output items of /v1/responses. Each kind gives its JSON, and the events that stream it."""

import abc
import bisect

from octavo.api.protocols.common.events import Block
from octavo.api.protocols.common.fields import read_arguments
from octavo.api.protocols.openai.response import chat_logprobs
from octavo.api.protocols.openai.tools import CUSTOM_INPUT
from octavo.api.protocols.responses.tools import ClientTool
from octavo.frontend.types import TokenLogprob
from octavo.tokenizer.types import Json

Event = tuple[str, Json]  # its type without `response.`, and its own fields


class OutputItem(abc.ABC):
    """A view of one block of the answer, which may still grow."""

    prefix: str  # of the id

    def __init__(self, block: Block) -> None:
        self.block, self.id = block, f"{self.prefix}_{block.id}"
        self.status = "in_progress"

    def json(self) -> Json:
        return {"id": self.id, "status": self.status} | self._fields()

    def empty_json(self) -> Json:
        """The item as it is announced, before any of its events."""
        return self.json()

    def opened(self) -> list[Event]:
        return []

    @abc.abstractmethod
    def grown(self, text: str) -> list[Event]: ...

    @abc.abstractmethod
    def closed(self) -> list[Event]: ...

    @abc.abstractmethod
    def _fields(self) -> Json: ...


class Message(OutputItem):
    prefix = "msg"

    def __init__(self, block: Block, scores: list[TokenLogprob], thought_tokens: int) -> None:
        """`scores` has those of the whole answer so far, and the writer adds to it."""
        super().__init__(block)
        self._scores = scores
        self._first, self._start = _start_of_text(scores, thought_tokens)
        self._sent_tokens, self._sent_characters = self._first, 0

    def empty_json(self) -> Json:
        return self.json() | {"content": []}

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
        return [
            ("output_text.done", whole),
            ("content_part.done", {"content_index": 0, "part": part}),
        ]

    def _fields(self) -> Json:
        return {"type": "message", "role": "assistant", "content": [self._part()]}

    def _part(self) -> Json:
        extras = {"annotations": [], "logprobs": self._logprobs(self._first, len(self.block.text))}
        return {"type": "output_text", "text": self.block.text} | extras

    def _logprobs(self, first: int, length: int) -> list[Json]:
        """Of the tokens from `first` on that begin within the text's first `length` characters."""
        end = bisect.bisect_left(self._scores, self._start + length, key=lambda score: score.offset)
        return chat_logprobs(self._scores[first:end])


def _start_of_text(scores: list[TokenLogprob], thought_tokens: int) -> tuple[int, int]:
    """The text's first token and character in the answer, past a thought and the space after it."""
    if not thought_tokens:
        return 0, 0
    for place, score in enumerate(scores[thought_tokens:], thought_tokens):
        if visible := score.token.lstrip():
            return place, score.offset + len(score.token) - len(visible)
    return len(scores), 0


class Reasoning(OutputItem):
    """Streams as a summary: OpenAI and Open Responses differ on the events of `content`."""

    prefix = "rs"

    def empty_json(self) -> Json:
        return self.json() | {"summary": [], "content": []}

    def opened(self) -> list[Event]:
        return [("reasoning_summary_part.added", {"summary_index": 0, "part": self._part()})]

    def grown(self, text: str) -> list[Event]:
        return [("reasoning_summary_text.delta", {"summary_index": 0, "delta": text})]

    def closed(self) -> list[Event]:
        return [
            ("reasoning_summary_text.done", {"summary_index": 0, "text": self.block.text}),
            ("reasoning_summary_part.done", {"summary_index": 0, "part": self._part()}),
        ]

    def _fields(self) -> Json:
        content = [{"type": "reasoning_text", "text": self.block.text}]
        return {"type": "reasoning", "summary": [self._part()], "content": content}

    def _part(self) -> Json:
        return {"type": "summary_text", "text": self.block.text}


class Call(OutputItem):
    def __init__(self, block: Block, tool: ClientTool) -> None:
        super().__init__(block)
        self._call_id = f"call_{block.id}"
        self._names = {"name": tool.name} | (
            {"namespace": tool.namespace} if tool.namespace else {}
        )


class FunctionCall(Call):
    prefix = "fc"

    def grown(self, text: str) -> list[Event]:
        return [("function_call_arguments.delta", {"delta": text})]

    def closed(self) -> list[Event]:
        whole = {"name": self._names["name"], "arguments": self.block.text}
        return [("function_call_arguments.done", whole)]

    def _fields(self) -> Json:
        call = {"call_id": self._call_id, "arguments": self.block.text}
        return {"type": "function_call"} | self._names | call


class CustomCall(Call):
    """The model writes the input as a JSON string, and the client gets it unquoted."""

    prefix = "ctc"
    _sent = 0  # characters

    def grown(self, text: str) -> list[Event]:
        # Half of a surrogate pair reads as U+FFFD until the other half comes.
        return self._deltas(self._input().rstrip("\ufffd"))

    def closed(self) -> list[Event]:
        whole = self._input()
        return [*self._deltas(whole), ("custom_tool_call_input.done", {"input": whole})]

    def _deltas(self, known: str) -> list[Event]:
        new = known[self._sent :]
        self._sent += len(new)
        return [("custom_tool_call_input.delta", {"delta": new})] if new else []

    def _fields(self) -> Json:
        call = {"call_id": self._call_id, "input": self._input()}
        return {"type": "custom_tool_call"} | self._names | call

    def _input(self) -> str:
        return str(read_arguments(self.block.text).get(CUSTOM_INPUT, ""))


class SearchCall(Call):
    """Its arguments have no events of their own."""

    prefix = "tsc"

    def grown(self, text: str) -> list[Event]:
        return []

    def closed(self) -> list[Event]:
        return []

    def _fields(self) -> Json:
        call = {"call_id": self._call_id, "arguments": read_arguments(self.block.text)}
        return {"type": "tool_search_call", "execution": "client"} | call


CALLS: dict[str, type[Call]] = {
    "function": FunctionCall,
    "custom": CustomCall,
    "tool_search": SearchCall,
}
