"""Rewrites a chat history for templates that would drop or refuse some of its messages.

Each rewrite keeps every message's text, and leaves a conversation that does not need it as it is.
`ChatTemplate` decides which ones a template needs.
"""

import hashlib
import itertools
import json

from octavo.tokenizer.chat_formats import ToolCallFormat
from octavo.tokenizer.literals import write_calls
from octavo.tokenizer.types import Json

_FILLER = "..."  # the text of a turn that a template insists on
_SHORT_ID_LENGTH = 9


def fold_system_messages(messages: list[Json], keep_first: bool) -> list[Json]:
    """Merges each system message into the user turn or tool result next to it.

    With `keep_first`, those that open the conversation become one system message instead.
    """
    folded: list[Json] = []
    unplaced = ""  # system text that waits for the next user turn
    for message in messages:
        role, before = message["role"], folded[-1]["role"] if folded else None
        if role == "system" and before not in (None, "assistant"):
            folded[-1] = _with_text(folded[-1], folded[-1]["content"], message["content"])
        elif role == "system" and (folded or not keep_first):
            unplaced = _join(unplaced, message["content"])
        elif unplaced and role == "assistant":
            folded += [{"role": "user", "content": unplaced}, message]
            unplaced = ""
        else:
            folded.append(_with_text(message, unplaced, message["content"]))
            unplaced = ""
    return [*folded, {"role": "user", "content": unplaced}] if unplaced else folded


def alternate_roles(messages: list[Json]) -> list[Json]:
    """Makes the user and the assistant take turns, the user first.

    Turns of one role in a row are merged. Tool calls and their results do not count as turns.
    """
    turns: list[Json] = []
    expected = "user"
    for message in messages:
        role = message["role"]
        if _is_turn(message) and turns and _is_turn(turns[-1]) and turns[-1]["role"] == role:
            turns[-1] = _with_text(turns[-1], turns[-1]["content"], message["content"])
            continue
        opens_with_tools = role != "system" and all(turn["role"] == "system" for turn in turns)
        if role != expected and (_is_turn(message) or opens_with_tools):
            turns.append({"role": expected, "content": _FILLER})
            expected = _other(expected)
        turns.append(message)
        if _is_turn(message):
            expected = _other(expected)
    return turns


def add_user_turn(messages: list[Json]) -> list[Json]:
    """Adds a user turn after the system messages, if the conversation has none."""
    if any(message["role"] == "user" for message in messages):
        return messages
    system = list(itertools.takewhile(lambda message: message["role"] == "system", messages))
    return [*system, {"role": "user", "content": _FILLER}, *messages[len(system) :]]


def fill_empty_turns(messages: list[Json]) -> list[Json]:
    """Puts filler text into each empty turn of the user or the assistant."""
    return [
        message | {"content": _FILLER} if _is_turn(message) and not message["content"] else message
        for message in messages
    ]


def split_text_from_calls(messages: list[Json]) -> list[Json]:
    """Makes the text that comes before tool calls a message of its own."""
    split: list[Json] = []
    for message in messages:
        if message["content"] and "tool_calls" in message:
            split.append({"role": message["role"], "content": message["content"]})
            message = message | {"content": ""}
        split.append(message)
    return split


def one_call_per_message(messages: list[Json]) -> list[Json]:
    """Gives each parallel call a message of its own, followed by its result."""
    split: list[Json] = []
    later: dict[str, Json] = {}  # the calls that wait for their results, by id
    for message in messages:
        if message["role"] != "tool":
            split += later.values()
            later = {}
        elif call := later.pop(message.get("tool_call_id", ""), None):
            split.append(call)
        if len(calls := message.get("tool_calls", ())) < 2:
            split.append(message)
            continue
        split.append(message | {"tool_calls": calls[:1]})
        for call in calls[1:]:
            own = {"role": message["role"], "content": "", "tool_calls": [call]}
            if later.setdefault(call["id"], own) is not own:  # a client has repeated an id
                split.append(own)
    return [*split, *later.values()]


def merge_reasoning_into_text(messages: list[Json]) -> list[Json]:
    """Joins the reasoning and the text before tool calls, for templates that take only one."""
    return [
        _with_text(_without(m, "reasoning_content"), m["reasoning_content"], m["content"])
        if m["content"] and m.get("reasoning_content") and "tool_calls" in m
        else m
        for m in messages
    ]


def shorten_call_ids(messages: list[Json]) -> list[Json]:
    """Gives each call an id of nine letters and digits, as Mistral's templates demand."""

    def short(call_id: str) -> str:
        fits = len(call_id) == _SHORT_ID_LENGTH and call_id.isalnum()
        return call_id if fits else hashlib.sha256(call_id.encode()).hexdigest()[:_SHORT_ID_LENGTH]

    def shortened(message: Json) -> Json:
        if calls := message.get("tool_calls"):
            return message | {"tool_calls": [call | {"id": short(call["id"])} for call in calls]}
        if message["role"] == "tool":
            return message | {"tool_call_id": short(message.get("tool_call_id", ""))}
        return message

    return list(map(shortened, messages))


def tool_use_as_text(messages: list[Json]) -> list[Json]:
    """Turns calls into the assistant's text, and results into the user's, in Hermes's format."""
    plain: list[Json] = []
    for are_results, run in itertools.groupby(messages, lambda m: m["role"] == "tool"):
        if are_results:
            texts = (f"<tool_response>\n{m['content']}\n</tool_response>" for m in run)
            plain.append({"role": "user", "content": "\n".join(texts)})
        else:
            plain += map(_calls_as_text, run)
    return plain


def as_content_parts(messages: list[Json]) -> list[Json]:
    """Wraps each text in a list of parts, the only form that some vision templates read."""
    return [
        m | {"content": [{"type": "text", "text": m["content"]}]}
        if isinstance(m["content"], str)
        else m
        for m in messages
    ]


def reasoning_as_thinking(messages: list[Json]) -> list[Json]:
    """Repeats the reasoning under the key `thinking`, which gpt-oss's template reads."""
    return [
        m | {"thinking": m["reasoning_content"]} if m.get("reasoning_content") else m
        for m in messages
    ]


def reasoning_as_part(messages: list[Json]) -> list[Json]:
    """Puts the reasoning before the text in a list of parts, as Mistral's templates read it."""

    def with_part(message: Json) -> Json:
        thinking = {"type": "thinking", "thinking": message["reasoning_content"]}
        return message | {"content": [thinking, {"type": "text", "text": message["content"]}]}

    return [with_part(m) if m.get("reasoning_content") else m for m in messages]


def arguments_as_text(messages: list[Json]) -> list[Json]:
    """Writes each call's arguments as JSON text, for templates that take no object."""

    def written(call: Json) -> Json:
        text = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": text}}

    return [
        m | {"tool_calls": [*map(written, m["tool_calls"])]} if "tool_calls" in m else m
        for m in messages
    ]


def calls_in_content(form: ToolCallFormat, messages: list[Json]) -> list[Json]:
    """Writes calls after the assistant's text in this format, for templates that leave them out."""

    def written(message: Json) -> Json:
        calls = write_calls([call["function"] for call in message["tool_calls"]], form)
        return _without(message, "tool_calls") | {"content": message["content"] + calls}

    return [written(m) if m.get("tool_calls") else m for m in messages]


def _without(message: Json, key: str) -> Json:
    return {name: value for name, value in message.items() if name != key}


def _calls_as_text(message: Json) -> Json:
    calls = [
        f"<tool_call>\n{json.dumps(call['function'], ensure_ascii=False)}\n</tool_call>"
        for call in message.get("tool_calls", ())
    ]
    return _without(message, "tool_calls") | {
        "content": "\n".join(filter(None, [message["content"], *calls]))
    }


def _is_turn(message: Json) -> bool:
    return message["role"] in ("user", "assistant") and "tool_calls" not in message


def _other(role: str) -> str:
    return "assistant" if role == "user" else "user"


def _with_text(message: Json, *texts: str) -> Json:
    return message | {"content": _join(*texts)}


def _join(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
