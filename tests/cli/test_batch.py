"""`octavo batch`: what it sends, and what it says about errors."""

import fcntl
import subprocess
import time

import pytest

from tests.support.cli import Batch, jsonl, octavo, openai_row
from tests.support.engines import eventually
from tests.support.live_server import BIN, QUESTION, Process
from tests.support.waiting import free_port


@pytest.fixture
def real(rig, tmp_path):
    """`octavo batch` against the real routes."""
    return Batch(f"{rig.url}/v1/", tmp_path)


def test_every_line_gets_an_answer_or_an_error_once_at_low_priority(rig, real):
    chat = openai_row("chat", "/v1/chat/completions", messages=QUESTION)
    del chat["body"]["prompt"]
    bad = [openai_row("hot", temperature=-1), openai_row("far", "not/a/path"), "{", "[]"]
    real.write(openai_row("text", stream=True), chat, *bad, openai_row("text"), "")
    assert "2 answers and 5 errors" in real.run().stdout
    assert rig.stages.admitted[0].priority > 0
    text, chat, hot, far, *nameless = lines = real.lines()
    assert list(text) == ["id", "custom_id", "response", "error"]
    assert text["response"]["body"]["usage"]["completion_tokens"] == 2
    assert chat["error"] is None and hot["response"]["status_code"] == 400
    assert "temperature" in hot["error"]["message"] and far["response"] is None
    messages = [(each["custom_id"], each["error"]["message"][:6]) for each in nameless]
    assert messages == [(None, "line 5"), (None, "line 6"), (None, "line 7")]
    assert "2 answers and 5 errors" in real.run().stdout and real.lines()[:2] == lines[:2]
    assert len({each["id"] for each in real.lines()}) == len(real.lines()) == 7


def test_plain_rows_are_answered_in_order_and_name_their_row(real):
    rows = [{"prompt": "a"}, {"messages": QUESTION, "label": 4}, {"prompt": "a"}]
    real.write(*rows, "", {"custom_id": "own", "prompt": "b", "max_tokens": 1, "n": 2})
    assert real.run("--max-tokens", 3, "--model", "org/wide").status == 0
    *plain, named = real.lines()
    assert [(line["line"], line["input"]) for line in plain] == list(enumerate(rows, 1))
    assert named["custom_id"] == "own"
    assert [body["usage"]["completion_tokens"] for body in real.bodies()] == [3, 3, 3, 2]
    assert real.bodies()[1]["object"] == "chat.completion"


def test_the_flags_fill_in_only_what_a_row_leaves_out(batch):
    batch.write(
        {"prompt": "a", "messages": None, "custom_id": None, "model": None, "seed": 1},
        {"messages": [], "model": "own", "max_completion_tokens": 9},
        {"url": "/v1/responses", "input": "a"},
        {"url": "/v1/embeddings", "input": "a"},
        {"body": {"messages": []}},
    )
    assert batch.run("--model", "m", "--max-tokens", 5).status == 0
    left_out = "priority", "stream", "messages", "prompt", "input"
    sent = [
        (body["path"], {k: v for k, v in body["request"].items() if k not in left_out})
        for body in batch.bodies()
    ]
    assert sent == [
        ("/v1/completions", {"model": "m", "max_tokens": 5, "seed": 1}),
        ("/v1/chat/completions", {"model": "own", "max_completion_tokens": 9}),
        ("/v1/responses", {"model": "m", "max_output_tokens": 5}),
        ("/v1/embeddings", {"model": "m"}),
        ("/v1/chat/completions", {"model": "m", "max_tokens": 5}),
    ]


def test_errors_show_their_cause_fail_the_run_and_go_once_corrected(real):
    real.write(openai_row("ok"), *(openai_row(name, temperature=-1) for name in range(8)), "{")
    result = real.run()
    assert result.status == 3 and result.stderr.count("temperature") == 1
    assert "line 2 and 7 more like it failed: temperature" in result.stderr
    assert "line 10 failed: it is not JSON" in result.stderr
    answer = real.lines()[0]
    real.write(openai_row("ok"), *map(openai_row, range(8)), {"prompt": "a", "max_tokens": 1})
    assert real.run().status == 0 and real.lines()[0] == answer
    assert [line["custom_id"] for line in real.lines()] == ["ok", *range(8), None]
    assert not any(line["error"] for line in real.lines())
    assert set(real.files()) == {"in.jsonl", "out.jsonl"}


def test_a_failed_row_is_tried_again_even_if_it_is_unchanged(batch, echo):
    batch.write(openai_row("a"))
    echo.refusal = "no such model"
    assert batch.run().status == 3
    echo.refusal = None
    assert batch.run().status == 0 and [body["serial"] for body in batch.bodies()] == [2]


def test_the_error_report_is_brief_and_cannot_drive_the_terminal(batch):
    noisy = "\x1b[2J\x9b\u202e\r\n" + "long " * 999
    causes = [noisy, noisy, *"abcdefgh"]
    batch.write(*({"prompt": "a", "refuse": cause} for cause in causes))
    report = batch.run().stderr
    assert report.replace("\n", "").isprintable() and len(report) < 1000
    assert r"\x1b[2J" in report and "4 more failed for other causes" in report
    batch.write({"\x1b[2J": 1}, {"custom_id": "\x1b"}, {"custom_id": "\x1b"})
    assert "\x1b" not in batch.run().stderr


def test_the_input_may_be_a_pipe(batch, echo):
    command = BIN / "octavo", "batch", "/dev/stdin", batch.out, "--url", echo.url
    rows = jsonl([{"prompt": "a"}, "{"])
    done = subprocess.run(command, input=rows, capture_output=True, text=True)
    assert done.returncode == 3 and "1 answers and 1 errors" in done.stdout


def test_killed_and_run_again_it_leaves_each_id_once(rig, real, monkeypatch):
    names = [f"r{index}" for index in range(40)]
    real.write(*map(openai_row, names))
    step = rig.stages.engine.step
    with monkeypatch.context() as patch, Process(BIN / "octavo", *real.arguments) as process:
        patch.setattr(rig.stages.engine, "step", lambda: time.sleep(0.1) or step())
        eventually(lambda: real.out.exists() and real.out.stat().st_size > 2000, 60)
        process.popen.kill()
    assert real.out.read_text().count("\n") < 40
    result = real.run()
    assert "40 answers and 0 errors" in result.stdout and "40 of 40" in result.stderr
    assert [line["custom_id"] for line in real.lines()] == names


def test_a_request_that_the_server_loses_is_tried_again(rig, real, monkeypatch):
    real.write(openai_row("a"))
    generate, calls = rig.stages.generate, []

    def lose_it_until_the_server_gives_up(requests):
        calls.append(requests)
        return generate(requests) if len(calls) > 4 else None

    monkeypatch.setattr(rig.stages, "generate", lose_it_until_the_server_gives_up)
    assert real.run().status == 0 and len(calls) == 5


def test_a_mistake_is_named_and_touches_no_file(batch):
    assert "in.jsonl" in batch.run().stderr
    batch.write(openai_row("a"))
    before = batch.files()
    assert "no server answers" in batch.run("--url", f"127.0.0.1:{free_port()}").stderr
    assert "both" in octavo("batch", batch.source, batch.source).stderr
    flags = batch.arguments[3:]
    assert "not a regular file" in octavo("batch", batch.source, batch.folder, *flags).stderr
    assert batch.files() == before
    with batch.out.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert "another run" in batch.run().stderr
    batch.out.write_text("my notes")
    assert "line 1 of" in batch.run().stderr
    assert batch.files() == before | {"out.jsonl": b"my notes"}
