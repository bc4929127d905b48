"""`octavo batch`."""

import asyncio
import collections
import json
import subprocess
import time

import pytest

from benchmarks.waiting import free_port
from octavo.clients.batch import run_batch
from octavo.clients.ledger import Ledger
from octavo.clients.server import Server
from octavo.errors import StartupError
from tests.deployments.live import BIN, QUESTION, Process
from tests.support import eventually


def line(name, url="/v1/completions", **body):
    body = {"prompt": "a", "max_tokens": 2} | body
    return json.dumps({"custom_id": name, "method": "POST", "url": url, "body": body})


def read(path):
    return list(map(json.loads, path.read_text().splitlines()))


def run(url, source, out):
    return asyncio.run(run_batch(Server(url), source, out, 4, lambda done, total: None))


@pytest.fixture
def files(tmp_path):
    return tmp_path / "in.jsonl", tmp_path / "out.jsonl"


def test_every_line_gets_an_answer_or_an_error_once_at_low_priority(rig, files):
    good = [line("text", stream=True), line("chat", "/v1/chat/completions", messages=QUESTION)]
    bad = [line("hot", temperature=-1), line("far", "@example.org/"), "{", "[]", line("text"), ""]
    files[0].write_text("\n".join(good + bad), encoding="utf-8-sig", newline="\r\n")
    assert run(f"{rig.url}/v1/", *files) == (2, 5)
    assert rig.stages.admitted[0].priority > 0
    lines = read(files[1])
    named = {each["custom_id"]: each for each in lines}
    assert named["text"]["response"]["body"]["usage"]["completion_tokens"] == 2
    assert named["chat"]["error"] is None and named["hot"]["response"]["status_code"] == 400
    assert "temperature" in named["hot"]["error"]["message"] and named["far"]["response"] is None
    nameless = [each["error"]["message"][:6] for each in lines if each["custom_id"] is None]
    assert nameless == ["line 5", "line 6", "line 7"]
    assert run(rig.url, *files) == (2, 5) and read(files[1]) == lines


def test_whatever_byte_a_kill_cuts_at_the_next_run_completes_the_file(rig, files):
    source, out = files
    source.write_text("\n".join([line("a"), "{", line("é")]))
    run(rig.url, *files)
    whole = out.read_bytes()
    for size in [0, 1, 12, 60, whole.index(b"\n"), whole.index(b"\n") + 1, len(whole) - 1]:
        out.write_bytes(whole[:size])
        run(rig.url, *files)
        assert sorted(str(each["custom_id"]) for each in read(out)) == ["None", "a", "é"]


def test_killed_and_run_again_it_leaves_each_id_once(rig, files, monkeypatch):
    source, out = files
    source.write_text("\n".join(line(f"r{index}") for index in range(100)))
    command = BIN / "octavo", "batch", *files, "--url", rig.url, "--concurrency", "4"
    step = rig.stages.engine.step
    with monkeypatch.context() as patch, Process(*command) as process:
        patch.setattr(rig.stages.engine, "step", lambda: time.sleep(0.1) or step())
        eventually(lambda: out.exists() and out.stat().st_size > 2000, 60)
        process.popen.kill()
    assert out.read_text().count("\n") < 100
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "100 answers and 0 errors" in done.stdout and "100 of 100" in done.stderr
    counts = collections.Counter(each["custom_id"] for each in read(out))
    assert counts == {f"r{index}": 1 for index in range(100)}


def test_a_request_that_the_server_loses_is_tried_again(rig, files, monkeypatch):
    files[0].write_text(line("a"))
    generate, calls = rig.stages.generate, []

    def lose_it_until_the_server_gives_up(requests):
        calls.append(requests)
        return generate(requests) if len(calls) > 4 else None

    monkeypatch.setattr(rig.stages, "generate", lose_it_until_the_server_gives_up)
    assert run(rig.url, *files) == (1, 0) and len(calls) == 5


def test_a_mistake_is_named_and_touches_no_file(rig, files):
    source, out = files
    with pytest.raises(StartupError, match=r"in\.jsonl"):
        run(rig.url, *files)
    source.write_text(line("a"))
    with pytest.raises(StartupError, match="no server answers"):
        run(f"127.0.0.1:{free_port()}", *files)
    with pytest.raises(StartupError, match="both"):
        run(rig.url, source, source)
    assert not out.exists()
    with Ledger.open(out), pytest.raises(StartupError, match="another run"):
        run(rig.url, *files)
    out.write_text("my notes")
    with pytest.raises(StartupError, match="line 1"):
        run(rig.url, *files)
    assert (source.read_text(), out.read_text()) == (line("a"), "my notes")
