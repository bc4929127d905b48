"""/v1/responses and /v1/messages, through the official clients and against their types."""

import json

import anthropic
import openai
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from openai.types.responses import Response, ResponseStreamEvent

from tests.support.chat_templates import CALLS, FAMILIES, FUNCTIONS
from tests.support.live_server import QUESTION, fetch

SAID = f"<think>Hm.</think>Let me see.\n{FAMILIES['hermes'].said}"
RESPONSE_TOOLS = [{"type": "function", "parameters": None, "strict": None} | f for f in FUNCTIONS]
MESSAGE_TOOLS = [{"name": f["name"], "input_schema": f.get("parameters", {})} for f in FUNCTIONS]
ASKED = {"model": "any", "messages": QUESTION, "max_tokens": 200}


@pytest.fixture(autouse=True, scope="module")
def template(rig):
    rig.stages.use_template(FAMILIES["hermes"].template)
    yield
    rig.stages.use_template(None)


def checked_events(rig, path, body, kind):
    *blocks, _ = fetch(rig.url + path, body | {"stream": True})[1].split("\n\n")
    adapter, events = pydantic.TypeAdapter(kind), []
    for name, data in (block.split("\n") for block in blocks):
        events.append(adapter.validate_python(json.loads(data.removeprefix("data: "))))
        assert name == f"event: {events[-1].type}"
    return events


def test_a_response_has_reasoning_text_and_calls_which_go_back_as_one_turn(rig):
    asked = {"model": "any", "input": "Hi", "instructions": "Be brief.", "tools": RESPONSE_TOOLS}
    with rig.stages.saying(SAID):
        whole = Response.model_validate(fetch(f"{rig.url}/v1/responses", asked)[1])
        events = checked_events(rig, "/v1/responses", asked, ResponseStreamEvent)
        with rig.openai.responses.stream(**asked) as stream:
            streamed = stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", "response.completed")
    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert done == events[-1].response.output
    for item in done[2:]:
        deltas = [e.delta for e in events if e.type.endswith("delta") and e.item_id == item.id]
        assert "".join(deltas) == item.arguments
    for response in (whole, streamed):
        thought, _, *calls = response.output
        assert (thought.content[0].text, response.output_text) == ("Hm.", "Let me see.")
        assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLS
        assert response.usage.output_tokens_details.reasoning_tokens == 5

    results = [{"type": "function_call_output", "call_id": c.call_id, "output": "4"} for c in calls]
    rig.openai.responses.create(
        model="any", input=[*QUESTION, *streamed.output, *results], max_output_tokens=1
    )
    assert "assistant\n<think>Hm.</think>Let me see.<tool_call>" in rig.stages.last_prompt
    assert rig.stages.last_prompt.count("<|im_start|>tool\n4") == 2


def test_a_cut_response_is_incomplete_and_may_have_logprobs(rig):
    asked = {"input": "Hi", "max_output_tokens": 2, "include": ["message.output_text.logprobs"]}
    with rig.stages.saying("one two three"):
        response = checked_events(rig, "/v1/responses", asked, ResponseStreamEvent)[-1].response
    assert (response.status, response.incomplete_details.reason) == (
        "incomplete",
        "max_output_tokens",
    )
    assert [entry.token for entry in response.output[0].content[0].logprobs] == ["one", " two"]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "web_search"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "image 1 is not"),
    ],
)
def test_stored_state_and_images_are_refused_by_name(rig, fields, named):
    with pytest.raises(openai.BadRequestError, match=named):
        rig.openai.responses.create(**{"model": "any", "input": "Hi"} | fields)


def test_a_message_has_thinking_text_and_calls_which_go_back_as_one_turn(rig):
    asked = ASKED | {
        "tools": MESSAGE_TOOLS,
        "thinking": {"type": "adaptive"},
        "system": "Be brief.",
    }
    with rig.stages.saying(SAID):
        whole = Message.model_validate(fetch(f"{rig.url}/v1/messages", asked)[1])
        events = checked_events(rig, "/v1/messages", asked, RawMessageStreamEvent)
        with rig.anthropic.messages.stream(**asked) as stream:
            streamed = stream.get_final_message()
    assert (events[0].type, events[-1].type) == ("message_start", "message_stop")
    del asked["max_tokens"]
    count = rig.anthropic.messages.count_tokens(**asked).input_tokens
    for message in (whole, streamed):
        thought, text, *calls = message.content
        assert (thought.thinking, text.text, message.stop_reason) == (
            "Hm.",
            "Let me see.",
            "tool_use",
        )
        assert [(call.name, call.input) for call in calls] == CALLS
        assert message.usage.input_tokens + message.usage.cache_read_input_tokens == count
    assert streamed.usage.cache_read_input_tokens > 0

    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "4"} for call in calls]
    turns = [
        {"role": "assistant", "content": streamed.content},
        {"role": "user", "content": results},
    ]
    rig.anthropic.messages.create(**ASKED | {"messages": QUESTION + turns, "max_tokens": 1})
    assert "assistant\n<think>Hm.</think>Let me see.<tool_call>" in rig.stages.last_prompt
    assert rig.stages.last_prompt.count("<|im_start|>tool\n4") == 2


def test_a_message_continues_a_prefill_and_names_its_stop_sequence(rig):
    begun = {"messages": [*QUESTION, {"role": "assistant", "content": "It is"}]}
    with rig.stages.saying(" Paris. Yes"):
        message = rig.anthropic.messages.create(**ASKED | begun, stop_sequences=["!", "."])
        cut = rig.anthropic.messages.create(**ASKED | {"max_tokens": 1})
    assert (message.content[0].text, message.stop_sequence) == (" Paris", ".")
    assert (message.stop_reason, cut.stop_reason) == ("stop_sequence", "max_tokens")
    forced = {"tools": MESSAGE_TOOLS, "tool_choice": {"type": "tool", "name": "clock"}}
    assert [block.name for block in rig.anthropic.messages.create(**ASKED, **forced).content] == [
        "clock"
    ]


@pytest.mark.parametrize(
    ("content", "words"), [("word " * 3000, "prompt is too long"), ([{"type": "image"}], "image")]
)
def test_errors_have_anthropics_shape(rig, content, words):
    with pytest.raises(anthropic.BadRequestError, match=words) as caught:
        rig.anthropic.messages.create(
            **ASKED | {"messages": [{"role": "user", "content": content}]}
        )
    body = caught.value.body
    assert (body["type"], body["error"]["type"]) == ("error", "invalid_request_error")


@pytest.mark.parametrize("protocol", ["chat", "responses", "messages"])
def test_an_error_in_mid_stream_is_raised_by_the_official_client(rig, protocol):
    create, asked, error = {
        "chat": (rig.openai.chat.completions.create, ASKED, openai.APIError),
        "responses": (rig.openai.responses.create, {"model": "", "input": "Hi"}, openai.APIError),
        "messages": (rig.anthropic.messages.create, ASKED, anthropic.APIError),
    }[protocol]
    stream = create(**asked, stream=True, extra_body={"ignore_eos": True, "max_tokens": 2000})
    rig.stages.broken = True
    try:
        with pytest.raises(error, match="generator became unavailable"):
            list(stream)
    finally:
        rig.stages.broken = False
