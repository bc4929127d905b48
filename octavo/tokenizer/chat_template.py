"""Renders a conversation with the model's chat template, so that every message reaches the model.

Templates differ in what they drop or refuse: a late system message, two user turns in a row, tools.
Small sample conversations show what this one cannot take, and `history` rewrites only that.
"""

import contextlib
import functools
import inspect
import json
from typing import TYPE_CHECKING, Any

from octavo.errors import RequestError, one_line
from octavo.tokenizer import chat_formats, history
from octavo.tokenizer.chat_formats import END_THINK, HERMES, LLAMA, MISTRAL, THINK, CallFormat
from octavo.tokenizer.tool_parser import Thought
from octavo.tokenizer.types import Conversation, Json, Tools

if TYPE_CHECKING:
    from transformers import TokenizersBackend

_TOOLS_PROMPT = """\
You can call these functions, each described by a line of JSON:
<tools>
{tools}
</tools>
Call one like this, and its result will come back inside <tool_response> tags:
<tool_call>
{{"name": "the function's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>"""
_BARE_FUNCTION = {"description": "", "parameters": {"type": "object", "properties": {}}}
_ROLES = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}
_ROLES |= dict.fromkeys("ecx", "assistant")


class Chat:
    def __init__(self, tokenizer: "TokenizersBackend", template: str | None) -> None:
        self._tokenizer, self._template = tokenizer, template
        self._source = str(template or tokenizer.chat_template)
        self.thinks = END_THINK in self._source
        self._takes = functools.cache(self._keeps_every_message)
        # Under one of these names, a variable would be an instruction to transformers.
        parameters = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved = parameters.keys() - {"documents"} | {"self", "messages", "conversations"}

    @property
    def calls(self) -> CallFormat:
        return self._own_calls or HERMES

    def render(self, conversation: Conversation) -> str:
        if not (self._template or self._tokenizer.chat_template):
            raise RequestError(
                "This model has no chat template. Start the server with --chat-template, "
                "or use /v1/completions.",
                "messages",
            )
        for name in self._reserved & conversation.variables.keys():
            raise RequestError(f"chat_template_kwargs cannot set {name}", "chat_template_kwargs")
        messages = self._fit(conversation.messages, conversation.tools)
        specs = conversation.tools.specs if conversation.tools and self._own_calls else None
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
        # Some know only a few efforts, and agents send one that their user did not choose.
        options.pop("reasoning_effort", None)
        return self._apply(messages, specs, **options)

    def structure(self) -> str:
        """Text that holds every mark that the template, or the prompt for tools, may write."""
        samples = (self._render_sample(shape, "c" in shape) for shape in ("suau", "uau", "ucta"))
        return "\n".join([self._source, *samples, _TOOLS_PROMPT, "</tool_response>"])

    def thought(self, conversation: Conversation, rendered: str) -> Thought:
        """Whether the answer begins inside a thought, or may begin one."""
        if conversation.ending == "continued":
            said = conversation.messages[-1]["content"]
            return "open" if said.lstrip().startswith(THINK) and END_THINK not in said else "none"
        ending = rendered[-64:].rstrip()
        if ending.endswith(THINK):
            return "open"
        return "none" if ending.endswith(END_THINK) else "optional"

    def _fit(self, messages: list[Json], tools: Tools | None) -> list[Json]:
        """Rewrites what the template would drop or refuse."""
        calls = self._own_calls
        takes = functools.partial(self._takes, bool(tools and calls))
        if calls is None:
            if tools or any("tool_calls" in m for m in messages) or not takes("ut", "uat", "uatu"):
                messages = history.write_out_tool_use(messages)
            messages = _with_tools_prompt(messages, tools) if tools else messages
        elif not takes("uxt"):
            messages = history.split_text_from_calls(messages)
        if not takes("ssu", "us", "usau", "uasu", "suasu", "suaus"):
            messages = history.fold_system_messages(messages, keep_first=takes("su", "suau"))
        # Mistral writes the system prompt into the last message, and only if that is the user's.
        if messages[-1]["role"] != "user" and not takes("suct" if calls else "sua"):
            messages = history.fold_system_messages(messages, keep_first=False)
        if not takes("s"):
            messages = history.add_user_turn(messages)
        if not takes("uu", "uaau", "au", "ctu" if calls else "au"):
            messages = history.alternate_roles(messages)
        if not takes("ueu"):
            messages = history.fill_empty_turns(messages)
        if calls is LLAMA:
            messages = history.one_call_a_message(messages)
        elif calls in MISTRAL:
            messages = history.shorten_call_ids(messages)
        if len(messages) > 2 and not takes("uau") and self._render_sample("uau", False):
            raise RequestError("This model's chat template leaves out earlier turns.", "messages")
        return messages

    def _keeps_every_message(self, with_tools: bool, *shapes: str) -> bool:
        """Whether each sample conversation renders, with its tools and all its messages' text."""
        for shape in shapes:
            rendered = self._render_sample(shape, with_tools)
            if not (rendered and all(m["content"] in rendered for m in _sample(shape))):
                return False
            if with_tools and "offered_tool" not in rendered:
                return False
            if "c" in shape and "called_tool" not in rendered:
                return False
        return True

    def _render_sample(self, shape: str, with_tools: bool) -> str:
        """Empty if the template refuses it."""
        offered = {"type": "function", "function": _BARE_FUNCTION | {"name": "offered_tool"}}
        try:
            return self._apply(_sample(shape), [offered] if with_tools else None)
        except RequestError:
            return ""

    def _apply(self, messages: list[Json], specs: list[Json] | None, **options: Any) -> str:
        return self._run(
            history.as_parts(messages) if self._needs_parts else messages, specs, **options
        )

    def _run(self, messages: list[Json], specs: list[Json] | None, **options: Any) -> str:
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    messages, specs, chat_template=self._template, tokenize=False, **options
                )
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise RequestError(
                f"the chat template refused these messages: {one_line(error)[:500]}", "messages"
            ) from error

    @functools.cached_property
    def _needs_parts(self) -> bool:
        def shows(messages: list[Json]) -> bool:
            try:
                return question["content"] in self._run(messages, None)
            except RequestError:
                return False

        (question,) = _sample("u")
        return not shows([question]) and shows(history.as_parts([question]))

    @functools.cached_property
    def _own_calls(self) -> CallFormat | None:
        """The format in which the template writes a call, if it also lists the tools."""
        rendered = self._render_sample("uct", True)
        told = "offered_tool" in rendered
        return chat_formats.recognise(rendered, "called_tool") if told else None


def _sample(shape: str) -> list[Json]:
    """A conversation with a message for each letter: system, user, assistant or tool result.

    The assistant's turn may also be e for empty, c for a call, or x for text and a call.
    """
    function = {"name": "called_tool", "arguments": {"key": "value"}}
    call = {"id": "a" * 9, "type": "function", "function": function}
    messages: list[Json] = []
    for place, letter in enumerate(shape):
        text = "" if letter in "ec" else f"90210{place}"  # digits survive a change of case
        messages.append({"role": _ROLES[letter], "content": text})
        if letter in "cx":
            messages[-1]["tool_calls"] = [call]
        elif letter == "t":
            messages[-1]["tool_call_id"] = call["id"]
    return messages


def _with_tools_prompt(messages: list[Json], tools: Tools) -> list[Json]:
    lines = (json.dumps(spec["function"], ensure_ascii=False) for spec in tools.specs)
    prompt, (first, *rest) = _TOOLS_PROMPT.format(tools="\n".join(lines)), messages
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{prompt}"}, *rest]
    return [{"role": "system", "content": prompt}, *messages]
