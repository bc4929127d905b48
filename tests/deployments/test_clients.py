"""Other people's clients, against the live graph with the real model and an API key."""

import json
import os
import re
import secrets
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import anthropic
import openai
import pydantic
import pytest

from benchmarks.waiting import free_port
from tests.deployments.live import BIN, QUESTION, Process, client_of, fetch
from tests.support import MODEL

KEY, CANARY = (secrets.token_hex(12) for _ in range(2))
BEARER = {"Authorization": f"Bearer {KEY}"}
GREEDY = {"model": "any", "temperature": 0}
WEATHER = [{"role": "user", "content": "What is the weather in Paris?"}]
RESULT = "It is raining in Paris."


class Capital(pydantic.BaseModel):
    city: str = pydantic.Field(max_length=20)
    in_europe: bool


class Weather(pydantic.BaseModel):
    """Gives the weather in a city."""

    city: Literal["Paris", "Rome"]


@pytest.fixture(scope="module")
def server(smol):
    port = free_port()
    flags = f"--port {port} --api-key {KEY} --max-model-len 2048 --warmup-batches 1"
    with Process(BIN / "octavo", "serve", *flags.split()) as process:
        process.url = f"http://127.0.0.1:{port}"
        process.wait_for("octavo is ready")
        yield process


@pytest.fixture
def client(server):
    return client_of(server.url, KEY)


def test_openais_chat_parses_streams_and_completes_a_tool_round_trip(client):
    chat = client.chat.completions
    parsed = chat.parse(**GREEDY, messages=QUESTION, response_format=Capital)
    assert parsed.choices[0].message.parsed.city == "Paris"
    assert re.fullmatch("fp_[0-9a-f]{12}", parsed.system_fingerprint)
    with chat.stream(**GREEDY, messages=QUESTION, response_format=Capital) as stream:
        assert stream.get_final_completion().choices[0].message == parsed.choices[0].message

    tools = {"tools": [openai.pydantic_function_tool(Weather)], "parallel_tool_calls": False}
    with chat.stream(**GREEDY, **tools, messages=WEATHER, tool_choice="required") as stream:
        (choice,) = stream.get_final_completion().choices
    (call,) = choice.message.tool_calls
    assert (call.function.parsed_arguments.city, choice.finish_reason) == ("Paris", "tool_calls")
    history = [
        *WEATHER,
        choice.message,
        {"role": "tool", "tool_call_id": call.id, "content": RESULT},
    ]
    answer = chat.create(**GREEDY, **tools, messages=history, max_tokens=40)
    assert "rain" in answer.choices[0].message.content


def test_openais_responses_parse_stream_and_complete_a_tool_round_trip(client):
    responses = client.responses
    assert (
        responses.parse(**GREEDY, input=QUESTION, text_format=Capital).output_parsed.city == "Paris"
    )
    tools = {"tools": [openai.pydantic_function_tool(Weather)], "parallel_tool_calls": False}
    with responses.stream(**GREEDY, **tools, input=WEATHER, tool_choice="required") as stream:
        (call,) = stream.get_final_response().output
    assert call.parsed_arguments.city == "Paris"
    history = [
        *WEATHER,
        call,
        {"type": "function_call_output", "call_id": call.call_id, "output": RESULT},
    ]
    assert (
        "rain"
        in responses.parse(**GREEDY, **tools, input=history, max_output_tokens=40).output_text
    )


def test_anthropics_client_parses_streams_counts_and_completes_a_tool_round_trip(server):
    messages = anthropic.Anthropic(base_url=server.url, api_key=KEY, max_retries=0).messages
    asked = {"model": "any", "max_tokens": 40, "extra_body": {"temperature": 0}}
    parsed = messages.parse(**asked, messages=QUESTION, output_format=Capital)
    assert parsed.parsed_output.city == "Paris"
    count = messages.count_tokens(model="any", messages=QUESTION).input_tokens
    assert count == parsed.usage.input_tokens + parsed.usage.cache_read_input_tokens

    asked["tools"] = [{"name": "Weather", "input_schema": Weather.model_json_schema()}]
    forced = {"type": "tool", "name": "Weather"}
    with messages.stream(**asked, messages=WEATHER, tool_choice=forced) as stream:
        (call,) = stream.get_final_message().content
    assert call.input == {"city": "Paris"}
    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    turns = [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    with messages.stream(**asked, messages=WEATHER + turns) as stream:
        assert "rain" in "".join(stream.text_stream)
    with pytest.raises(anthropic.AuthenticationError):
        anthropic.Anthropic(base_url=server.url, api_key="wrong").models.list()


@pytest.mark.parametrize(
    ("provider", "path"), [("hosted_vllm", "/v1"), ("openai", "/v1"), ("anthropic", "")]
)
def test_litellm_streams_calls_tools_counts_and_knows_an_overlong_prompt(server, provider, path):
    os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"  # or it would download one
    import litellm

    asked = GREEDY | {"model": f"{provider}/{MODEL}", "api_base": server.url + path, "api_key": KEY}
    asked |= {"max_tokens": 40, "messages": QUESTION}
    whole = litellm.completion(**asked)
    *chunks, last = litellm.completion(**asked, stream=True, stream_options={"include_usage": True})
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert "Paris" in text and text == whole.choices[0].message.content
    count = fetch(f"{server.url}/tokenize", {"messages": QUESTION}, BEARER)[1]["count"]
    assert last.usage.prompt_tokens == whole.usage.prompt_tokens == count
    assert last.usage.completion_tokens == whole.usage.completion_tokens

    function = {"name": "Weather", "parameters": Weather.model_json_schema()}
    asked |= {"tools": [{"type": "function", "function": function}], "messages": WEATHER}
    forced = {"type": "function", "function": {"name": "Weather"}}
    streamed = litellm.stream_chunk_builder(
        list(litellm.completion(**asked, tool_choice=forced, stream=True))
    )
    (call,) = streamed.choices[0].message.tool_calls
    assert json.loads(call.function.arguments) == {"city": "Paris"}
    with pytest.raises(litellm.ContextWindowExceededError):
        litellm.completion(**asked | {"messages": [{"role": "user", "content": "word " * 3000}]})


def test_a_stream_outlasts_a_huge_conversation_and_a_deep_grammar_and_then_is_aborted(
    server, client, tokenizer
):
    stream = client.completions.create(
        model="any", prompt=CANARY, max_tokens=2000, stream=True, extra_body={"ignore_eos": True}
    )
    name = next(stream).id
    talk = [{"role": "user", "content": f"Größer {index} " * 100} for index in range(800)]
    links = {f"{i:x}": {"$ref": f"#/$defs/{i + 1:x}"} for i in range(28000)} | {
        f"{28000:x}": {"const": 7}
    }
    deep = {"prompt": CANARY, "guided_json": {"$ref": "#/$defs/0", "$defs": links}}
    with ThreadPoolExecutor() as pool:
        ids = pool.submit(fetch, f"{server.url}/tokenize", {"messages": talk}, BEARER)
        status, answer, _ = fetch(f"{server.url}/v1/completions", deep, BEARER)
        assert (status, answer["error"]["code"]) == (400, "invalid_grammar")  # it overflows a stack
    expected = tokenizer.apply_chat_template(talk, add_generation_prompt=True).input_ids
    assert ids.result()[1]["tokens"] == expected
    assert fetch(f"{server.url}/abort/{name}", b"", BEARER)[1] == {"aborted": True}
    assert list(stream)[-1].choices[0].finish_reason == "abort"
    assert fetch(f"{server.url}/abort/{name}", b"", BEARER)[1] == {"aborted": False}


def test_an_answer_larger_than_one_of_serves_messages_comes_whole(server, tokenizer):
    longest = max(tokenizer.get_vocab().items(), key=lambda item: len(item[0]))[1]
    text = fetch(f"{server.url}/detokenize", {"tokens": [longest] * 200_000}, BEARER)[1]["prompt"]
    assert text == tokenizer.decode([longest]) * 200_000 and len(text) > 9 << 20


def test_neither_the_key_nor_a_prompt_is_in_a_log_or_a_command_line(server):
    messages = [{"role": "user", "content": CANARY}]
    for extra, status in [({}, 200), ({"guided_regex": f"({CANARY}"}, 400), ({"n": CANARY}, 400)]:
        body = {"messages": messages, "max_tokens": 1, "colour": CANARY} | extra
        assert fetch(f"{server.url}/v1/chat/completions", body, BEARER)[0] == status
    assert [fetch(f"{server.url}/{path}")[0] for path in ("", "metrics", "health")] == [
        401,
        401,
        200,
    ]
    texts = [
        server.logs,
        server.output,
        *(" ".join(process.cmdline()) for process in server.family()),
    ]
    assert texts[0].count("request field 'colour'") == 1 and "--max-model-len" in texts[2]
    for secret in (KEY, CANARY, "hides a slow client"):
        assert not any(secret in text for text in texts)
