"""The paths that need an API key, CORS, the limits on bodies, and keep-alive comments."""

import contextlib
import http.client
import socket
import time

import pytest

from tests.support.engines import eventually
from tests.support.live_server import QUESTION, fetch
from tests.support.server import serving

KEY, ORIGIN = {"Authorization": "Bearer first"}, "https://app.example"


@pytest.fixture(scope="module")
def locked(wide):
    with serving(wide, ["first", "second"], allowed_origins=ORIGIN, public_metrics=True) as rig:
        yield rig


def test_the_key_covers_every_route_but_health_and_metrics_if_so_set(locked):
    paths = fetch(f"{locked.url}/openapi.json", headers=KEY)[1]["paths"]
    routes = [(method.upper(), path) for path in paths for method in paths[path]]
    routes += [("GET", "/openapi.json"), ("GET", "/nowhere"), ("GET", "/health/../v1/models")]
    assert len(routes) > 15
    for wrong in (
        {},
        {"Authorization": "Bearer firs"},
        {"x-api-key": "é"},
        {"Authorization": "first"},
    ):
        statuses = {path: fetch(locked.url + path, None, wrong, verb)[0] for verb, path in routes}
        assert {path for path in statuses if statuses[path] != 401} == {"/health", "/metrics"}
    for right in (KEY, {"Authorization": "bearer second"}, {"x-api-key": "second"}):
        assert fetch(f"{locked.url}/v1/models", headers=right)[0] == 200
    assert "vllm:num_requests_running" in fetch(f"{locked.url}/metrics")[1]


def test_the_page_needs_no_key_and_says_nothing_of_the_server(locked):
    browser = {"Accept": "text/html,*/*;q=0.8"}
    status, page, headers = fetch(locked.url, headers=browser)
    assert status == 200 and "org/wide" not in page and "Accept" in headers["Vary"]
    for path in ("/engine/snapshot", "/engine/events", "/v1/models", "//"):
        assert fetch(locked.url + path, headers=browser)[0] == 401


def test_a_preflight_needs_no_key_and_only_allowed_origins_may_read(locked, rig):
    def preflight(url, origin):
        asked = {
            "Access-Control-Request-Method": "POST",
            "Access-Control-Request-Headers": "authorization",
        }
        status, _, headers = fetch(
            f"{url}/v1/completions", None, asked | {"Origin": origin}, "OPTIONS"
        )
        return status, headers["Access-Control-Allow-Origin"]

    assert preflight(locked.url, ORIGIN) == (200, ORIGIN)
    assert (
        preflight(locked.url, "https://other.example") == preflight(rig.url, ORIGIN) == (400, None)
    )
    status, _, headers = fetch(f"{locked.url}/v1/models", headers={"Origin": ORIGIN})
    assert (status, headers["Access-Control-Allow-Origin"]) == (401, ORIGIN)


@contextlib.contextmanager
def begun(url, header, sent=b""):
    """A request whose body has not all been sent."""
    with socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])), 30) as connection:
        connection.sendall(
            f"POST /tokenize HTTP/1.1\r\nHost: a\r\n{header}\r\n\r\n".encode() + sent
        )
        yield http.client.HTTPResponse(connection)


@pytest.mark.parametrize(
    ("header", "sent"),
    [("Content-Length: 9999999999", 0), ("Transfer-Encoding: chunked", 17 << 20)],
)
def test_an_oversized_body_is_refused_before_its_end(rig, header, sent):
    with begun(rig.url, header, b"fffffff\r\n" + b" " * sent) as response:
        response.begin()
        assert response.status == 413


def test_large_bodies_cannot_pile_up_and_small_ones_still_pass(rig, monkeypatch):
    monkeypatch.setattr("octavo.api.middleware.body_limit._MAX_HELD", 500_000)

    def status(size):
        return fetch(f"{rig.url}/tokenize", {"prompt": "a", "model": "a" * size})[0]

    with contextlib.ExitStack() as stack:
        for _ in range(8):
            stack.enter_context(begun(rig.url, "Content-Length: 60001", b" " * 60_000))
        eventually(lambda: status(100_000) == 429)
        assert status(60_000) == 200
    eventually(lambda: status(100_000) == 200)


def test_one_keys_large_bodies_do_not_block_another_keys(locked, monkeypatch):
    monkeypatch.setattr("octavo.api.middleware.body_limit._MAX_HELD", 4_000_000)

    def status(key):
        body = {"prompt": "a", "model": "a" * 100_000}
        return fetch(f"{locked.url}/tokenize", body, {"x-api-key": key})[0]

    with contextlib.ExitStack() as stack:
        for _ in range(70):
            header = "x-api-key: first\r\nContent-Length: 60001"
            stack.enter_context(begun(locked.url, header, b" " * 60_000))
        eventually(lambda: status("first") == 429)
        assert status("second") == 200


@pytest.mark.parametrize("stalled", ["in the queue", "in a step"])
def test_a_silent_stream_gets_comments_that_the_clients_pass_over(rig, monkeypatch, stalled):
    monkeypatch.setattr("octavo.api.streaming._KEEP_ALIVE_SECONDS", 0.05)
    monkeypatch.setattr("octavo.frontend.pipeline._STREAM_START_SECONDS", 0.05)
    owner, name = (
        (rig.stages.engine, "step")
        if stalled == "in a step"
        else (rig.stages.grammars, "with_matcher")
    )
    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: time.sleep(0.4) or real(*arguments))
    asked = {"model": "", "messages": QUESTION, "max_tokens": 1, "stream": True}
    extra = {"guided_choice": ["a"]}
    assert fetch(f"{rig.url}/v1/chat/completions", asked | extra)[1].startswith(": keep-alive\n\n")
    chunks = rig.openai.chat.completions.create(**asked, extra_body=extra)
    assert [chunk.choices[0].delta.content for chunk in chunks] == ["", "a", None]
    assert [event.type for event in rig.anthropic.messages.create(**asked)][-1] == "message_stop"
