"""`octavo serve`, as its users and their clients meet it."""

import contextlib
import ipaddress
import json
import os
import re
import secrets
import subprocess
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import anthropic
import numpy as np
import openai
import psutil
import pydantic
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from octavo.web.recording import read_events
from tests.support import browser as steps
from tests.support.engines import KERNELS, MODEL, eventually
from tests.support.live_server import (
    BIN,
    QUESTION,
    Process,
    check_chats_and_streams,
    client_of,
    events_of,
    fetch,
    health,
    shared_server,
    title,
)
from tests.support.observability import Metrics, generators_after, needs, prometheus
from tests.support.server import MINILM, minilm
from tests.support.waiting import free_port

STORY = {"model": "any", "prompt": "Once upon a time", "extra_body": {"ignore_eos": True}}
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


@contextlib.contextmanager
def start(folder):
    """Starts it in a hostile spot: a long TMPDIR, a read-only folder with a package of our name."""
    (folder / "here/deployments").mkdir(parents=True)
    (folder / "here/deployments/__init__.py").write_text("raise ImportError('not octavo')")
    (folder / "here").chmod(0o555)
    port = free_port()
    env = {"TMPDIR": str(folder), "OCTAVO_PORT": "tcp://127.0.0.1:8000"}
    flags = f"--port {port} --api-key {KEY} --embedding-model {MINILM} --max-model-len 2048"
    flags += " --max-queued-tokens 1000 --max-num-seqs 32"
    flags += " --record ../files/run.jsonl --request-log ../files/requests.jsonl"
    with Process(BIN / "octavo", "serve", *flags.split(), env=env, cwd=folder / "here") as process:
        process.url = f"http://127.0.0.1:{port}"
        process.ask = lambda path, body=None, headers=(): fetch(
            process.url + path, body, BEARER | dict(headers)
        )
        process.files = folder / "files"
        process.wait_for("octavo is ready")
        yield process


@pytest.fixture(scope="module")
def running(smol, tmp_path_factory):
    with shared_server(lambda: start(tmp_path_factory.mktemp("t" * 80))) as running:
        yield running


@pytest.fixture
def server(running):
    return running()


@pytest.fixture
def client(server):
    return client_of(server.url, KEY)


def test_the_official_client_chats_and_streams(server):
    assert "Loading weights" in server.output
    assert f"octavo is ready at {server.url}/v1 with {MODEL}" in server.output
    check_chats_and_streams(server.url, KEY)


@needs("chromium")
def test_in_a_browser_a_chat_streams_and_stops_and_blocks_are_shared_and_freed(server):
    with steps.chromium() as browser, steps.visit(browser, server.url) as page:
        page.get_by_label("API key").fill(KEY)
        page.keyboard.press("Enter")
        steps.tune(page, {"Temperature": "0"})
        steps.a_chat_streams_and_is_stopped(page)
        steps.blocks_fill_are_shared_and_free_up(page, server.url, BEARER)


def test_health_and_models_say_what_runs(server):
    status, report, _ = server.ask("/health")
    runtime = report.pop("runtime")
    assert status == 200 and report.pop("uptime_seconds") > 0
    server.ask("/v1/completions", {"prompt": "a"})
    assert server.ask("/health")[1]["requests_served"] == report.pop("requests_served") + 1
    assert report.pop("models") == {
        MODEL: {"status": "ok", "runtime": runtime},
        MINILM: {"status": "ok", "runtime": None},
    }
    assert report == {
        "status": "ok",
        "model": MODEL,
        "max_batch_size": 16,
        "batch_wait_ms": 3,
        "cuda_allocated_gib": 0,
    }
    expected = {"device": "cpu", "backend": "native", "kernels": KERNELS[0], "quantization": "fp8"}
    assert runtime.items() >= expected.items() and 134e6 < runtime["weight_bytes"] < 136e6
    model, embedding = server.ask("/v1/models")[1]["data"]
    assert (model["id"], model["max_model_len"], model["quantization"]) == (MODEL, 2048, "fp8")
    assert (embedding["id"], embedding["max_model_len"]) == (MINILM, 256)


def test_answers_fit_the_official_schemas_and_count_their_tokens(server, client, tokenizer):
    body = {"messages": QUESTION, "temperature": 0}
    whole = ChatCompletion.model_validate(server.ask("/v1/chat/completions", body)[1])
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True).input_ids
    answer = tokenizer.encode(whole.choices[0].message.content)
    assert whole.choices[0].finish_reason == "stop"
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (
        len(prompt),
        len(answer) + 1,
    )

    options = {"include_usage": True, "continuous_usage_stats": True}
    streamed = body | {"stream": True, "stream_options": options}
    events = events_of(server.ask("/v1/chat/completions", streamed)[1])
    *chunks, last = map(ChatCompletionChunk.model_validate, events)
    assert chunks[0].choices[0].delta.role == "assistant"
    assert [c.choices[0].finish_reason for c in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    assert 0 < chunks[0].usage.completion_tokens < last.usage.completion_tokens
    assert last.choices == [] and last.usage.total_tokens == whole.usage.total_tokens
    assert last.usage.prompt_tokens_details.cached_tokens == (len(prompt) - 1) // 16 * 16

    with client.chat.completions.stream(model="any", **body) as stream:
        assert (
            stream.get_final_completion().choices[0].message.content
            == whole.choices[0].message.content
        )
    with_bom = b'\xef\xbb\xbf{"prompt": [5], "ignore_eos": true, "seed": -1, "stop": null}'
    completion = Completion.model_validate(server.ask("/v1/completions", with_bom)[1])
    assert completion.usage.completion_tokens == 16


def test_a_stop_string_cuts_the_text_and_the_count(client, tokenizer):
    asked = STORY | {"temperature": 0, "max_tokens": 40}
    text = client.completions.create(**asked).choices[0].text
    ids = tokenizer.encode(text)
    before = tokenizer.decode(ids[:4])
    stop = text[len(before) - 2 : len(before) + 1]
    assert text.index(stop) == len(before) - 2
    stopped = client.completions.create(**asked, stop=stop)
    assert (stopped.choices[0].text, stopped.choices[0].finish_reason) == (before[:-2], "stop")
    assert stopped.usage.completion_tokens == 5
    chunks = client.completions.create(**asked, stop=["never said", stop], stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == before[:-2]


def test_a_seeded_request_gives_the_same_text_among_fifteen_others(client):
    def tell(seed):
        asked = STORY | {"prompt": "Once upon a time" + " and again" * seed, "seed": seed}
        chunks = client.completions.create(
            **asked,
            max_tokens=60 + seed,
            top_p=0.95,
            stream=True,
            extra_headers={"X-Request-Id": "same"},
        )
        return "".join(chunk.choices[0].text for chunk in chunks)

    alone = tell(7)
    with ThreadPoolExecutor(16) as pool:
        together = list(pool.map(tell, range(16)))
    assert together[7] == alone and len(set(together)) == 16


def test_max_tokens_is_clamped_to_the_context(client):
    answer = client.completions.create(**STORY | {"prompt": [9] * 2042}, max_tokens=10**9)
    assert (answer.usage.total_tokens, answer.choices[0].finish_reason) == (2048, "length")


def test_bad_requests_get_openais_errors_and_a_stream_beside_them_does_not_notice(server, client):
    asked = STORY | {"seed": 1, "max_tokens": 150}
    stream = client.completions.create(**asked, stream=True)
    for path, body, status, param in [
        ("completions", b"{nope", 400, None),
        ("completions", {"prompt": ""}, 400, "prompt"),
        ("completions", {"prompt": [49152]}, 400, "prompt"),
        ("completions", {"prompt": "a", "max_tokens": "many"}, 400, "max_tokens"),
        ("completions", {"prompt": "a", "n": 200}, 400, "n"),
        ("completions", {"prompt": "word " * 2_000_000}, 400, "prompt"),
        ("completions", {"prompt": "word " * 3_400_000}, 413, None),
        ("chat/completions", {"messages": "Hello"}, 400, "messages"),
        ("chat/completions", None, 405, None),
        ("nothing", {}, 404, None),
    ]:
        found, content, _ = server.ask(f"/v1/{path}", body)
        assert (found, content["error"]["param"]) == (status, param)
        assert content["detail"] == content["error"]["message"]
    with pytest.raises(openai.BadRequestError, match=r"2048 tokens.* 5000 ") as caught:
        client.completions.create(model="any", prompt=" word" * 5000, stream=True)
    assert caught.value.code == "context_length_exceeded"
    text = "".join(chunk.choices[0].text for chunk in stream)
    assert text == client.completions.create(**asked).choices[0].text


def test_three_hundred_at_once_get_an_answer_or_a_clean_429(server):
    def ask(index):
        body = {"prompt": [100 + index] * 40, "max_tokens": 8, "stream": index % 2 == 0}
        body |= {"stream_options": {"continuous_usage_stats": True}} if body["stream"] else {}
        return server.ask("/v1/completions", body)

    before = Metrics(server.url, BEARER)
    with ThreadPoolExecutor(300) as pool:
        futures = [pool.submit(ask, index) for index in range(300)]
        assert health(server.url) == (200, "ok")
    answers = [future.result() for future in futures]
    assert {status for status, _, _ in answers} == {200, 429}
    after, usages = Metrics(server.url, BEARER), []
    lines = map(json.loads, (server.files / "requests.jsonl").read_text().splitlines())
    logged = {line["request_id"]: line for line in lines}
    for status, content, headers in answers:
        assert (line := logged[headers["X-Request-Id"]])["status"] == status
        if status == 429:
            assert content["error"]["code"] == "queue_full" and int(headers["Retry-After"]) > 0
        else:
            events = events_of(content) if isinstance(content, str) else [content]
            assert all("choices" in event and "error" not in event for event in events)
            assert events[-1]["choices"][0]["finish_reason"] in ("length", "stop")
            usages.append(events[-1]["usage"])
            assert line["completion_tokens"] == usages[-1]["completion_tokens"] and line["replica"]
    for name, field in ("prompt", "prompt_tokens"), ("generation", "completion_tokens"):
        counter = f"vllm:{name}_tokens_total"
        assert after(counter) - before(counter) == sum(usage[field] for usage in usages)


@needs("prometheus")
@pytest.mark.slow
def test_prometheus_scrapes_and_every_query_of_the_dashboard_has_data(server, client, tmp_path):
    with prometheus(tmp_path, server.url, KEY) as unanswered:
        eventually(lambda: client.completions.create(**STORY) and not unanswered(), 90)
    assert all(
        "should not contain ':'" in line for line in Metrics(server.url, BEARER).complaints()
    )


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
    count = server.ask("/tokenize", {"messages": QUESTION})[1]["count"]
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
        ids = pool.submit(server.ask, "/tokenize", {"messages": talk})
        status, answer, _ = server.ask("/v1/completions", deep)
        assert (status, answer["error"]["code"]) == (400, "invalid_grammar")  # it overflows a stack
    expected = tokenizer.apply_chat_template(talk, add_generation_prompt=True).input_ids
    assert ids.result()[1]["tokens"] == expected
    assert server.ask(f"/abort/{name}", b"")[1] == {"aborted": True}
    assert list(stream)[-1].choices[0].finish_reason == "abort"
    assert server.ask(f"/abort/{name}", b"")[1] == {"aborted": False}


@pytest.mark.parametrize(
    "headers", [{}, {"x-request-timeout-seconds": "200"}], ids=["rpc", "serve"]
)
def test_a_large_answer_comes_whole_by_either_way_from_the_proxy(server, tokenizer, headers):
    longest = max(tokenizer.get_vocab().items(), key=lambda item: len(item[0]))[1]
    text = server.ask("/detokenize", {"tokens": [longest] * 200_000}, headers)[1]["prompt"]
    assert text == tokenizer.decode([longest]) * 200_000 and len(text) > 9 << 20


def test_neither_the_key_nor_a_prompt_is_in_a_log_or_a_command_line(server):
    messages = [{"role": "user", "content": CANARY}]
    for extra, status in [({}, 200), ({"guided_regex": f"({CANARY}"}, 400), ({"n": CANARY}, 400)]:
        body = {"messages": messages, "max_tokens": 1, "colour": CANARY} | extra
        assert server.ask("/v1/chat/completions", body)[0] == status
    keyless = [fetch(server.url + path)[0] for path in ("/", "/metrics", "/health")]
    assert keyless == [401, 401, 200]
    texts = [
        server.logs,
        server.output + "".join(file.read_text() for file in server.files.iterdir()),
        *(" ".join(process.cmdline()) for process in server.family()),
    ]
    assert texts[0].count("request field 'colour'") == 1 and "--max-model-len" in texts[2]
    for secret in (KEY, CANARY, "hides a slow client"):
        assert not any(secret in text for text in texts)


def test_embeddings_alone_and_at_once_are_the_librarys(server, client):
    texts = [f"Sentence {n} is " + "very " * n + "long." for n in range(100)]
    expected = minilm().encode(texts)

    def embed(given, **options):
        answer = client.embeddings.create(model=MINILM, input=given, **options)
        return [entry.embedding for entry in answer.data]

    with ThreadPoolExecutor(16) as pool:
        apart = [vector for (vector,) in pool.map(embed, texts)]
    for found in map(np.array, (apart, embed(texts, encoding_format="float"))):
        cosines = (found * expected).sum(1) / np.linalg.norm(found, axis=1)
        assert cosines.min() > 0.9999 and abs(found - expected).max() < 1e-5
    with pytest.raises(openai.BadRequestError, match="256 tokens"):
        embed("word " * 300)


def test_only_what_runs_a_model_holds_torch_and_nothing_listens_beyond_loopback(server):
    for process in server.family():
        if psutil.LINUX:
            has_torch = any("libtorch" in area.path for area in process.memory_maps())
            assert has_torch == title(process).endswith((":Generator", ":Embedder"))
        listening = [c.laddr.ip for c in process.net_connections() if c.status == "LISTEN"]
        addresses = [ipaddress.ip_address(ip.removeprefix("::ffff:")) for ip in listening]
        assert all(address.is_loopback for address in addresses), title(process)


def test_a_replicas_warnings_reach_the_log(server):
    server.ask("/v1/completions", {"prompt": "a", "max_tokens": 1, "hue": "red"})
    eventually(lambda: "unknown request field 'hue'" in server.logs)


@needs("chromium")
def test_its_recording_plays_from_a_file(server, tmp_path):
    recording = server.files / "run.jsonl"

    def ends_idle_with_cached_blocks():
        generators = generators_after(read_events(recording)).values()
        return any(each["blocks"]["cached"] and not each["running"] for each in generators)

    server.ask("/v1/completions", {"prompt": [5] * 40, "max_tokens": 1})
    eventually(ends_idle_with_cached_blocks, 30)
    command = BIN / "octavo", "replay", recording, "--export", tmp_path
    subprocess.run(command, check=True)
    with (
        steps.chromium() as browser,
        steps.visit(browser, (tmp_path / "index.html").as_uri()) as page,
    ):
        page.get_by_label("Position").press("End")
        steps.blocks(page, r"0 in use, 0 shared, [1-9]")
        assert page.locator("#graph strong").count() == 5


def test_ctrl_c_leaves_no_process_behind(server):
    family = server.family()
    assert len(family) > 8
    assert server.interrupt() == 0
    assert [p for p in family if p.is_running() and p.status() != psutil.STATUS_ZOMBIE] == []
    assert "Traceback" not in server.output
