"""The ingress's logic with the real encoder, engine and decoder, joined without Ray."""

import asyncio
import collections
import dataclasses
import time

import pytest

from octavo.api.errors import status_of
from octavo.config.served_model import resolve
from octavo.config.settings import Settings
from octavo.errors import RequestError
from octavo.frontend.pipeline import Pipeline
from octavo.frontend.types import GenerationRequest
from tests.support.server import Stages

ENDLESS = [GenerationRequest([40, 41], ignore_eos=True, seed=1)]
Answer = collections.namedtuple("Answer", "text usage finish_reason")


@pytest.fixture
def anyio_backend():
    return "asyncio"


pytestmark = pytest.mark.anyio


@pytest.fixture
async def stages(tiny, tokenizer):
    """Afterwards, nothing may be left running or open."""
    made = Stages(tiny, tokenizer)
    yield made
    await settled(made)
    made.loop.stop()


@pytest.fixture
def pipeline(stages, tiny):
    def build(eos=frozenset(), **given):
        settings = Settings(model=str(tiny), **given)
        return Pipeline(stages, dataclasses.replace(resolve(settings), eos_token_ids=eos), settings)

    return build


async def settled(stages):
    async with asyncio.timeout(5):
        while stages.calls or not stages.loop.idle:
            await asyncio.sleep(0.01)
    assert stages.loop.stats().used_blocks == 0


async def answer(pipeline, stream=True, **changes):
    async with pipeline.open([dataclasses.replace(ENDLESS[0], **changes)], stream) as generation:
        (whole,) = await generation.whole()
        return Answer(whole.text(), whole.usage, whole.finish_reason)


async def test_many_requests_share_an_output_stream_and_get_their_own_answers(pipeline):
    shared = pipeline()
    together = await asyncio.gather(*(answer(shared, seed=i, max_tokens=5 + i) for i in range(20)))
    assert together == [await answer(shared, seed=i, max_tokens=5 + i) for i in range(20)]
    assert [delta.usage.completion_tokens for delta in together] == list(range(5, 25))


async def test_an_unstreamed_answer_is_the_same_and_costs_one_decode(pipeline, stages):
    whole = await answer(pipeline(), max_tokens=200, stream=False)
    assert stages.decodes == 1
    assert whole == await answer(pipeline(), max_tokens=200)


async def test_an_end_token_counts_but_adds_no_text(pipeline):
    everything = frozenset(range(301))
    assert await answer(pipeline(everything), ignore_eos=False) == ("", (2, 1, 0, 0), "stop")
    assert (await answer(pipeline(everything), max_tokens=3)).finish_reason == "length"


async def test_the_servers_seed_and_limit_apply(pipeline):
    first, second = (pipeline(seed=3, max_tokens_limit=12) for _ in range(2))
    answers = [await answer(each, seed=None, max_tokens=99) for each in (first, first, second)]
    assert answers[0] == answers[2] != answers[1]
    assert answers[0].usage.completion_tokens == 12


@pytest.mark.parametrize("lost", [0, 3])
async def test_leaving_stops_the_engine_even_when_aborts_are_lost(pipeline, stages, lost):
    stages.aborts_to_lose, steps, step = lost, [], stages.engine.step
    stages.engine.step = lambda: steps.append(1) or step()
    async with pipeline().open(ENDLESS, True) as generation:
        await anext(aiter(generation))
    await settled(stages)
    assert len(steps) < 2000


async def test_leaving_before_the_ack_aborts_on_its_arrival(pipeline, stages):
    task = asyncio.create_task(answer(pipeline()))
    stages.started.clear()
    while not stages.calls:
        await asyncio.sleep(0.001)
    task.cancel()
    stages.started.set()
    await settled(stages)
    assert stages.aborts_to_lose < 0


async def test_the_stream_of_a_refused_request_still_serves_the_others(pipeline):
    shared = pipeline()
    refused, served = await asyncio.gather(
        answer(shared, prompt=[9999]), answer(shared, max_tokens=9), return_exceptions=True
    )
    assert (status_of(refused), refused.param, served.usage.completion_tokens) == (400, "prompt", 9)


async def test_if_every_output_stream_breaks_its_requests_fail_and_the_next_one_works(
    pipeline, stages
):
    shared = pipeline()
    async with shared.open(ENDLESS, True) as first, shared.open(ENDLESS, True) as second:
        stages.broken = True
        for generation in (first, second):
            with pytest.raises(RequestError, match="generator"):
                await generation.whole()
    stages.broken = False
    assert (await answer(shared, max_tokens=3)).finish_reason == "length"


async def test_a_failed_decode_ends_its_streams_and_not_later_ones(pipeline, stages):
    shared, working = pipeline(), stages.decode
    stages.decode = None
    with pytest.raises(RequestError, match="detokenizer"):
        await answer(shared)
    stages.decode = working
    assert (await answer(shared, max_tokens=3)).finish_reason == "length"


async def test_a_request_that_kills_the_detokenizer_fails_alone(pipeline, stages):
    shared, working = pipeline(), stages.decode

    async def decode(jobs):
        await asyncio.sleep(0.1)  # so that the next call has both
        if len(jobs) > 1 or (jobs[0].stops and jobs[0].final):
            raise ConnectionError
        return await working(jobs)

    expected, stages.decode = await answer(shared, max_tokens=50), decode
    asked = (answer(shared, max_tokens=50, stops=stops) for stops in [(), ("deadly",)])
    found, error = await asyncio.gather(*asked, return_exceptions=True)
    assert found == expected and error.code == "replica_lost"


async def test_without_a_generator_requests_queue_up_to_a_bound_and_fail_with_it(
    pipeline, stages, monkeypatch
):
    monkeypatch.setattr("octavo.frontend.engine_client.MAX_WAITING", 3)
    stages.started.clear()
    shared = pipeline()
    waiting = [asyncio.create_task(answer(shared)) for _ in range(5)]
    done, _ = await asyncio.wait(waiting, timeout=0.8)
    assert [status_of(task.exception()) for task in done] == [429, 429]
    stages.given_up = True
    errors = await asyncio.gather(*waiting, return_exceptions=True)
    assert [error.code for error in errors[:3]] == ["start_failed"] * 3
    stages.started.set()


@pytest.mark.parametrize("started", [True, False])
async def test_a_cancelled_stream_ends_with_abort_even_before_a_generator_has_it(
    pipeline, stages, monkeypatch, started
):
    monkeypatch.setattr("octavo.frontend.pipeline._STREAM_START_SECONDS", 0.2)
    if not started:
        stages.started.clear()
    step, shared = stages.engine.step, pipeline()
    stages.engine.step = lambda: time.sleep(0.02) or step()
    async with shared.open([dataclasses.replace(ENDLESS[0], n=2)], True) as generation:
        assert not shared.cancel("another") and shared.cancel(f"cmpl-{generation.id}")
        assert [choice.finish_reason for choice in await generation.whole()] == ["abort"] * 2
    assert not shared.cancel(generation.id)
    stages.started.set()


@pytest.mark.parametrize("started", [True, False])
async def test_a_request_times_out_running_or_waiting(pipeline, stages, started):
    if not started:
        stages.started.clear()
    step = stages.engine.step
    stages.engine.step = lambda: time.sleep(0.02) or step()
    with pytest.raises(RequestError, match="request_timeout_s") as caught:
        await answer(pipeline(request_timeout_s=0.3))
    assert status_of(caught.value) == 504
    stages.started.set()


async def test_a_probe_gets_its_own_token_or_anothers_and_names_a_fault(pipeline, stages):
    assert await stages.unary_requests.probe() is None
    limits = stages.engine.scheduler.limits
    stages.engine.scheduler.limits = dataclasses.replace(limits, max_sequences=1)
    step = stages.engine.step
    stages.engine.step = lambda: time.sleep(0.02) or step()
    async with pipeline().open(ENDLESS, True) as generation:
        assert await stages.unary_requests.probe() is None and not generation.finished
    await settled(stages)
    stages.engine.runner.forward = None
    assert "not callable" in await stages.unary_requests.probe()


async def test_an_answer_that_nobody_reads_is_bounded(pipeline, monkeypatch):
    monkeypatch.setattr("octavo.frontend.types.MAX_UNREAD", 1000)
    shared = pipeline()
    with pytest.raises(RequestError, match="1,000 unsent"):
        await answer(shared, top_logprobs=20)
    scored = [dataclasses.replace(ENDLESS[0], top_logprobs=1, max_tokens=1500)]
    async with shared.open(scored, True) as generation:
        assert sum([len(delta.logprobs) async for (delta,) in generation]) == 1500


@pytest.mark.parametrize("seed", range(3))
async def test_choices_are_distinct_and_repeatable_and_share_their_prompt(pipeline, stages, seed):
    asked = dataclasses.replace(ENDLESS[0], prompt=[7] * 65, n=4, seed=seed, max_tokens=12)
    async with pipeline().open([asked], False) as generation:
        choices = await generation.whole()
    assert [choice.usage.cached_tokens for choice in choices] == [0, 64, 64, 64]
    assert generation.usage == (65, 48, 0, 0) and len({c.text() for c in choices}) == 4
    async with pipeline().open([asked], True) as generation:
        assert [c.tokens for c in await generation.whole()] == [c.tokens for c in choices]
    alone = await answer(pipeline(), prompt=asked.prompt, seed=seed, max_tokens=12)
    assert alone.text == choices[0].text()
