"""`octavo serve` when its replicas freeze, and when it is told to stop."""

import contextlib
import os
import signal
import threading

import psutil
import pytest

from octavo.machine import usable_threads
from tests.support.engines import eventually
from tests.support.live_server import BIN, Process, health, shared_server
from tests.support.replica_process import replica_process
from tests.support.streams import Answer
from tests.support.waiting import free_port

BODIES = [{"prompt": "Once", "seed": n, "max_tokens": 48, "ignore_eos": True} for n in range(16)]


@contextlib.contextmanager
def start():
    """Its generator holds every CPU, so no other can start until that one is gone."""
    port = free_port()
    flags = f"--port {port} --threads {usable_threads()} --max-model-len 512 --shutdown-grace-s 200"
    flags += " --warmup-batches 1"
    with Process(BIN / "octavo", "serve", *flags.split(), "--tool-call-parser=hermes") as process:
        process.url = f"http://127.0.0.1:{port}"
        process.wait_for("octavo is ready")
        process.calm = texts(begin(process.url))
        yield process


@pytest.fixture(scope="module")
def running(smol):
    with shared_server(start) as running:
        yield running


@pytest.fixture
def server(running):
    return running()


def begin(url):
    answers = [Answer(body) for body in BODIES]
    for answer in answers:
        threading.Thread(target=answer.read, args=[url], daemon=True).start()
    eventually(lambda: all(answer.id for answer in answers), 200)
    return answers


def texts(answers):
    eventually(lambda: all(answer.usage or answer.error for answer in answers), 200)
    assert [answer.error for answer in answers if answer.error] == []
    return [answer.text for answer in answers]


def test_vllms_parser_flag_gets_one_line(server):
    assert server.output.count("--tool-call-parser: not needed") == 1


def test_frozen_replicas_fail_health_and_are_replaced_and_streams_go_on(server):
    frozen = [
        replica_process(server.popen.pid, name)
        for name in ("Detokenizer", "Generator", "Tokenizer")
    ]
    answers = begin(server.url)
    frozen[0].suspend()
    assert not all(answer.finish_reason for answer in answers)
    eventually(lambda: health(server.url) == (503, "loading"), 10)
    for process in frozen[1:]:
        process.suspend()
    assert texts(answers) == server.calm
    eventually(lambda: health(server.url) == (200, "ok"), 200)
    eventually(lambda: not any(process.is_running() for process in frozen))


def test_a_dead_ingress_breaks_its_streams_at_once_and_new_requests_wait_for_the_next(server):
    answers = begin(server.url)
    replica_process(server.popen.pid, "Ingress").kill()
    eventually(lambda: all(answer.error for answer in answers), 10)
    assert texts(begin(server.url)) == server.calm


def test_sigterm_to_every_process_loses_no_stream(server):
    """As systemd sends it. Docker sends it to the first process alone."""
    family, answers = server.family(), begin(server.url)
    assert not all(answer.finish_reason for answer in answers)
    for process in family:
        os.kill(process.pid, signal.SIGTERM)
    assert texts(answers) == server.calm
    assert server.popen.wait(60) == 0 and "Traceback" not in server.output
    assert [p for p in family if p.is_running() and p.status() != psutil.STATUS_ZOMBIE] == []
