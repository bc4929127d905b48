"""Parses tool calls in any format of `chat_formats`, and streams their arguments as JSON.

The grammar holds the model to the same format, so a call is always well formed. It may still be cut
off, by `max_tokens` or a stop string.

A function that returns `ParseStep` is a generator: it yields to wait for more text, and what its
docstring says it returns is the value of `yield from`.
"""

import re

from octavo.tokenizer.chat_formats import ToolCallFormat, XmlArguments
from octavo.tokenizer.literals import escape
from octavo.tokenizer.parsers.literal_parser import parse_literals
from octavo.tokenizer.parsers.text_stream import ParseStep, TextStream
from octavo.tokenizer.types import OutputSyntax, Piece, ValueEncoding

_JSON_PUNCTUATION = re.compile(r'[\\"{}]')  # all that decides where an object ends


def find_tool_calls(stream: TextStream, form: ToolCallFormat) -> ParseStep:
    """Returns whether the answer has calls. Emits the text before them, if the format has any."""
    if form.after_text:
        return stream.read_until(form.triggers, stream.writer("text"), trim=True)
    return stream.starts_with(form.triggers)


def parse_tool_call(stream: TextStream, form: ToolCallFormat, syntax: OutputSyntax) -> ParseStep:
    """Emits the call whose name comes next, and returns whether it is complete."""
    name_parts: list[str] = []
    if form.xml and not form.after_name:
        named = stream.read_until((form.xml.before_key, form.xml.end), name_parts.append)
    else:
        named = stream.read_past_any((form.after_name, *form.other_after_names), name_parts.append)
    if not (yield from named):
        return False
    name = "".join(name_parts)
    stream.pieces.append(Piece("call", name))
    if form.xml:
        return (yield from _xml_arguments(stream, form.xml, syntax, name))
    if form.literals:
        return (yield from parse_literals(stream, form.literals))
    return (yield from _json_arguments(stream))


def _json_arguments(stream: TextStream) -> ParseStep:
    """Passes a JSON object through as it is, counting braces to find its end."""
    write, depth, in_string, at = stream.writer("arguments"), 0, False, 0
    while True:
        while match := _JSON_PUNCTUATION.search(stream.buffer, at):
            at = match.end()
            if match[0] == "\\":
                at += 1  # skips the escaped character
            elif match[0] == '"':
                in_string = not in_string
            elif not in_string:
                depth += 1 if match[0] == "{" else -1
                if depth == 0:
                    write(stream.take(at))
                    return True
        at = max(0, at - len(stream.buffer))  # 1 if an escaped character is still to come
        write(stream.take(len(stream.buffer)))
        if stream.final:
            return False
        yield


def _xml_arguments(
    stream: TextStream, xml: XmlArguments, syntax: OutputSyntax, tool: str
) -> ParseStep:
    """Translates tagged arguments into a JSON object."""
    write, comma = stream.writer("arguments"), ""
    encodings = syntax.value_encodings.get(tool, {})
    unlisted = encodings.get(None, "text")
    write("{")
    while (yield from stream.read_until((xml.before_key, xml.end))):
        if stream.buffer.startswith(xml.end):
            write("}")
            return True
        stream.take(len(xml.before_key))
        key_parts: list[str] = []
        if not (yield from stream.read_past(xml.after_key, key_parts.append)):
            break
        key = "".join(key_parts)
        write(f'{comma}"{escape(key)}": ')
        comma = ", "
        encoding = encodings.get(key, unlisted)
        yield from _xml_value(stream, encoding, xml.after_value)
    return False


def _xml_value(stream: TextStream, encoding: ValueEncoding, end: str) -> ParseStep:
    """Emits one value as JSON. A string that is cut off gets no closing quote."""
    write = stream.writer("arguments")
    is_null = encoding == "nullable" and (yield from stream.starts_with((f"null{end}",)))
    if is_null or encoding == "json":
        return (yield from stream.read_past(end, write))
    write('"')
    complete = yield from stream.read_past(end, lambda text: write(escape(text)))
    write('"' if complete else "")
    return complete
