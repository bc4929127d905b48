"""A prompt never waits for a tokenizer thread behind a much larger one."""

import asyncio
import threading

import pytest

from octavo.tokenizer.tokenizer import PromptTokenizer
from octavo.tokenizer.tokenizer_pool import TokenizerPool
from octavo.tokenizer.types import Encoded, EncodeJob


class GatedTokenizer(PromptTokenizer):
    """Notes the first letter of each text, and holds those with an "x" until `gate` opens."""

    def __init__(self):
        self.gate, self.order = threading.Event(), []

    def __call__(self, job):
        if job.prompt[0] == "x":
            self.gate.wait(20)
        self.order.append(job.prompt[0])
        return Encoded([len(job.prompt)])


def jobs(letter, *sizes):
    return [EncodeJob(letter * size) for size in sizes]


@pytest.mark.parametrize(
    ("large", "small"),
    [([7_000_000], 300_000), ([7_000_000], 50), ([4000] * 1024, 50)],
    ids=range(3),
)
def test_a_text_is_tokenized_while_far_larger_requests_are(large, small):
    async def main():
        pool = TokenizerPool(encoder := GatedTokenizer())
        held = asyncio.gather(*(pool.encode(jobs("x", *large)) for _ in range(5)))
        await asyncio.sleep(0)
        await pool.encode(jobs("s", small))
        encoder.gate.set()
        assert encoder.order[0] == "s"
        assert [[each.ids[0] for each in prompts] for prompts in await held] == [large] * 5

    asyncio.run(main())


def test_a_medium_text_goes_between_the_prompts_of_a_large_request():
    async def main():
        pool = TokenizerPool(encoder := GatedTokenizer())
        both = asyncio.gather(
            pool.encode(jobs("x", *[4000] * 1024)), pool.encode(jobs("m", 300_000))
        )
        await asyncio.sleep(0)
        encoder.gate.set()
        await both
        assert encoder.order.index("m") < 100

    asyncio.run(main())
