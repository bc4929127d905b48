"""Events, snapshots and recordings, over the real routes and a real engine."""

import asyncio
import collections
import contextlib
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from octavo.errors import StartupError
from octavo.observability import event_hub, event_log, recorder
from octavo.observability.files import HEADER, prepare, prepare_recording
from octavo.replica.engine_events import EngineObserver
from octavo.web.recording import read_events
from tests.support.engines import eventually
from tests.support.live_server import fetch
from tests.support.observability import Watcher, generators_after
from tests.support.server import SingleReplica, serving

SECRET = "Zanzibar"


@pytest.fixture(scope="module")
def crowded(wide, tmp_path_factory):
    """Its pool is too small for four long answers."""
    file = tmp_path_factory.mktemp("recordings") / "new/run.jsonl"
    with serving(wide, num_blocks=24, record=str(file), events_show_text=True) as rig:
        rig.file = file
        yield rig


def complete(rig, **body):
    status, answer, _ = fetch(f"{rig.url}/v1/completions", {"ignore_eos": True} | body)
    assert status == 200
    return answer


def test_events_add_up_to_the_engines_own_state_at_every_step(crowded, monkeypatch):
    monkeypatch.setattr("octavo.replica.engine_events._EVENT_SECONDS", 0)
    chance, prefix = random.Random(0), list(range(100, 140))
    bodies = [
        {
            "prompt": [*prefix[: chance.choice([1, 40])], n + 5],
            "max_tokens": chance.randint(60, 130),
        }
        for n in range(10)
    ]
    with Watcher(crowded.url) as watcher, ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(lambda body: complete(crowded, **body), bodies))
        eventually(
            lambda: len(watcher.of("finish")) == 10 and not watcher.of("step")[-1]["running"]
        )

    steps = watcher.of("step")
    assert len(watcher.of("snapshot")) == 1 and any(step["blocks"]["shared"] for step in steps)
    state = watcher.events[0]
    for event in watcher.events[1:]:
        (generator,) = generators_after([state, event]).values()
        state = {"type": "generator", "payload": generator}
        holders = collections.Counter(b for _, table in generator["tables"].values() for b in table)
        for block, letter in enumerate(generator["map"]):
            assert letter in ["fc", "u", "s"][min(holders[block], 2)]
        for name in ("free", "used", "shared", "cached"):
            assert generator["blocks"][name] == generator["map"].count(name[0])
    assert [generator] == fetch(f"{crowded.url}/engine/snapshot")[1]["generators"]
    assert generator["blocks"]["cached"] == len(crowded.stages.engine.scheduler.pool._evictable) > 0

    generated = sum(answer["usage"]["completion_tokens"] for answer in answers)
    assert sum(step["generated_tokens"] for step in steps) == generated
    preempted = collections.Counter(each["request"] for each in watcher.of("preempt"))
    assert preempted == {
        e["request"]: e["preemptions"] for e in watcher.of("finish") if e["preemptions"]
    }
    assert preempted.total() == generator["preemptions"] > 0
    for answer in answers:
        own = [
            each["text"] for each in watcher.of("text") if answer["id"].endswith(each["request"])
        ]
        assert "".join(own) == answer["choices"][0]["text"]


def test_the_recording_holds_what_a_watcher_sees(crowded):
    with Watcher(crowded.url) as watcher:
        complete(crowded, prompt="a", max_tokens=40)
        eventually(lambda: watcher.of("finish"))
    seen = watcher.events[1:]
    eventually(lambda: [event for event in read_events(crowded.file) if event in seen] == seen)
    header, first, *_ = map(json.loads, crowded.file.read_text().splitlines())
    assert (header, first["type"]) == ({"format": "octavo-events", "version": 1}, "snapshot")


def test_no_event_holds_anyones_text_by_default(rig):
    with Watcher(rig.url) as watcher, rig.stages.saying(SECRET):
        body = {"prompt": SECRET, "stream": True, "user": SECRET}
        assert "Z" in fetch(f"{rig.url}/v1/completions", body, {"X-Request-Id": SECRET})[1]
        eventually(lambda: watcher.of("finish") and watcher.of("step"))
    assert not watcher.of("text") and "Z" not in json.dumps(watcher.events)


def test_no_event_is_built_before_a_watcher_comes_or_after_it_has_left(wide, monkeypatch):
    built = []

    def counted(real):
        return lambda *arguments: built.append(arguments) or real(*arguments)

    for owner, name in (event_log, "event"), (event_hub, "event"), (EngineObserver, "_view"):
        monkeypatch.setattr(owner, name, counted(getattr(owner, name)))
    monkeypatch.setattr(event_log, "_LEASE_SECONDS", 1)

    def builds():
        built.clear()
        complete(rig, prompt="a", n=4, max_tokens=100)
        fetch(f"{rig.url}/metrics")
        return bool(built)

    with serving(wide, num_blocks=16, events_show_text=True) as rig:
        assert not builds() and rig.stages.loop.stats().preemptions
        fetch(f"{rig.url}/engine/snapshot")
        assert not builds()
        with Watcher(rig.url):
            assert builds()
        time.sleep(1.5)
        assert not builds()


def test_a_silent_stream_of_events_gets_a_comment(rig, monkeypatch):
    monkeypatch.setattr("octavo.api.routes.observability._KEEP_ALIVE_SECONDS", 0.1)
    with rig.openai._client.stream("GET", f"{rig.url}/engine/events") as response:
        assert ": keepalive" in response.iter_lines()


@pytest.fixture
def quick(rig, monkeypatch):
    """A hub of its own, as another ingress has."""
    monkeypatch.setattr(event_hub, "_ROUND_SECONDS", 0.001)
    monkeypatch.setattr("octavo.replica.engine_events._EVENT_SECONDS", 0)
    return lambda: event_hub.EventHub(SingleReplica(rig.stages), event_log.EventLog("other"), False)


def test_a_slow_watcher_gets_a_snapshot_and_holds_up_nobody(rig, quick):
    async def main():
        seen, shared = [], quick()

        async def follow():
            async for lines in shared.watch():
                seen.extend(map(json.loads, lines))

        async with contextlib.aclosing(shared.watch()) as slow:
            following = asyncio.create_task(follow())
            await anext(slow)
            while len(seen) < 300:
                await asyncio.to_thread(complete, rig, prompt="a", max_tokens=300)
            await asyncio.sleep(0.1)
            late = list(map(json.loads, await anext(slow)))
        following.cancel()
        return seen, late

    seen, late = asyncio.run(main())
    assert [event["type"] for event in late] == ["snapshot"]
    assert [event["type"] for event in seen].count("snapshot") == 1
    assert generators_after(seen) == generators_after(late)


def test_a_generator_whose_events_were_missed_is_sent_whole(rig, quick, monkeypatch):
    monkeypatch.setattr(rig.stages.loop.observer._event_log, "_events", collections.deque(maxlen=9))

    async def main():
        async with contextlib.aclosing(quick().watch()) as rounds:
            await anext(rounds)
            complete(rig, prompt="a", max_tokens=99)  # which holds up the hub
            return list(map(json.loads, await anext(rounds)))

    first, *rest = asyncio.run(main())
    assert first["type"] == "generator" and not rest


def test_one_recorder_writes_at_a_time_and_the_next_mends_a_cut_line(quick, tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "_LOCK_SECONDS", 0.01)
    (file := tmp_path / "run.jsonl").write_bytes(HEADER + b'\n{"type": "st')

    async def main():
        first, _second = (recorder.Recorder(str(file), quick()) for _ in range(2))
        for expected in (1, 2):
            while len(list(read_events(file))) < expected:
                await asyncio.sleep(0.01)
            await asyncio.sleep(0.2)
            assert [event["type"] for event in read_events(file)] == ["snapshot"] * expected
            first._task.cancel()

    asyncio.run(asyncio.wait_for(main(), 30))
    assert file.read_bytes().splitlines()[1:3] == [b'{"type": "st', HEADER]


def test_a_file_that_is_no_recording_is_refused_and_left_alone(tmp_path):
    for content in (b"notes\n", b"\n\nnotes", b'{"format": "octavo-events", "version": 2}\n'):
        (file := tmp_path / "mine").write_bytes(content)
        with pytest.raises(StartupError, match="is not a recording"):
            prepare_recording(str(file))
        assert file.read_bytes() == content
    for path in (tmp_path, file / "inside"):
        with pytest.raises(StartupError, match=f"request_log: cannot write {path}"):
            prepare(str(path), "request_log")
