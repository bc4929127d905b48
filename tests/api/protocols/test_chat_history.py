"""Histories and tools in the forms that chat clients send, and answers that they can validate."""

import json

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from octavo.api.body import read_json
from octavo.api.protocols.openai.request import ChatBody
from octavo.errors import RequestError
from tests.support.bodies import parse
from tests.support.chat_templates import FUNCTIONS, TOOLS
from tests.support.live_server import QUESTION, events_of, fetch

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
MEDIA = [
    IMAGE,
    IMAGE | {"text": ""},
    {"image_url": IMAGE["image_url"]},
    {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}},
    {"type": "file", "file": {"file_data": "AAAA"}},
    {"type": "video_url", "video_url": {"url": "AAAA"}},
]
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
READ_CALL = CALL | {"function": {"name": "f", "arguments": {"a": 1}}}
CLOCK = '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'


def user(content, **more):
    return {"role": "user", "content": content} | more


def assistant(content=None, **more):
    return {"role": "assistant", "content": content} | more


def tool(content):
    return {"role": "tool", "content": content, "tool_call_id": "1"}


def conversation(*messages, **fields):
    body = json.dumps({"messages": messages} | fields).encode()
    return parse(ChatBody, body).translate()[0].prompt


@pytest.fixture
def strict(rig):
    return openai.OpenAI(
        base_url=f"{rig.url}/v1", api_key="-", max_retries=0, _strict_response_validation=True
    )


@pytest.mark.parametrize("part", MEDIA)
def test_media_is_refused_in_the_last_user_turn_and_becomes_a_note_elsewhere(rig, part):
    def send(history):
        return fetch(f"{rig.url}/v1/chat/completions", {"messages": history, "max_tokens": 1})

    parts = [{"type": "text", "text": "See"}, part]
    for history in ([user(parts)], [user(parts), assistant("It is")]):
        status, answer, _ = send(history)
        assert (status, answer["error"]["param"]) == (400, "messages[0].content")
        assert "is not supported: this model" in answer["detail"]
    for history in [
        [user(parts), user("And now?")],
        [user(parts), assistant("A cat."), user("And now?")],
        [user(parts), assistant(tool_calls=[CALL]), tool("done")],
        [user("Look"), assistant(tool_calls=[CALL]), tool(parts)],
    ]:
        assert send(history)[0] == 200
        text = rig.stages.last_prompt
        assert "See\n[" in text and "omitted" in text and "AAAA" not in text


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/chat"])
def test_an_image_in_a_tool_result_reaches_the_model_as_a_note(rig, path):
    messages = [user("Look"), assistant(tool_calls=[CALL]), tool([IMAGE])]
    assert fetch(rig.url + path, {"messages": messages, "max_tokens": 1})[0] == 200
    assert "[image omitted: this model reads only text]" in rig.stages.last_prompt


@pytest.mark.parametrize(
    ("sent", "read"),
    [
        (user(["a", {"text": "b"}, {"type": "input_text", "text": "c"}]), user("a\nb\nc")),
        (user({"type": "text", "text": "a"}, name="Ann"), user("a", name="Ann")),
        (assistant(refusal="No."), assistant("No.")),
        (assistant([{"type": "refusal", "refusal": "No."}], refusal="No."), assistant("No.")),
        (assistant(audio={"id": "x"}), assistant("[audio omitted: this model cannot read it]")),
        (
            assistant([{"type": "thinking", "thinking": "Hm"}, {"type": "redacted_thinking"}, "a"]),
            assistant("a", reasoning_content="Hm"),
        ),
        (
            assistant([{"type": "thinking", "thinking": [{"type": "text", "text": "Hm"}]}]),
            assistant("", reasoning_content="Hm"),
        ),
        (
            assistant("a", reasoning_details=[{"type": "reasoning.text", "text": "Hm"}]),
            assistant("a", reasoning_content="Hm"),
        ),
        (
            assistant([{"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}}]),
            assistant("", tool_calls=[READ_CALL]),
        ),
        (
            assistant([{"type": "tool_call", "id": "1", "name": "f"}], tool_calls=[CALL]),
            assistant("", tool_calls=[READ_CALL]),
        ),
        (
            assistant(tool_calls=[{"id": 1, "type": "", "name": "f", "arguments": {"a": 1}}]),
            assistant("", tool_calls=[READ_CALL]),
        ),
        (user([{"type": "tool_result", "tool_use_id": "1", "content": ["ok"]}]), tool("ok")),
        (tool({"größe": [1]}), tool('{"größe": [1]}')),
        (tool([{"type": "dog", "age": 3}]), tool('{"type": "dog", "age": 3}')),
        (tool([1, 2]), tool("[1, 2]")),
        (user([{"type": "user_profile", "name": "Ann"}]), user('[user_profile: {"name": "Ann"}]')),
        (user([{"type": "resource", "resource": {"uri": "a", "text": "hi"}}]), user("hi")),
    ],
)
def test_a_replayed_message_keeps_all_that_it_says(sent, read):
    assert conversation(sent, user("Go on")).messages == [read, user("Go on")]


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        ('{"a": "cut \\ud83d"}', {"a": "cut \ufffd"}),
        ('{"a": "cut \\ud83d', {"a": "cut \ufffd"}),
        ("ls -l", {"arguments": "ls -l"}),
        ("[1]", {"arguments": [1]}),
        ("null", {}),
    ],
)
def test_replayed_arguments_are_never_lost(text, arguments):
    call = CALL | {"function": {"name": "f", "arguments": text}}
    (message,) = conversation(assistant(tool_calls=[call])).messages
    assert message["tool_calls"][0]["function"]["arguments"] == arguments


def test_a_last_message_marked_as_a_prefix_is_continued():
    assert conversation(user("a"), assistant("b", prefix=True)).ending == "continued"


@settings(max_examples=300)
@given(
    st.lists(st.sampled_from(["\ud83d", "\ude00", "\\", "ud83d", "ude00", '"', "é"])), st.booleans()
)
def test_only_a_lone_surrogate_becomes_a_replacement_character(pieces, upper):
    text = "".join(pieces)
    spelt = json.dumps(text)
    if upper:
        spelt = spelt.replace("d83d", "D83D")
    expected = json.loads(spelt).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    assert read_json(f"{{{spelt}: [{spelt}]}}".encode()) == {expected: [expected]}


def test_a_cut_emoji_reaches_the_model_as_a_replacement_character(rig):
    body = {"messages": [user("cut \ud83d")], "max_tokens": 1}
    assert fetch(f"{rig.url}/v1/chat/completions", body)[0] == 200
    assert "cut \ufffd" in rig.stages.last_prompt


keys = st.sampled_from(
    [
        "type",
        "text",
        "content",
        "thinking",
        "name",
        "input",
        "id",
        "function",
        "custom",
        "arguments",
        "tool_use_id",
    ]
)
kinds = st.sampled_from(
    ["text", "thinking", "tool_use", "tool_result", "refusal", "image_url", "file", "custom"]
)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | kinds,
    lambda v: st.lists(v, max_size=2) | st.dictionaries(keys, v, max_size=3),
    max_leaves=8,
)


@settings(max_examples=300)
@given(
    st.sampled_from(["user", "assistant", "tool"]),
    st.sampled_from(["content", "tool_calls", "function_call", "reasoning", "tools"]),
    values,
)
def test_any_message_is_read_as_text_or_refused_by_name(role, key, value):
    try:
        if key == "tools":
            read = conversation(user("a"), tools=[value], tool_choice=value)
        else:
            read = conversation({"role": role, key: value})
    except RequestError as error:
        assert error.param.startswith(("messages[0]", "tool"))
    else:
        assert all(isinstance(message["content"], str) for message in read.messages)


def test_a_hosted_tool_is_left_out_unless_it_is_forced():
    hosted = {"type": "web_search", "web_search": {"enable": True}}
    assert conversation(user("a"), tools=[hosted]).tools is None
    assert conversation(user("a"), tools=[hosted, *TOOLS]).tools.specs == TOOLS
    for choice in ("required", {"type": "web_search"}):
        with pytest.raises(RequestError, match="tool_choice"):
            conversation(user("a"), tools=[hosted], tool_choice=choice)


def test_legacy_functions_make_the_round_trip_streamed_or_not(rig, strict):
    asked = {"model": "", "messages": QUESTION, "functions": FUNCTIONS, "max_tokens": 50}
    with rig.stages.saying(CLOCK):
        (choice,) = strict.chat.completions.create(**asked).choices
        with strict.chat.completions.stream(**asked, function_call={"name": "clock"}) as stream:
            (streamed,) = stream.get_final_completion().choices
    for each in (choice, streamed):
        call = each.message.function_call
        assert (call.name, call.arguments, each.finish_reason) == ("clock", "{}", "function_call")
        assert not each.message.tool_calls
    history = [
        *QUESTION,
        choice.message.to_dict(),
        {"role": "function", "name": "clock", "content": "9"},
    ]
    *_, called, result = conversation(*history).messages
    assert called["tool_calls"][0]["function"]["name"] == result["name"] == "clock"
    assert (result["role"], result["tool_call_id"]) == ("tool", called["tool_calls"][0]["id"])


def test_a_custom_tool_makes_the_round_trip_streamed_or_not(rig, strict):
    named = {"type": "custom", "custom": {"name": "shell"}}
    asked = {"model": "", "messages": QUESTION, "tools": [named], "tool_choice": named}
    said = '<tool_call>\n{"name": "shell", "arguments": {"input": "echo \\"a\\""}}\n</tool_call>'
    with rig.stages.saying(said):
        message = strict.chat.completions.create(**asked).choices[0].message
        events = events_of(fetch(f"{rig.url}/v1/chat/completions", asked | {"stream": True})[1])
    (streamed,) = (call for e in events for call in e["choices"][0]["delta"].get("tool_calls", ()))
    expected = {"name": "shell", "input": 'echo "a"'}
    assert message.tool_calls[0].custom.to_dict() == streamed["custom"] == expected
    strict.chat.completions.create(model="", messages=[*QUESTION, message, tool("a")], max_tokens=1)
    assert said in rig.stages.last_prompt


def test_an_answer_has_a_null_refusal_and_passes_the_clients_strict_validation(rig, strict):
    asked = {"model": "", "messages": QUESTION, "tools": TOOLS, "logprobs": True, "n": 2}
    with rig.stages.saying(f"<think>Hm</think>Well.{CLOCK}"):
        whole = strict.chat.completions.create(**asked).to_dict()
        usage = {"include_usage": True}
        chunks = list(strict.chat.completions.create(**asked, stream=True, stream_options=usage))
    scored = [c.logprobs.to_dict() for chunk in chunks for c in chunk.choices if c.logprobs]
    for choice in whole["choices"]:
        assert choice["message"]["tool_calls"] and scored
        for holder in (choice["message"], choice["logprobs"], *scored):
            assert holder.get("refusal", "missing") is None


def test_a_functions_fields_may_stand_beside_it():
    beside = {"strict": True, "parameters": {"type": "object"}}
    sent = {"type": "function", "function": {"name": "f"}} | beside
    (spec,) = conversation(user("a"), tools=[sent]).tools.specs
    assert spec == {"type": "function", "function": {"name": "f"} | beside}
