"""Graceful shutdown, as each protocol's official client sees it."""

import time
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest

from tests.support.engines import eventually
from tests.support.live_server import QUESTION, fetch, health
from tests.support.server import serving
from tests.support.streams import Answer


def test_short_streams_finish_and_long_ones_get_an_error_event(wide):
    endless = {"model": "any", "stream": True, "extra_body": {"ignore_eos": True}}
    with serving(wide) as rig, ThreadPoolExecutor(4) as pool:
        step = rig.stages.engine.step
        rig.stages.engine.step = lambda: time.sleep(0.02) or step()
        chat = rig.openai.chat.completions.create(**endless, messages=QUESTION)
        message = rig.anthropic.messages.create(**endless, messages=QUESTION, max_tokens=1900)
        body = {"prompt": "a", "max_tokens": 1900, "ignore_eos": True}
        whole = pool.submit(fetch, f"{rig.url}/v1/completions", body)
        eventually(lambda: rig.stages.loop.stats().running == 3)
        short = Answer(body | {"max_tokens": 20})
        reading = pool.submit(short.read, rig.url)
        eventually(lambda: short.id)

        drained = rig.drain(5)
        eventually(lambda: health(rig.url) == (503, "draining"))
        status, refusal, headers = fetch(f"{rig.url}/v1/completions", body)
        assert (status, refusal["error"]["code"]) == (503, "shutting_down")
        assert headers["Retry-After"] == "1"
        assert reading.result().finish_reason == "length"
        with pytest.raises(openai.APIError, match="shutting down"):
            list(chat)
        with pytest.raises(anthropic.APIStatusError, match="shutting down"):
            list(message)
        assert whole.result()[0] == 503 and drained.result() >= 3
