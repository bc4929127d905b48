"""`EventStream` keeps its keep-alive events in order, even for a client that reads slowly."""

import asyncio
import itertools
import random

import pytest

from octavo.api.streaming import EventStream


@pytest.mark.parametrize("seed", range(4))
def test_keep_alives_stay_in_order_and_never_follow_the_last_event(seed):
    numbers, delays, sent = itertools.count(), random.Random(seed), []

    async def events():
        for pause in (0.03, *delays.choices([0, 0.006], k=8)):
            await asyncio.sleep(pause)
            yield f"{next(numbers)} event"

    async def send(message):
        await asyncio.sleep(delays.choice([0, 0.01]))
        sent.extend(filter(None, [message.get("body", b"").split()]))

    stream = EventStream(events(), lambda: f"{next(numbers)} filler", 0.002)
    asyncio.run(stream({}, None, send))
    assert [int(number) for number, _ in sent] == list(range(len(sent)))
    assert sent[-1][1] == b"event" and len(sent) > 9
