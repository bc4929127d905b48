"""The API key, Host and Origin checks, and what tenants see of one another."""

import json
import threading
import time

import pytest

from tests.support.engines import eventually
from tests.support.live_server import fetch
from tests.support.observability import Watcher, generators_after
from tests.support.server import serving
from tests.support.streams import Answer

ALICE, BOB, ADMIN = ({"Authorization": f"Bearer {key}"} for key in ("alice", "bob", "admin"))
KEYS = '# production keys\nalice  # first team\n"bob"\n'
SHORT = {"prompt": "a", "max_tokens": 1}


@pytest.fixture(scope="module")
def shared(wide, tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    (folder / "keys").write_text(KEYS)
    (folder / "admins").write_text("admin")
    files = {"api_key_file": str(folder / "keys"), "admin_key_file": str(folder / "admins")}
    with serving(wide, events_show_text=True, **files) as rig:
        rig.keys = folder / "keys"
        yield rig


def status(rig, headers, body=SHORT):
    return fetch(f"{rig.url}/v1/completions", body, headers)[0]


def cached(rig, headers, first, **fields):
    body = {"prompt": [first] * 40, "max_tokens": 1} | fields
    usage = fetch(f"{rig.url}/v1/completions", body, headers)[1]["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"]


def test_a_comment_in_the_key_file_is_no_key(shared):
    comment = {"Authorization": "Bearer # production keys"}
    assert [status(shared, key) for key in (comment, ALICE, BOB, ADMIN)] == [401, 200, 200, 200]


def test_a_removed_key_stops_working_and_its_event_stream_ends(shared):
    shared.keys.write_text(KEYS + "carol")
    carol = {"x-api-key": "carol"}
    eventually(lambda: status(shared, carol) == 200, 10)
    with Watcher(shared.url, carol) as watcher:
        shared.keys.write_text(KEYS)
        eventually(lambda: status(shared, carol) == 401, 10)
        eventually(lambda: status(shared, ALICE) == 200 and watcher.ended, 10)


def test_keys_and_salts_share_no_prefix_cache(shared):
    assert [cached(shared, key, 50) for key in (ALICE, BOB, ALICE, ADMIN)] == [0, 0, 32, 0]
    salts = [{"cache_salt": "a"}, {"cache_salt": "b"}, {}, {"cache_salt": "a"}]
    assert [cached(shared, ALICE, 51, **salt) for salt in salts] == [0, 0, 0, 32]
    assert cached(shared, BOB, 51, cache_salt="a") == 0


def test_share_prefix_cache_shares_it_between_keys_but_not_between_salts(wide):
    with serving(wide, ["alice", "bob"], share_prefix_cache=True) as rig:
        assert [cached(rig, key, 50) for key in (ALICE, BOB)] == [0, 32]
        assert cached(rig, BOB, 50, cache_salt="a") == 0


def test_only_an_admin_key_may_raise_its_priority_above_the_default(shared):
    for key, asked, given in [(ALICE, -5, 0), (ALICE, 7, 7), (ADMIN, -5, -5)]:
        assert status(shared, key, SHORT | {"priority": asked}) == 200
        assert shared.stages.admitted[-1].priority == given


def test_a_key_watches_and_aborts_only_its_own_requests(shared, monkeypatch):
    engine, step = shared.stages.engine, shared.stages.engine.step
    monkeypatch.setattr(engine, "step", lambda: time.sleep(0.02) or step())
    with (
        Watcher(shared.url, ALICE) as alice,
        Watcher(shared.url, BOB) as bob,
        Watcher(shared.url, ADMIN) as admin,
    ):
        answers = [Answer({"prompt": "a", "max_tokens": 2000, "ignore_eos": True}) for _ in "12"]
        for answer in answers:
            threading.Thread(target=answer.read, args=[shared.url, ALICE]).start()
        eventually(lambda: all(answer.id for answer in answers))
        try:
            for key, count in [(ALICE, 2), (BOB, 0), (ADMIN, 2)]:
                (state,) = fetch(f"{shared.url}/engine/snapshot", headers=key)[1]["generators"]
                assert len(state["running"]) == len(state["tables"]) == count
            assert fetch(f"{shared.url}/abort/{answers[0].id}", {}, BOB)[1] == {"aborted": False}
            eventually(lambda: alice.of("step") and alice.of("step")[-1]["running"])
        finally:
            aborts = zip(answers, (ALICE, ADMIN), strict=True)
            found = [fetch(f"{shared.url}/abort/{a.id}", {}, key)[1] for a, key in aborts]
        assert found == [{"aborted": True}] * 2
        assert status(shared, BOB) == 200
        eventually(lambda: [len(w.of("finish")) for w in (alice, bob, admin)] == [2, 1, 3], 10)
    hers = answers[0].id[-32:]
    seen = [json.dumps(watcher.events) for watcher in (alice, bob, admin)]
    assert [hers in text for text in seen] == [True, False, True]
    assert not any('"tenant"' in text for text in seen)
    assert generators_after(bob.events).keys() == {"only"}


@pytest.mark.parametrize(
    ("host", "expected"),
    [
        *((host, 200) for host in ("localhost:8000", "[::1]:80", "10.1.2.3", "octavo")),
        *((host, 200) for host in ("host.docker.internal", "octavo.ml.svc.cluster.local")),
        *((host, 403) for host in ("rebound.example", "localhost.example", "127.0.0.1.example")),
        *((host, 403) for host in ("REBOUND.example.:8000", "[", "notinternal.example")),
    ],
)
def test_with_no_key_a_host_that_allows_dns_rebinding_is_refused(rig, host, expected):
    paths = "/v1/models", "/health", "/engine/snapshot"
    assert {fetch(rig.url + path, headers={"Host": host})[0] for path in paths} == {expected}


def test_with_no_key_another_sites_page_is_refused(rig):
    plain = {"Content-Type": "text/plain"}
    for origin in ("https://other.example", "null", "http://127.0.0.1:1"):
        assert status(rig, plain | {"Origin": origin}) == 403
    assert status(rig, plain | {"Origin": rig.url}) == 200
    foreign = {"Sec-Fetch-Site": "cross-site"}
    image, link = ({"Sec-Fetch-Dest": kind} | foreign for kind in ("image", "document"))
    assert fetch(f"{rig.url}/health_generate", headers=image)[0] == 403
    assert fetch(rig.url, headers=link)[0] == 200


def test_settings_let_hosts_and_origins_in_and_a_key_needs_neither(wide, shared):
    app, given = "https://app.example", {"allowed_hosts": "llm.example,*.corp.example"}
    with serving(wide, allowed_origins=app, **given) as rig:
        hosts = "LLM.example:443", "a.corp.example", "notcorp.example"
        assert [status(rig, {"Host": host, "Origin": app}) for host in hosts] == [200, 200, 403]
    assert status(shared, ALICE | {"Host": "any.example", "Origin": app}) == 200
