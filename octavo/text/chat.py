"""Renders a conversation with its tools, whether or not the model's template knows of tools."""

import functools
import hashlib
import inspect
import itertools
import json
from typing import TYPE_CHECKING, Any

from octavo.errors import RequestError, one_line
from octavo.text import call_formats
from octavo.text.call_formats import END_THINK, HERMES, LLAMA, MISTRAL, THINK, CallFormat
from octavo.text.parser import Thought
from octavo.text.prompts import Conversation, Json, Tools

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


class Chat:
    def __init__(self, tokenizer: "TokenizersBackend", template: str | None) -> None:
        self._tokenizer, self._template = tokenizer, template
        self.thinks = END_THINK in str(template or tokenizer.chat_template)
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
        messages, specs = conversation.messages, conversation.tools and conversation.tools.specs
        if specs or any("tool_calls" in message for message in messages):
            if self._own_calls is None:
                messages, specs = self._in_plain_text(messages, conversation.tools), None
            elif self._own_calls is LLAMA:
                messages = _one_call_a_message(messages)
            elif self._own_calls in MISTRAL:
                messages = list(map(_with_short_ids, messages))
        options = {
            "add_generation_prompt": conversation.ending == "new turn",
            "continue_final_message": conversation.ending == "continued",
            **conversation.variables,
        }
        try:
            return self._apply(messages, specs or None, **options)
        except RequestError:
            if not specs:
                raise
        # Some templates count on keys that a client may leave out.
        specs = [spec | {"function": _BARE_FUNCTION | spec["function"]} for spec in specs]
        return self._apply(messages, specs, **options)

    def thought(self, conversation: Conversation, rendered: str) -> Thought:
        """Whether the answer begins inside a thought, or may begin one."""
        if conversation.ending == "continued":
            said = conversation.messages[-1]["content"]
            return "open" if said.lstrip().startswith(THINK) and END_THINK not in said else "none"
        ending = rendered[-64:].rstrip()
        if ending.endswith(THINK):
            return "open"
        return "none" if ending.endswith(END_THINK) else "optional"

    def _apply(self, messages: list[Json], specs: list[Json] | None, **options: Any) -> str:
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

    def _try(self, messages: list[Json], specs: list[Json] | None = None) -> str:
        try:
            return self._apply(messages, specs)
        except RequestError:
            return ""

    @functools.cached_property
    def _own_calls(self) -> CallFormat | None:
        """Found by having the template write a call. It must also pass on the list of tools."""
        offered = _BARE_FUNCTION | {"name": "offered_tool"}
        function = {"name": "called_tool", "arguments": {"key": "value"}}
        call = {"id": "a" * 9, "type": "function", "function": function}
        rendered = self._try(
            [
                {"role": "user", "content": "Hello"},
                {"role": "assistant", "content": "", "tool_calls": [call]},
                {"role": "tool", "content": "1", "tool_call_id": call["id"]},
            ],
            [{"type": "function", "function": offered}],
        )
        told = "offered_tool" in rendered
        return call_formats.recognise(rendered, "called_tool") if told else None

    @functools.cached_property
    def _has_system_role(self) -> bool:
        system = {"role": "system", "content": "system_text"}
        return "system_text" in self._try([system, {"role": "user", "content": "Hello"}])

    def _in_plain_text(self, messages: list[Json], tools: Tools | None) -> list[Json]:
        plain: list[Json] = []
        for results, run in itertools.groupby(messages, lambda m: m["role"] == "tool"):
            if results:
                texts = (f"<tool_response>\n{m['content']}\n</tool_response>" for m in run)
                plain.append({"role": "user", "content": "\n".join(texts)})
            else:
                plain += map(_with_written_calls, run)
        if tools is None:
            return plain
        lines = (json.dumps(spec["function"], ensure_ascii=False) for spec in tools.specs)
        prompt, (first, *rest) = _TOOLS_PROMPT.format(tools="\n".join(lines)), plain
        if first["role"] == "system":
            return [first | {"content": f"{first['content']}\n\n{prompt}"}, *rest]
        if self._has_system_role:
            return [{"role": "system", "content": prompt}, *plain]
        return [first | {"content": f"{prompt}\n\n{first['content']}"}, *rest]


def _with_written_calls(message: Json) -> Json:
    calls = [
        f"<tool_call>\n{json.dumps(call['function'], ensure_ascii=False)}\n</tool_call>"
        for call in message.get("tool_calls", ())
    ]
    others = {key: value for key, value in message.items() if key != "tool_calls"}
    return others | {"content": "\n".join(filter(None, [message["content"], *calls]))}


def _one_call_a_message(messages: list[Json]) -> list[Json]:
    """Llama 3's templates refuse more."""
    split: list[Json] = []
    for message in messages:
        split += [message | {"tool_calls": [c]} for c in message.get("tool_calls", ())] or [message]
    return split


def _with_short_ids(message: Json) -> Json:
    """Mistral's templates refuse an id that is not nine letters and digits."""

    def short(call_id: str) -> str:
        fits = len(call_id) == 9 and call_id.isalnum()
        return call_id if fits else hashlib.sha256(call_id.encode()).hexdigest()[:9]

    if calls := message.get("tool_calls"):
        return message | {"tool_calls": [call | {"id": short(call["id"])} for call in calls]}
    if message["role"] == "tool":
        return message | {"tool_call_id": short(message.get("tool_call_id", ""))}
    return message
