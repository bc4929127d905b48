"""Losing a generator changes no answer. Here each has an engine of its own, and there is no Ray."""

import asyncio
import contextlib
import dataclasses
import random

import pytest

from octavo.config.served_model import resolve
from octavo.config.settings import Settings
from octavo.engine.types import Ack
from octavo.errors import RequestError
from octavo.frontend.pipeline import Pipeline
from octavo.frontend.types import GenerationRequest
from octavo.models.loader.source import ModelSource
from octavo.models.loader.tokenizer import load_tokenizer
from octavo.tokenizer.types import StructuredOutput
from tests.support.server import Stages, save_adapter

pytestmark = pytest.mark.anyio
PLAIN = GenerationRequest([40, 41], max_tokens=40, ignore_eos=True)
POISON = [666]


class Pair:
    """Two generators. Calls go to one until it is lost, and then to the other."""

    def __init__(self, folder, **engine):
        tokenizer = load_tokenizer(folder)
        self.both = [Stages(folder, tokenizer, **engine) for _ in range(2)]
        self.reset()

    def reset(self, fate=lambda message: None):
        self.losses, self.fate = 0, fate

    def __getattr__(self, name):
        return getattr(self.both[0], name)

    async def generate(self, requests):
        born = self.losses
        async with contextlib.aclosing(self.both[born % 2].generate(requests)) as messages:
            async for message in messages:
                fate = "crash" if requests[0].prompt == POISON else self.fate(message)
                if fate or self.losses > born:
                    self.losses = max(self.losses, born + 1)
                    raise ConnectionError
                yield message

    def abort(self, ids):
        for stages in self.both:
            stages.abort(ids)


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
async def generators(wide, tmp_path_factory):
    adapter = ModelSource(save_adapter(tmp_path_factory.mktemp("lora"), 24))
    made = Pair(wide, lora_modules={"sql": adapter})
    yield made
    for stages in made.both:
        stages.loop.stop()


@pytest.fixture
async def pair(generators):
    """Afterwards, nothing may be left running or open."""
    generators.reset()
    yield generators
    async with asyncio.timeout(10):
        while any(stages.calls or not stages.loop.idle for stages in generators.both):
            await asyncio.sleep(0.01)


@pytest.fixture
def answers(pair, wide):
    settings = Settings(model=str(wide), seed=0)
    model = resolve(settings)

    async def answers(*requests, adapter=None):
        pipeline = Pipeline(pair, model, settings)

        async def one(request):
            async with pipeline.open([request], True, adapter=adapter) as generation:
                choices = await generation.whole()
            return [(c.text(), c.tokens, c.logprobs, c.finish_reason, c.usage[:2]) for c in choices]

        found = await asyncio.gather(*map(one, requests), return_exceptions=True)
        while any(stages.calls for stages in pair.both):
            await asyncio.sleep(0.01)
        return found

    return answers


def once_after_tokens(fate, count=3):
    seen = []
    return lambda message: fate if (seen.append(message) or len(seen)) == count else None


@pytest.mark.parametrize("seed", range(4))
async def test_every_kind_of_answer_goes_on_as_it_would_have(pair, answers, monkeypatch, seed):
    # Crashes come so fast that a request may see several with no token between, as if poisonous.
    monkeypatch.setattr("octavo.routing.retries.MAX_LOSSES_IN_A_ROW", 99)
    kinds = [
        {"n": 3, "sampling": {"repetition_penalty": 1.5, "frequency_penalty": -1.0, "top_k": 5}},
        {
            "structured_output": StructuredOutput("regex", "(日本|[a-f] ){40}", "regex"),
            "ignore_eos": False,
        },
        {"logit_bias": dict.fromkeys([10813, 116, 243], 12), "stops": ("ing t", "e s")},
        {"top_logprobs": 2, "echo": True, "min_tokens": 9},
    ]
    requests = [dataclasses.replace(PLAIN, seed=seed, **kind) for kind in kinds]
    expected, rng, calm = await answers(*requests), random.Random(seed), [0]

    def now_and_then(message):
        calm[0] += not isinstance(message, Ack)
        if calm[0] > 3 and rng.random() < 0.3 and pair.losses < 20:
            calm[0] = 0
            return "crash"
        return None

    pair.reset(now_and_then)
    assert await answers(*requests) == expected and pair.losses > 0
    assert not any(isinstance(each, Exception) for each in expected)


async def test_an_unseeded_answer_outlives_a_crash(pair, answers):
    expected = await answers(PLAIN)
    pair.reset(once_after_tokens("crash"))
    assert await answers(PLAIN) == expected and pair.losses == 1
    assert pair.both[1].admitted[0].output_tokens


async def test_an_answer_goes_on_under_its_adapter(pair, answers):
    scored = dataclasses.replace(PLAIN, top_logprobs=1)
    base, expected = await answers(scored), await answers(scored, adapter="sql")
    pair.reset(once_after_tokens("crash"))
    assert await answers(scored, adapter="sql") == expected != base and pair.losses == 1
    assert pair.both[1].admitted[0].output_tokens


async def test_it_waits_for_its_own_fingerprint_and_never_takes_another(pair, answers, monkeypatch):
    expected = await answers(PLAIN)
    monkeypatch.setattr("octavo.frontend.failover._REFUSED_RETRY_SECONDS", 0.05)
    updater = pair.both[1].replica.updater
    monkeypatch.setattr(updater, "hashes", updater.hashes._replace(weights="other"))
    monkeypatch.setattr(updater, "start_fingerprint", "other")
    crash = once_after_tokens("crash")

    def come_back_once_refused(message):
        if isinstance(message, Ack) and message.refusal:
            asyncio.get_running_loop().call_soon(pair.reset)
        return crash(message)

    pair.reset(come_back_once_refused)
    assert await answers(PLAIN) == expected and pair.losses == 0

    monkeypatch.setattr("octavo.frontend.failover._MAX_REFUSED_SECONDS", 0.2)
    pair.reset(once_after_tokens("crash"))
    (error,) = await answers(PLAIN)
    assert (error.code, pair.losses) == ("replica_lost", 1) and "same answer" in error.message


async def test_an_answer_whose_weights_are_replaced_fails_at_once(pair, answers, monkeypatch):
    updater = pair.both[1].replica.updater
    monkeypatch.setattr(updater, "hashes", updater.hashes._replace(weights="newer"))
    pair.reset(once_after_tokens("crash"))
    (error,) = await answers(PLAIN)
    assert (error.code, pair.losses) == ("version_replaced", 1)


async def test_a_request_that_kills_its_generator_fails_alone(pair, answers):
    innocent = [dataclasses.replace(PLAIN, seed=seed) for seed in range(5)]
    expected = await answers(*innocent)
    error, *found = await answers(dataclasses.replace(PLAIN, prompt=POISON), *innocent)
    assert isinstance(error, RequestError) and error.code == "replica_lost"
    assert found == expected and pair.losses == 4
