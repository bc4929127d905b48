"""Renders a conversation with the model's chat template, so that every message reaches the model.

Templates differ in what they drop or refuse: a late system message, two user turns in a row, tools.
Probing the template with small sample conversations shows what it cannot take, and `history`
rewrites only that. The same samples show the model's tool call format.
"""

import contextlib
import functools
import inspect
import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from octavo.errors import RequestError, one_line
from octavo.tokenizer import chat_formats, history, image_tokens
from octavo.tokenizer.chat_formats import HERMES, THINK_TAGS, TOOL_CALL_FORMATS, ToolCallFormat
from octavo.tokenizer.literals import write_calls
from octavo.tokenizer.types import Conversation, Json, OutputSyntax, Tools

if TYPE_CHECKING:
    from transformers import TokenizersBackend

# For a template that lists no tools. It teaches the model the format of a call.
_TOOLS_PROMPT = """\
You can call these functions, each described by a line of JSON:
<tools>
{tools}
</tools>
Call one like this{results}:
{call}"""
_HERMES_RESULTS = ", and its result will come back inside <tool_response> tags"
_EXAMPLE_CALL = {"name": "the function's name", "arguments": {"a parameter": "its value"}}
_BARE_FUNCTION = {"description": "", "parameters": {"type": "object", "properties": {}}}
# A sample conversation is a string with a letter for each message: system, user, assistant or tool
# result. The assistant's message may also be e for empty, c for a call, or x for text and a call.
# A capital gives it reasoning too.
_ROLES = {"s": "system", "u": "user", "t": "tool"} | dict.fromkeys("aecx", "assistant")
_SAMPLE_REASONING = "31415"
_ENDING_CHARACTERS = 64  # of a prompt, enough for a reasoning mark and the white space after it


Rewrite = Callable[[list[Json]], list[Json]]


class ChatTemplate:
    """A model's chat template, with the chat formats that were detected in it.

    `override` is the source of a template to use in place of the tokenizer's own.
    """

    def __init__(self, tokenizer: "TokenizersBackend", override: str | None) -> None:
        self._tokenizer, self.override = tokenizer, override
        self._source = str(override or tokenizer.chat_template)
        self._accepts = functools.cache(self._keeps_every_message)
        self._takes_image_parts = functools.cache(self._writes_placeholder)
        # Under one of these names, a variable would be an instruction to transformers.
        parameters = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved = parameters.keys() - {"documents"} | {"self", "messages", "conversations"}
        self._rewrites: list[Rewrite] = []  # that put any messages in the form that it reads
        self._try(history.as_content_parts, lambda: self._keeps_every_message(False, "u"))
        self._try(history.arguments_as_text, lambda: bool(self._render_sample("uct", True)))

        reasoning = chat_formats.detect_reasoning_format(self._source)
        self.has_reasoning = reasoning is not None
        self.reasoning_format = reasoning or THINK_TAGS
        if reasoning:
            self._try(history.reasoning_as_thinking, self._shows_reasoning)
            self._try(history.reasoning_as_part, self._shows_reasoning)

        for form in TOOL_CALL_FORMATS:
            if form.tools_heading and form.tools_heading in self._render_sample("u", True):
                rewrite = functools.partial(history.calls_in_content, form)
                self._try(rewrite, lambda: "called_tool" in self._render_sample("uct", True))
        # The template's own format counts only if the tools are listed too, as a rule by itself.
        sample = self._render_sample("uct", with_tools=True)
        detected = chat_formats.detect_tool_call_format(sample, "called_tool")
        self._lists_tools = bool(detected) and "offered_tool" in sample
        is_own = detected and (self._lists_tools or detected.needs_tools_prompt)
        self._own_format = detected if is_own else None
        self.tool_call_format = self._own_format or HERMES

    def render(self, conversation: Conversation) -> str:
        """Returns the prompt's text. Raises `RequestError` if the template refuses it."""
        if not (self.override or self._tokenizer.chat_template):
            raise RequestError(
                "This model has no chat template. Start the server with --chat-template, "
                "or use /v1/completions.",
                "messages",
            )
        for name in self._reserved & conversation.variables.keys():
            raise RequestError(f"chat_template_kwargs cannot set {name}", "chat_template_kwargs")
        messages = self._adapt_history(conversation.messages, conversation.tools)
        if layouts := conversation.layouts:
            takes_parts = self._takes_image_parts(next(iter(layouts.values())).placeholder)
            messages = image_tokens.with_placeholders(messages, layouts, takes_parts)
        specs = conversation.tools.specs if conversation.tools and self._lists_tools else None
        options = {
            "add_generation_prompt": conversation.ending == "new turn",
            "continue_final_message": conversation.ending == "continued",
            **conversation.variables,
        }
        with contextlib.suppress(RequestError):
            return self._apply(messages, specs, **options)
        # Some templates count on keys that a client may leave out.
        specs = specs and [spec | {"function": _BARE_FUNCTION | spec["function"]} for spec in specs]
        messages = [{"reasoning_content": ""} | message for message in messages]
        with contextlib.suppress(RequestError):
            return self._apply(messages, specs, **options)
        # Some know only a few values of this, and agents send one that their user did not choose.
        options.pop("reasoning_effort", None)
        return self._apply(messages, specs, **options)

    def structure(self) -> str:
        """Returns text with every mark that the template, or the prompt for tools, may write."""
        samples = (self._render_sample(each, "c" in each) for each in ("suau", "uau", "ucta"))
        prompt = _tools_prompt([], HERMES)
        return "\n".join([self._source, *samples, prompt, "</tool_response>"])

    def output_syntax(self, conversation: Conversation, rendered: str) -> OutputSyntax:
        """Tells from the prompt's end whether the answer starts in reasoning, or may begin some."""
        form = self.reasoning_format
        start, end = form.start, form.end
        if conversation.ending == "continued":
            prefill = conversation.messages[-1]["content"]
            is_open = prefill.lstrip().startswith(start) and end not in prefill
            return OutputSyntax("open" if is_open else "none", None, form)
        ending = rendered[-_ENDING_CHARACTERS:].rstrip()
        if ending.endswith(start):
            return OutputSyntax("open", None, form)
        is_closed = ending.endswith(end) and not form.channels
        return OutputSyntax("none" if is_closed else "optional", None, form)

    def _adapt_history(self, messages: list[Json], tools: Tools | None) -> list[Json]:
        """Rewrites what the template would drop or refuse.

        `takes` tells whether the template keeps all of some sample conversations, in the letters
        of `_ROLES`. For example, "us" is a user's message and then a system message.
        """
        form = self._own_format
        takes = functools.partial(self._accepts, bool(tools and self._lists_tools))
        if form is None:
            if tools or any("tool_calls" in m for m in messages) or not takes("ut", "uat", "uatu"):
                messages = history.tool_use_as_text(messages)
        elif not takes("uxt"):
            messages = history.split_text_from_calls(messages)
        elif not takes("uXt"):
            messages = history.merge_reasoning_into_text(messages)
        if tools and not self._lists_tools:
            messages = _with_tools_prompt(
                messages, _tools_prompt(tools.specs, self.tool_call_format)
            )
        if not takes("ssu", "us", "usau", "uasu", "suasu", "suaus"):
            messages = history.fold_system_messages(messages, keep_first=takes("su", "suau"))
        # Mistral writes the system prompt into the last message, and only if that is the user's.
        if messages[-1]["role"] != "user" and not takes("suct" if form else "sua"):
            messages = history.fold_system_messages(messages, keep_first=False)
        if not takes("s"):
            messages = history.add_user_turn(messages)
        if not takes("uu", "uaau", "au", "ctu" if form else "au"):
            messages = history.alternate_roles(messages)
        if not takes("ueu"):
            messages = history.fill_empty_turns(messages)
        if form and form.one_call_per_message:
            messages = history.one_call_per_message(messages)
        if form and form.short_call_ids:
            messages = history.shorten_call_ids(messages)
        if len(messages) > 2 and not takes("uau") and self._render_sample("uau", False):
            raise RequestError("This model's chat template leaves out earlier turns.", "messages")
        return messages

    def _try(self, rewrite: Rewrite, works: Callable[[], bool]) -> None:
        """Adopts a rewrite of all messages, if a probe fails without it and passes with it."""
        if not works():
            self._rewrites.insert(0, rewrite)
            if not works():
                del self._rewrites[0]

    def _shows_reasoning(self) -> bool:
        """Tells whether earlier reasoning is rendered as text, and not as a dump of its part."""
        plain, reasoned = (self._render_sample(letters, True) for letters in ("uct", "uCt"))
        return _SAMPLE_REASONING in reasoned and reasoned.count("type") == plain.count("type")

    def _writes_placeholder(self, placeholder: str) -> bool:
        """Tells whether the template writes this for a part of the type `image`."""
        parts = [{"type": "image"}, {"type": "text", "text": "90210"}]
        try:
            return self._apply([{"role": "user", "content": parts}], None).count(placeholder) == 1
        except RequestError:
            return False

    def _keeps_every_message(self, with_tools: bool, *samples: str) -> bool:
        """Tells whether each sample renders, with its tools and the text of all its messages."""
        for letters in samples:
            rendered = self._render_sample(letters, with_tools)
            if not (rendered and all(m["content"] in rendered for m in _sample(letters))):
                return False
            if with_tools and "offered_tool" not in rendered:
                return False
            if "c" in letters and "called_tool" not in rendered:
                return False
        return True

    def _render_sample(self, letters: str, with_tools: bool) -> str:
        """Renders a sample conversation. The result is empty if the template refuses it."""
        offered = {"type": "function", "function": _BARE_FUNCTION | {"name": "offered_tool"}}
        try:
            return self._apply(_sample(letters), [offered] if with_tools else None)
        except RequestError:
            return ""

    def _apply(self, messages: list[Json], specs: list[Json] | None, **options: Any) -> str:
        """Runs the template, with the messages in the form that it reads."""
        for rewrite in self._rewrites:
            messages = rewrite(messages)
        try:
            text = self._tokenizer.apply_chat_template(
                messages, specs, chat_template=self.override, tokenize=False, **options
            )
        except Exception as error:  # a template is a program, and may raise anything
            message = f"the chat template refused these messages: {one_line(error)[:500]}"
            raise RequestError(message, "messages") from error
        return str(text)


def _sample(letters: str) -> list[Json]:
    """Builds a sample conversation from the letters of `_ROLES`."""
    function = {"name": "called_tool", "arguments": {"key": "value"}}
    call = {"id": "a" * 9, "type": "function", "function": function}
    messages: list[Json] = []
    for place, letter in enumerate(letters.lower()):
        text = "" if letter in "ec" else f"90210{place}"  # digits survive a change of case
        messages.append({"role": _ROLES[letter], "content": text})
        if letters[place].isupper():
            messages[-1]["reasoning_content"] = _SAMPLE_REASONING
        if letter in "cx":
            messages[-1]["tool_calls"] = [call]
        elif letter == "t":
            messages[-1]["tool_call_id"] = call["id"]
    return messages


def _tools_prompt(specs: list[Json], form: ToolCallFormat) -> str:
    lines = (json.dumps(spec["function"], ensure_ascii=False) for spec in specs)
    results, call = _HERMES_RESULTS if form is HERMES else "", write_calls([_EXAMPLE_CALL], form)
    return _TOOLS_PROMPT.format(tools="\n".join(lines), results=results, call=call)


def _with_tools_prompt(messages: list[Json], prompt: str) -> list[Json]:
    """Describes the tools at the end of the system prompt."""
    first, *rest = messages
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{prompt}"}, *rest]
    return [{"role": "system", "content": prompt}, *messages]
