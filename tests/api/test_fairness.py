"""One large request does not starve a small chat, over the real routes and a real engine."""

import contextlib
import json
import urllib.request

import pytest

from tests.support.engines import eventually
from tests.support.server import serving

ENDLESS = {"max_tokens": 300, "ignore_eos": True, "stream": True}
LARGE = {
    "1,024 prompts": {"prompt": [[5 + index] * 3 for index in range(1024)]},
    "n fills the pool": {"prompt": [5] * 15, "n": 128},
    "a long prompt": {"prompt": [5] * 1900},
    "more tokens than the queue holds": {"prompt": [[5 + index] * 500 for index in range(120)]},
}


@pytest.fixture(scope="module")
def small_server(wide):
    sizes = {"num_blocks": 130, "max_num_seqs": 64, "max_num_batched_tokens": 96}
    with serving(wide, **sizes) as rig:
        yield rig


@contextlib.contextmanager
def watching_steps(stages):
    """Gives, for each step, the ids of the sequences that the engine had before it.

    The large request gets five steps. Then the engine stands still until another is queued.
    """
    engine, loop, steps = stages.engine, stages.loop, []
    step, admitted = engine.step, loop.stats().admissions

    def watched():
        if len(steps) == 5:
            with contextlib.suppress(TimeoutError):
                eventually(lambda: loop.stats().admissions > admitted + 1)
        known = set(engine._sequences)
        outputs = step()
        steps.append(known)
        return outputs

    engine.step = watched
    try:
        yield steps
    finally:
        engine.step = step


@pytest.mark.parametrize("large", LARGE)
def test_a_chat_gets_its_first_token_within_a_few_steps(small_server, large):
    rig, body = small_server, json.dumps(ENDLESS | LARGE[large]).encode()
    eventually(lambda: rig.stages.loop.idle)
    post = urllib.request.Request(
        f"{rig.url}/v1/completions", body, {"Content-Type": "application/json"}
    )
    with watching_steps(rig.stages) as steps, urllib.request.urlopen(post):
        eventually(lambda: len(steps) == 5)
        messages = [{"role": "user", "content": "Hello"}]
        rig.openai.chat.completions.create(model="", messages=messages, max_tokens=1, timeout=20)
        (chat,) = (request.id for request in rig.stages.admitted)
    assert sum(chat in known for known in steps) <= 3
