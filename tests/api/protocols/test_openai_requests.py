"""How the bodies of chat and text completions are read, translated or refused, with no server."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from octavo.api.errors import status_of
from octavo.api.protocols.openai.request import ChatBody, CompletionBody
from octavo.errors import RequestError
from tests.support.bodies import parse

HELLO = [{"role": "user", "content": "Hello"}]


def chat(**fields):
    return parse(ChatBody, json.dumps({"messages": HELLO} | fields).encode()).translate()[0]


@pytest.mark.parametrize(
    ("stop", "stops"),
    [("x", ("x",)), ([], ()), ([""], ()), (None, ()), (list("abcdefghi"), tuple("abcdefghi"))],
)
def test_every_spelling_of_stop_is_accepted(stop, stops):
    assert chat(stop=stop).stops == stops


@pytest.mark.parametrize(
    ("content", "text"),
    [(None, ""), ("", ""), ([{"type": "text", "text": t} for t in "ab"], "a\nb"), ([], "")],
)
def test_every_spelling_of_content_is_accepted(content, text):
    message = {"role": "developer", "content": content, "tool_calls": []}
    assert chat(messages=[message]).prompt.messages == [{"role": "system", "content": text}]


def test_fields_that_ask_for_nothing_are_accepted_and_unknown_ones_logged_once(caplog, monkeypatch):
    monkeypatch.setattr("octavo.api.body._logged_fields", set())
    neutral = {"n": 1, "logprobs": False, "best_of": 1, "tools": [], "top_p": None}
    assert chat(**neutral, **{"new\nfield": 1}) == chat(**{"new\nfield": 1}) == chat()
    assert caplog.messages == [r"ignoring the unknown request field 'new\nfield'"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"temperature": -1}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"temperature": "warm"}, "temperature"),
        ({"top_p": 1.5}, "top_p"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_completion_tokens": 0}, "max_completion_tokens"),
        ({"logprobs": 2, "top_logprobs": 3}, "top_logprobs"),
        ({"max_tokens": True}, "max_tokens"),
        ({"max_tokens": 1.5}, "max_tokens"),
        ({"seed": 2**64}, "seed"),
        ({"stop": [1]}, "stop[0]"),
        ({"stream_options": {"include_usage": []}}, "stream_options.include_usage"),
        ({"messages": None}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": ["Hello"]}, "messages[0]"),
        ({"messages": [{"role": "king"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": 5}]}, "messages[0].content"),
        ({"messages": HELLO * 65537}, "messages"),
        ({"n": 129}, "n"),
        ({"best_of": 2}, "best_of"),
        ({"top_logprobs": 21}, "top_logprobs"),
        ({"logit_bias": {"5": 101}}, "logit_bias.5"),
        ({"logit_bias": dict.fromkeys(range(3000), 1), "n": 100}, "logit_bias"),
        ({"stop_token_ids": [1] * 1025}, "stop_token_ids"),
        ({"min_tokens": 9, "max_tokens": 8}, "min_tokens"),
        ({"stop": ["a"] * 257}, "stop"),
        ({"stop": "a" * 4097}, "stop[0]"),
        ({"tools": [{"type": "function"}]}, "tools[0].function"),
        ({"tools": [{"function": {"name": 'a"'}}]}, "tools[0].function.name"),
        ({"tools": [{"function": {"name": "a"}}] * 2}, "tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": {"type": "function", "function": {"name": "a"}}}, "tool_choice"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice"),
        ({"guided_json": {"title": "a" * 2**20}}, "guided_json"),
        ({"guided_json": {"maximum": float("inf")}}, "guided_json"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
    ],
)
def test_a_wrong_field_is_named(fields, param):
    with pytest.raises(RequestError) as caught:
        chat(**fields)
    assert (status_of(caught.value), caught.value.param) == (400, param)
    assert param in caught.value.message


@pytest.mark.parametrize(
    ("text", "arguments"), [("", {}), ('{"a": 1, "b": "c', {"a": 1, "b": "c"}), ("[", {})]
)
def test_a_past_call_with_broken_arguments_is_accepted(text, arguments):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": text}}
    (message,) = chat(messages=[{"role": "assistant", "tool_calls": [call]}]).prompt.messages
    assert message["tool_calls"] == [call | {"function": {"name": "f", "arguments": arguments}}]


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[]",
        b"\xff",
        b"[" * 10**5,
        b'{"a":' * 300 + b"}" * 300,
    ],
)
def test_malformed_json_is_a_400(body):
    with pytest.raises(RequestError, match="JSON"):
        parse(CompletionBody, body)


scalars = (
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "user", "text"])
)
keys = st.sampled_from(
    [*sorted(ChatBody.accepted), "sampling_params", "mirostat", "prompt", "role", "content", "type"]
)
values = st.recursive(
    scalars, lambda v: st.lists(v, max_size=3) | st.dictionaries(keys, v, max_size=3)
)


@settings(max_examples=300)
@given(st.sampled_from([ChatBody, CompletionBody]), st.dictionaries(keys, values, max_size=3))
def test_any_json_is_translated_or_refused_by_name(schema, fields):
    least = {"messages": HELLO} if schema is ChatBody else {"prompt": "a"}
    try:
        request, *_ = parse(schema, json.dumps(least | fields).encode()).translate()
    except RequestError as error:
        assert error.param in error.message
    else:
        assert request.sampling.get("temperature", 0) >= 0
