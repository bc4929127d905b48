"""The engine's thread: paced output, the bounded queue, and faults."""

import itertools
import random
import threading
from dataclasses import replace

import pytest

from octavo.api.errors import status_of
from octavo.engine.fair_queue import Queued, fits_beside_largest
from octavo.engine.sequence import Sequence
from octavo.engine.step import Chunk
from octavo.engine.types import MAX_WAITING
from octavo.replica.engine_loop import EngineLoop
from tests.support.engines import eventually, load, random_ids, request, run


class Rig:
    """An engine's thread whose steps wait while `gate` is shut."""

    def __init__(self, folder, interval=0.0, **options):
        self.engine, self.deliveries = load(folder), []
        self.gate, self.died = threading.Event(), threading.Event()
        self.gate.set()
        step = self.engine.step
        self.engine.step = lambda: self.gate.wait() and step()
        self.loop = EngineLoop(
            self.engine, self.deliveries.append, self.died.set, interval, **options
        )

    def finished(self):
        return [o.id for outputs in self.deliveries for o in outputs if o.finish_reason]


@pytest.fixture
def rig(tiny):
    made = []
    yield lambda **options: made.append(Rig(tiny, **options)) or made[-1]
    for each in made:
        each.gate.set()
        each.loop.stop()


def test_first_and_last_tokens_go_at_once_and_the_rest_wait_for_the_interval(rig, tiny):
    paced, sent = rig(interval=3600), request("a", [1, 2], 30)
    paced.loop.submit([[sent]])
    eventually(paced.finished)
    tokens = run(load(tiny), sent)["a"].tokens
    assert [output.tokens for (output,) in paced.deliveries] == [tokens[:1], tokens[1:]]


def test_one_requests_first_or_last_token_hurries_no_other(rig):
    paced = rig(interval=3600)
    paced.loop.submit([[request("long", [1, 2], 30)], [request("short", [3], 9)]])
    eventually(lambda: len(paced.finished()) == 2)
    sizes = [[(o.id, len(o.tokens)) for o in outputs] for outputs in paced.deliveries]
    assert sizes[1:] == [[("short", 8)], [("long", 29)]]


@pytest.mark.parametrize(("prompt_seconds", "chunks"), [(3000, [1, 29]), (4000, [1, 4, 25])])
def test_held_tokens_go_out_before_a_prefill_that_outlasts_the_interval(
    rig, prompt_seconds, chunks
):
    paced = rig(interval=3600)
    pacer, step, steps = paced.engine.scheduler.pacer, paced.engine.step, itertools.count(1)
    pacer.record([Chunk(Sequence(request("timed", random_ids(20))), 20, True)], prompt_seconds)

    def step_and_submit():
        if next(steps) == 5:
            paced.loop.submit([[request("late", random_ids(20, 1), 2)]])
        return step()

    paced.engine.step = step_and_submit
    paced.loop.submit([[request("early", [1, 2], 30)]])
    eventually(lambda: len(paced.finished()) == 2)
    early = [o for outputs in paced.deliveries for o in outputs if o.id == "early"]
    assert [len(output.tokens) for output in early] == chunks


def test_a_full_queue_refuses_with_429_and_harms_nobody_admitted(rig):
    full = rig(max_queued_tokens=100)
    full.gate.clear()
    refusals = full.loop.submit([[request(str(i), random_ids(40, i))] for i in range(4)])
    assert [refusal and status_of(refusal) for refusal in refusals] == [None, None, 429, 429]
    full.gate.set()
    eventually(lambda: sorted(full.finished()) == ["0", "1"])
    assert full.loop.submit([[request("larger than the queue", random_ids(500))]]) == [None]


def test_a_calls_requests_enter_together_or_not_at_all_and_a_shared_prompt_counts_once(rig):
    full, prompt = rig(max_queued_tokens=100), random_ids(40)
    full.gate.clear()
    siblings = [request(f"s{i}", prompt, seed=i) for i in range(5)]
    calls = [[request("first", [1])], [request("a", [2]), request("b", [999])], siblings]
    assert [refusal and status_of(refusal) for refusal in full.loop.submit(calls)] == [
        None,
        400,
        None,
    ]
    full.gate.set()
    eventually(lambda: full.loop.idle and len(full.finished()) == 6)
    assert "a" not in full.finished()


def test_tiny_requests_cannot_queue_without_bound(rig):
    full = rig()
    full.gate.clear()
    refusals = full.loop.submit([[request(str(i), [1], 1)] for i in range(MAX_WAITING + 3)])
    assert sum(refusal is not None for refusal in refusals) == 3


def call(name, count, length, tenant=""):
    """The requests of one HTTP request."""
    requests = (request(f"{name}-{index}", [1] * length, 1) for index in range(count))
    return [replace(each, group=name, tenant=tenant) for each in requests]


def statuses(rig, *calls):
    return [refusal and status_of(refusal) for refusal in rig.loop.submit(list(calls))]


@pytest.mark.parametrize("scheduled", [False, True])
def test_one_request_that_fills_the_queue_gets_no_small_one_a_429(rig, scheduled):
    full = rig(max_queued_tokens=100)
    full.gate.clear()
    if not scheduled:  # the engine stays in this step, and leaves its inbox alone
        assert statuses(full, call("first", 1, 1)) == [None]
        eventually(lambda: full.engine.scheduler.waiting)
    assert statuses(full, call("large", 9 + 11 * scheduled, 11)) == [None]
    eventually(lambda: len(full.engine.scheduler.waiting) == (20 if scheduled else 1))
    later = call("large too", 12, 11), *(call(name, 1, 40) for name in "abc")
    assert statuses(full, *later) == [429, None, None, 429]


def test_requests_of_the_most_prompts_get_no_small_one_a_429(rig):
    full = rig()
    full.gate.clear()
    calls = [call(name, MAX_WAITING // 2, 1) for name in "abc"]
    assert statuses(full, *calls, call("small", 1, 1)) == [None, None, 429, None]


def test_a_tenant_that_fills_the_queue_gets_no_other_a_429(rig):
    full = rig(max_queued_tokens=100)
    full.gate.clear()
    assert statuses(full, *(call(str(i), 1, 10, "a") for i in range(11))) == [None] * 10 + [429]
    others = statuses(full, *(call(f"b{i}", 1, 10, "b") for i in range(6)))
    assert others == [None] * 5 + [429]


def test_no_order_of_arrivals_makes_the_queue_more_than_three_times_its_limit():
    for chance in map(random.Random, range(100)):
        queue = []
        for name in range(200):
            newcomer = Queued(
                chance.choice("abcd"), str(name), 1 + chance.randint(0, 150) // (1 + name)
            )
            if fits_beside_largest(newcomer, queue, 100):
                queue.append(newcomer)
        assert 100 <= sum(each.size for each in queue) <= 300


def test_a_stalled_step_is_a_fault_and_idleness_is_not(rig):
    stuck = rig(step_timeout=0.05)
    threading.Event().wait(0.1)
    assert stuck.loop.fault() is None
    stuck.gate.clear()
    stuck.loop.submit([[request("a", [1])]])
    assert "in one step" in eventually(stuck.loop.fault)


def test_the_threads_death_is_announced(rig):
    doomed = rig()
    doomed.engine.scheduler.schedule = None
    doomed.loop.submit([[request("a", [1])]])
    assert doomed.died.wait(10)
    assert "ended" in eventually(doomed.loop.fault)
