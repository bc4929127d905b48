"""Runs the reasoning parser and then the tool parser over an answer, chunk by chunk."""

from collections.abc import Generator

from octavo.tokenizer.parsers.reasoning_parser import parse_reasoning
from octavo.tokenizer.parsers.text_stream import TextStream
from octavo.tokenizer.parsers.tool_parser import find_tool_calls, parse_tool_call
from octavo.tokenizer.types import OutputSyntax, Piece


class OutputParser:
    """Splits one answer into pieces of reasoning, text and tool calls.

    The pieces join to the same result however the text is cut into chunks, so streamed and whole
    responses agree.
    """

    def __init__(self, syntax: OutputSyntax) -> None:
        self._stream = TextStream()
        self._length = 0  # of all the text so far
        self._steps = self._parse(self._stream, syntax)
        self.has_tool_calls = False  # at the end: whether there are calls, and the last is complete
        # The offset just past the reasoning's end mark: None until known, 0 without reasoning.
        self.reasoning_end: int | None = None

    def feed(self, text: str, final: bool = False) -> list[Piece]:
        """Takes the next chunk of the answer, and returns the pieces that are now certain."""
        stream = self._stream
        stream.buffer += text
        stream.final = final
        self._length += len(text)
        next(self._steps, None)
        pieces, stream.pieces = stream.pieces, []
        return pieces

    def _parse(self, stream: TextStream, syntax: OutputSyntax) -> Generator[None, None, None]:
        if (yield from parse_reasoning(stream, syntax)):
            self.reasoning_end = self._length - len(stream.buffer)
            yield from stream.skip_space()
        else:
            self.reasoning_end = 0
        form = syntax.tool_call_format
        if form and (yield from find_tool_calls(stream, form)):
            # From the first call on, whatever is not a call is dropped.
            while (yield from stream.read_past(form.before_name)):
                self.has_tool_calls = yield from parse_tool_call(stream, form, syntax)
        else:
            yield from stream.read_until((), stream.writer("text"))
