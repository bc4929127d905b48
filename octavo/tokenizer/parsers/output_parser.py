"""Runs the reasoning parser and then the tool parser over an answer, chunk by chunk."""

from collections.abc import Generator

from octavo.tokenizer.parsers.channel_parser import parse_messages
from octavo.tokenizer.parsers.reasoning_parser import parse_reasoning
from octavo.tokenizer.parsers.text_stream import ParseStep, TextStream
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
        form, channels = syntax.tool_call_format, syntax.reasoning_format.channels
        if channels and syntax.reasoning != "none":
            has_calls = yield from parse_messages(stream, syntax, channels, self._end_reasoning)
            self._end_reasoning()
        else:
            has_calls = yield from self._parse_until_calls(stream, syntax)
        if form and has_calls:
            # From the first call on, whatever is not a call is dropped.
            openings = form.before_name, form.separator or form.before_name
            while (yield from stream.read_past_any(openings)):
                self.has_tool_calls = yield from parse_tool_call(stream, form, syntax)

    def _parse_until_calls(self, stream: TextStream, syntax: OutputSyntax) -> ParseStep:
        """Emits the reasoning and the text, and returns whether tool calls follow."""
        if (yield from parse_reasoning(stream, syntax)):
            self._end_reasoning()
            yield from stream.skip_space()
        else:
            self.reasoning_end = 0
        if syntax.tool_call_format and (
            yield from find_tool_calls(stream, syntax.tool_call_format)
        ):
            return True
        yield from stream.read_rest(stream.writer("text"))
        return False

    def _end_reasoning(self) -> None:
        if self.reasoning_end is None:
            self.reasoning_end = self._length - len(self._stream.buffer)
