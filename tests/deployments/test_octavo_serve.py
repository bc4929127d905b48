"""`octavo serve`, as its users and their clients meet it."""

import ipaddress
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
import torch
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from benchmarks.waiting import free_port
from tests.deployments.live import (
    BIN,
    QUESTION,
    Process,
    check_chats_and_streams,
    client_of,
    events_of,
    fetch,
    health,
    title,
)
from tests.support import KERNELS, MODEL, edit_config, eventually, save_tiny

STORY = {"model": "any", "prompt": "Once upon a time", "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def server(smol, tmp_path_factory):
    """Started in a hostile spot: a long TMPDIR, a read-only folder with a package of our name."""
    folder = tmp_path_factory.mktemp("t" * 80)
    (folder / "here/deployments").mkdir(parents=True)
    (folder / "here/deployments/__init__.py").write_text("raise ImportError('not octavo')")
    (folder / "here").chmod(0o555)
    port = free_port()
    env = {"TMPDIR": str(folder), "OCTAVO_PORT": "tcp://127.0.0.1:8000"}
    flags = [
        "--port",
        port,
        "--max-model-len",
        2048,
        "--max-queued-tokens",
        1000,
        "--max-num-seqs",
        32,
    ]
    with Process(BIN / "octavo", "serve", *flags, env=env, cwd=folder / "here") as process:
        process.url = f"http://127.0.0.1:{port}"
        process.wait_for("octavo is ready")
        yield process


@pytest.fixture
def client(server):
    return client_of(server.url)


def test_the_official_client_chats_and_streams(server):
    assert "Loading weights" in server.output
    assert f"octavo is ready at {server.url}/v1 with {MODEL}" in server.output
    check_chats_and_streams(server.url)


def test_health_and_models_say_what_runs(server):
    status, report, _ = fetch(f"{server.url}/health")
    runtime = report.pop("runtime")
    assert status == 200 and report.pop("uptime_seconds") > 0
    fetch(f"{server.url}/v1/completions", {"prompt": "a"})
    assert fetch(f"{server.url}/health")[1]["requests_served"] == report.pop("requests_served") + 1
    assert report == {
        "status": "ok",
        "model": MODEL,
        "max_batch_size": 16,
        "batch_wait_ms": 3,
        "cuda_allocated_gib": 0,
    }
    expected = {"device": "cpu", "backend": "native", "kernels": KERNELS[0], "quantization": "fp8"}
    assert runtime.items() >= expected.items() and 134e6 < runtime["weight_bytes"] < 136e6
    (model,) = fetch(f"{server.url}/v1/models")[1]["data"]
    assert (model["id"], model["max_model_len"], model["quantization"]) == (MODEL, 2048, "fp8")


def test_answers_fit_the_official_schemas_and_count_their_tokens(server, client, tokenizer):
    body = {"messages": QUESTION, "temperature": 0}
    whole = ChatCompletion.model_validate(fetch(f"{server.url}/v1/chat/completions", body)[1])
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True).input_ids
    answer = tokenizer.encode(whole.choices[0].message.content)
    assert whole.choices[0].finish_reason == "stop"
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (
        len(prompt),
        len(answer) + 1,
    )

    options = {"include_usage": True, "continuous_usage_stats": True}
    streamed = body | {"stream": True, "stream_options": options}
    events = events_of(fetch(f"{server.url}/v1/chat/completions", streamed)[1])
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
    completion = Completion.model_validate(fetch(f"{server.url}/v1/completions", with_bom)[1])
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
        ("completions", b'{"prompt": "\\ud800"}', 400, None),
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
        found, content, _ = fetch(f"{server.url}/v1/{path}", body)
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
        return fetch(f"{server.url}/v1/completions", body)

    with ThreadPoolExecutor(300) as pool:
        futures = [pool.submit(ask, index) for index in range(300)]
        assert health(server.url) == (200, "ok")
    answers = [future.result() for future in futures]
    assert {status for status, _, _ in answers} == {200, 429}
    for status, content, headers in answers:
        if status == 429:
            assert content["error"]["code"] == "queue_full" and int(headers["Retry-After"]) > 0
        else:
            events = events_of(content) if isinstance(content, str) else [content]
            assert all("choices" in event and "error" not in event for event in events)
            assert events[-1]["choices"][0]["finish_reason"] in ("length", "stop")


def test_only_the_generator_holds_torch_and_only_replicas_listen_beyond_loopback(server):
    for process in server.family():
        if psutil.LINUX:
            has_torch = any("libtorch" in area.path for area in process.memory_maps())
            assert has_torch == title(process).endswith(":Generator")
        listening = [c.laddr.ip for c in process.net_connections() if c.status == "LISTEN"]
        addresses = [ipaddress.ip_address(ip.removeprefix("::ffff:")) for ip in listening]
        beyond = sum(not address.is_loopback for address in addresses)
        assert beyond <= ("ServeReplica" in title(process))  # Serve's own, behind Ray's token


def test_a_replicas_warnings_reach_the_log(server):
    fetch(f"{server.url}/v1/completions", {"prompt": "a", "max_tokens": 1, "hue": "red"})
    eventually(lambda: "unknown request field 'hue'" in server.logs)


def test_ctrl_c_leaves_no_process_behind(server):
    family = server.family()
    assert len(family) > 8
    assert server.interrupt() == 0
    assert [p for p in family if p.is_running() and p.status() != psutil.STATUS_ZOMBIE] == []
    assert "Traceback" not in server.output


def last_words(*arguments):
    with Process(BIN / "octavo", "serve", "--port", free_port(), *arguments) as process:
        assert process.popen.wait(120) != 0
        assert "Traceback" not in process.output
        (line,) = (line for line in process.output.splitlines() if line.startswith("octavo: "))
        assert process.output.endswith(line + "\n")
        return line


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["/no/such/folder"], "/no/such/folder"),
        (["nobody/nothing", "--local-files-only"], "nobody/nothing"),
        (["--max-modl-len", "5"], "--max-model-len"),
        (["--max-model-len", "9000"], "8192"),
        (["--chat-template", "nowhere.jinja"], "nowhere.jinja"),
        (["--min-replicas", "9999"], "9999 generator"),
        (["--tensor-parallel-size", "4"], "3 KV heads"),
    ],
)
def test_a_mistake_ends_in_one_line(smol, arguments, named):
    assert named in last_words(*arguments)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_missing_gpu_ends_in_one_line(smol):
    assert "need 1 GPU" in last_words("--device", "cuda")


def test_a_taken_port_ends_in_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "in use" in last_words("--port", taken.getsockname()[1])


def test_a_failure_inside_a_replica_ends_in_one_line(tiny, sentencepiece, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    shutil.copytree(sentencepiece, folder, dirs_exist_ok=True)
    edit_config(folder, num_hidden_layers=3)
    assert (
        last_words(folder) == "octavo: the checkpoint lacks model.layers.2.input_layernorm.weight"
    )


def test_kernels_that_fail_their_check_show_in_the_log_and_in_health(sentencepiece, tmp_path):
    """Unrepaired, Triton's interpreter really does get a bfloat16 dot wrong."""
    pytest.importorskip("triton")
    experts = {"num_local_experts": 3, "num_hidden_layers": 1, "vocab_size": 320}
    save_tiny(tmp_path, "mixtral", **experts)
    shutil.copytree(sentencepiece, tmp_path, dirs_exist_ok=True)
    port, env = free_port(), {"OCTAVO_KERNELS": "triton-bf16", "TRITON_INTERPRET": "1"}
    flags = f"--port {port} --device cpu --max-model-len 8 --max-num-batched-tokens 4"
    flags += " --warmup-batches 1 --kv-cache-dtype fp8 --enforce-eager"
    with Process(BIN / "octavo", "serve", tmp_path, *flags.split(), env=env) as process:
        process.wait_for("octavo is ready")
        assert "the slow reference stands in for the linear kernel" in process.output
        runtime = fetch(f"http://127.0.0.1:{port}/health")[1]["runtime"]
        assert "linear" in runtime["failed_kernels"] and runtime["kv_cache_dtype"] == "fp8"
        asked = {"prompt": [5, 6], "max_tokens": 3, "ignore_eos": True}
        answer = fetch(f"http://127.0.0.1:{port}/v1/completions", asked)[1]
        assert answer["usage"]["completion_tokens"] == 3
