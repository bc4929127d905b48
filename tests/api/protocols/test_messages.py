"""/v1/messages: the tools and histories that agents send, and the words that they react to."""

import re

import anthropic
import pytest
from anthropic.types import Message

from octavo.api.protocols.anthropic.request import MessagesBody
from tests.support.agents import call, checked_message_events, post, slow_down
from tests.support.chat_templates import FAMILIES
from tests.support.live_server import QUESTION, fetch
from tests.support.server import serving

PATH = "/v1/messages"
ENCODED = {"type": "base64", "media_type": "image/png", "data": "QUJD" * 500}
IMAGE, PDF = {"type": "image", "source": ENCODED}, {"type": "document", "source": ENCODED}
NOTE = "[image omitted: this model reads only text]"
READ = {"name": "Read", "input_schema": {"type": "object", "properties": {"path": {}}}}
WEB = {"type": "web_search_20250305", "name": "web_search", "max_uses": 8}
CALLED = {"role": "assistant", "content": [{"type": "tool_use", "id": "t", "name": "Read"}]}


def text(words):
    return {"type": "text", "text": words}


def turn(role, *blocks):
    return {"role": role, "content": list(blocks)}


def result(*blocks):
    return {"type": "tool_result", "tool_use_id": "t", "content": list(blocks)}


def claude_code(build, question):
    """In the shape of Claude Code's first request."""
    return {
        "system": [
            text(f"x-anthropic-billing-header: cc_version=2.1.{build}; cc_entrypoint=cli;"),
            text("Work with care. " * 100) | {"cache_control": {"type": "ephemeral"}},
        ],
        "messages": [turn("user", text(question)), turn("system", text("You are in /src."))],
        "tools": [READ, READ | {"name": "Later", "defer_loading": True}],
        "metadata": {"user_id": build},
        "max_tokens": 32000,
        "thinking": {"type": "adaptive", "display": "omitted"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "high"},
    }


@pytest.fixture(autouse=True, scope="module")
def template(rig):
    rig.stages.use_template("effort={{ reasoning_effort }}\n" + FAMILIES["hermes"].template)
    yield
    rig.stages.use_template(None)


def prompt_of(rig, messages, **fields):
    """Also checks that count_tokens agrees."""
    body = {"messages": messages} | fields
    post(rig, PATH, body | {"max_tokens": 1})
    count = post(rig, f"{PATH}/count_tokens", body)["input_tokens"]
    assert count == len(rig.stages.admitted[-1].prompt)
    return rig.stages.last_prompt


def test_a_new_conversation_of_claude_code_finds_its_prompt_cached(rig):
    with rig.stages.saying(f"<think>Hm.</think>{call('Read', path='a')}"):
        first = post(rig, f"{PATH}?beta=true", claude_code("1.a1f", "Read a."))
        events = post(rig, PATH, claude_code("1.07c", "Something else.") | {"stream": True})
    assert Message.model_validate(first, strict=True).content[1].input == {"path": "a"}
    usage = checked_message_events(events)[-2]["usage"]
    assert usage["cache_read_input_tokens"] > 5 * usage["input_tokens"]
    prompt = rig.stages.last_prompt
    assert "billing" not in prompt and "You are in /src." in prompt and "effort=high" in prompt


def test_only_the_billing_line_of_a_system_prompt_is_left_out(rig):
    typed = "What is x-anthropic-billing-header: for?"
    system = "x-anthropic-billing-header: cch=1;\nBe brief."
    prompt = prompt_of(rig, [turn("user", text(typed))], system=system)
    assert "system\nBe brief.<" in prompt and typed in prompt


SEARCHED = {"type": "web_search_result", "title": "On kiwis", "encrypted_content": "QUJD"}


@pytest.mark.parametrize(
    ("turns", "shown"),
    [
        ([CALLED, turn("user", result(text("a"), IMAGE))], f"tool\na\n{NOTE}"),
        ([CALLED, turn("user", result(text("a")), PDF)], "[document omitted"),
        ([CALLED, turn("user", result({"type": "tool_reference", "tool_name": "Grep"}))], "Grep"),
        ([CALLED, turn("user", result({"type": "browser_state", "title": "A tab"}))], "A tab"),
        ([turn("user", IMAGE), *QUESTION], NOTE),
        ([turn("user", PDF | {"source": {"type": "text", "data": "Page 9"}})], "Page 9"),
        ([turn("user", PDF | {"source": {"type": "content", "content": [text("P")]}})], "user\nP<"),
        ([turn("user", {"type": "search_result", "title": "T", "content": [text("Hit")]})], "Hit"),
        ([turn("assistant", {"type": "compaction", "content": "So far"}), *QUESTION], "So far"),
        ([turn("assistant", {"type": "redacted_thinking", "data": "QUJD"}), *QUESTION], "France"),
        (
            [turn("assistant", {"type": "server_tool_use", "input": {"q": "figs"}}), *QUESTION],
            "figs",
        ),
        (
            [
                turn("assistant", {"type": "web_search_tool_result", "content": [SEARCHED]}),
                *QUESTION,
            ],
            "On kiwis",
        ),
        ([turn("assistant", {"type": "invented_later", "body": "Mind it"}), *QUESTION], "Mind it"),
    ],
)
def test_any_part_of_a_history_becomes_its_text_or_a_placeholder(rig, turns, shown):
    prompt = prompt_of(rig, [*QUESTION, *turns])
    assert shown in prompt and "QUJD" not in prompt


def test_system_messages_change_the_tools_and_the_effort_and_may_expire(rig):
    def change(kind, **tool):
        return turn("system", {"type": f"tool_{kind}", "tool": tool})

    removal = change("removal", type="tool_reference", name="Read")
    grep = READ | {"name": "Grep", "input_examples": [{"path": "like/this"}]}
    addition = change("addition", type="tool_definition", definition=grep)
    prompt = prompt_of(rig, [*QUESTION, removal, addition], tools=[READ, WEB])
    assert re.findall('"name": "(.*?)"', prompt) == ["Grep"] and "like/this" in prompt
    back = change("addition", type="tool_reference", name="Read")
    assert '"name": "Read"' in prompt_of(rig, [*QUESTION, removal, back], tools=[READ])

    effort = {"role": "system", "output_config": {"effort": "low"}}
    assert "effort=low" in prompt_of(rig, [*QUESTION, effort], output_config={"effort": "high"})
    passing = {"role": "system", "content": "Just now.", "clear_at": "next_user_message"}
    assert "Just now." in prompt_of(rig, [*QUESTION, passing])
    assert "Just now." not in prompt_of(rig, [*QUESTION, passing, *QUESTION])


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        (
            {"tools": [READ, WEB], "tool_choice": {"type": "tool", "name": "web_search"}},
            WEB["type"],
        ),
        ({"tools": [WEB], "tool_choice": {"type": "any"}}, WEB["type"]),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "bash_20250124"),
        ({"tools": [READ | {"type": "function"}]}, "'function' is not supported"),
        ({"thread": {"type": "continue", "previous_message_id": "msg_1"}}, "thread"),
        ({"compaction": {"type": "summarize"}}, "compaction"),
        ({"messages": [{"role": "system", "content": []}]}, "none has any content"),
        ({"messages": [turn("user", IMAGE), turn("system", text("a"))]}, "Could not process image"),
        ({"messages": [turn("user", PDF)]}, "Could not process PDF"),
    ],
)
def test_what_cannot_be_obeyed_is_refused_by_name(rig, fields, named):
    status, answer, _ = fetch(rig.url + PATH, {"messages": QUESTION, "max_tokens": 1} | fields)
    assert status == 400 and named in answer["error"]["message"]


def test_a_thinking_budget_reaches_the_request():
    body = {"messages": QUESTION, "thinking": {"type": "enabled", "budget_tokens": 1024}}
    (request,) = MessagesBody.model_validate(body).translate()
    assert request.thinking_budget == 1024 and request.prompt.variables["enable_thinking"]


@pytest.mark.parametrize(
    ("options", "most"), [({"max_model_len": 64}, 63), ({"num_blocks": 4}, 64)]
)
def test_the_end_of_the_context_is_told_in_anthropics_words(wide, options, most):
    long = {"model": "any", "messages": [turn("user", text("word " * 70))]}
    asked = {"model": "any", "messages": QUESTION, "extra_body": {"ignore_eos": True}}
    with serving(wide, quantization="none", **options) as rig:
        count = rig.anthropic.messages.count_tokens(**long).input_tokens
        with pytest.raises(anthropic.BadRequestError) as caught:
            rig.anthropic.messages.create(**long, max_tokens=1)
        full = rig.anthropic.messages.create(**asked, max_tokens=1000)
        with rig.anthropic.messages.stream(**asked, max_tokens=1000) as stream:
            assert stream.get_final_message().stop_reason == full.stop_reason
        cut = rig.anthropic.messages.create(**asked, max_tokens=5)
    message = caught.value.body["error"]["message"]
    assert message == f"prompt is too long: {count} tokens > {most} maximum"
    assert (full.stop_reason, cut.stop_reason) == ("model_context_window_exceeded", "max_tokens")


def test_an_idle_stream_gets_keep_alive_events_and_the_usage_still_adds_up(rig, monkeypatch):
    asked = {"model": "any", "messages": QUESTION * 3, "max_tokens": 1}
    post(rig, PATH, asked)
    usage = rig.anthropic.messages.create(**asked).usage
    slow_down(rig, monkeypatch)
    events = checked_message_events(post(rig, PATH, asked | {"stream": True}))
    assert (events[1]["type"], events[-1]["type"]) == ("ping", "message_stop")
    with rig.anthropic.messages.stream(**asked) as stream:
        assert stream.get_final_message().usage == usage and usage.cache_read_input_tokens


def test_an_aborted_stream_fits_the_clients_types(rig):
    asked = {"model": "any", "messages": QUESTION, "max_tokens": 2000, "stream": True}
    client = anthropic.Anthropic(base_url=rig.url, api_key="-", _strict_response_validation=True)
    stream = client.messages.create(**asked, extra_body={"ignore_eos": True})
    fetch(f"{rig.url}/abort/{next(stream).message.id}", b"")
    assert list(stream)[-2].delta.stop_reason is None


def test_a_whole_call_before_a_stop_sequence_ends_as_tool_use(rig):
    asked = {"model": "any", "messages": QUESTION, "tools": [READ], "max_tokens": 60}
    with rig.stages.saying(call("Read", path="END")):
        for stop, ending in [("</tool", ("tool_use", None)), ("END", ("stop_sequence", "END"))]:
            whole = rig.anthropic.messages.create(**asked, stop_sequences=[stop])
            with rig.anthropic.messages.stream(**asked, stop_sequences=[stop]) as stream:
                for message in (whole, stream.get_final_message()):
                    assert (message.stop_reason, message.stop_sequence) == ending


def test_parallel_tool_calls_false_gives_one_call(rig):
    asked = {"messages": QUESTION, "tools": [READ], "max_tokens": 90}
    with rig.stages.saying(f"{call('Read', path='a')}\n{call('Read', path='b')}"):
        for parallel, count in [(True, 2), (False, 1)]:
            answer = post(rig, PATH, asked | {"parallel_tool_calls": parallel})
            assert len(answer["content"]) == count


def test_a_number_beyond_a_float_leaves_a_calls_other_arguments_in_place(rig):
    tool = {"name": "f", "input_schema": {"properties": {"a": {}, "b": {}}}}
    with rig.stages.saying(call("f", a=7, b=2).replace("7", "1e999")):
        answer = post(rig, PATH, {"messages": QUESTION, "tools": [tool], "max_tokens": 60})
    assert answer["content"][0]["input"] == {"a": "Infinity", "b": 2}


@pytest.mark.parametrize(
    ("fields", "on"),
    [
        ({}, False),
        ({"output_config": {"effort": "high"}}, False),
        ({"chat_template_kwargs": {"thinking": True}}, True),
        ({"thinking_budget": 5}, True),
    ],
)
def test_thinking_is_off_unless_the_request_asks_for_it(fields, on):
    (request,) = MessagesBody.model_validate({"messages": QUESTION} | fields).translate()
    assert request.prompt.variables["enable_thinking"] is on


def test_the_answer_follows_a_last_turn_that_is_only_reasoning(rig):
    thought = turn("assistant", {"type": "thinking", "thinking": "Surely Paris.", "signature": ""})
    assert prompt_of(rig, [*QUESTION, thought]).endswith("Surely Paris.</think>")
