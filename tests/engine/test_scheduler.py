import dataclasses
from array import array

from hypothesis import given, settings
from hypothesis import strategies as st

from octavo.engine.block_pool import BlockPool
from octavo.engine.scheduler import Scheduler
from octavo.engine.sequence import Sequence
from octavo.engine.step import Limits
from tests.support.engines import request

SIZE = 4


class Bench:
    """A scheduler over a cache whose slots each hold the salt and prefix they were written for."""

    def __init__(self, blocks, max_tokens=64, max_sequences=8, costly_context=10**6, caching=True):
        limits = Limits(SIZE, min(max_sequences, max_tokens), max_tokens, costly_context, caching)
        self.scheduler = Scheduler(limits, BlockPool(blocks))
        self.slots, self.computed, self.unscored = {}, 0, {}

    def add(self, prompt, max_tokens=1, priority=0, scored=False, group="", tenant="", salt=""):
        asked = request(str(len(self.unscored)), prompt, max_tokens, prompt_logprobs=scored)
        scope = {"group": group and tenant + group, "tenant": tenant, "cache_salt": salt}
        sequence = Sequence(dataclasses.replace(asked, priority=priority, **scope))
        self.unscored[sequence] = list(range(len(prompt) - 1)) * scored
        self.scheduler.add(sequence)
        return sequence

    def step(self):
        scheduler, chunks = self.scheduler, self.scheduler.schedule()
        assert 0 < sum(chunk.length for chunk in chunks) <= scheduler.limits.max_tokens
        assert len({chunk.sequence for chunk in chunks}) == len(chunks)
        assert len(chunks) <= len(scheduler.running) <= scheduler.limits.max_sequences
        assert sum(c.samples + len(c.scores) for c in chunks) <= scheduler.limits.max_sequences
        for chunk in chunks:
            sequence = chunk.sequence
            for position in range(sequence.computed + chunk.length):
                slot = sequence.blocks[position // SIZE], position % SIZE
                content = sequence.cache_salt, sequence.tokens[: position + 1]
                if position >= sequence.computed:
                    self.slots[slot] = content
                    self.computed += 1
                assert self.slots[slot] == content
            for position in chunk.scores:
                assert position == self.unscored[sequence].pop(0)
                assert 0 <= position - sequence.computed < chunk.length
            scheduler.complete(chunk)
            if chunk.samples:
                assert not self.unscored[sequence]
                sequence.tokens += array("i", [sum(sequence.tokens) % 2])
                if sequence.generated == sequence.sampling.max_tokens:
                    scheduler.remove(sequence)
        held = {block for sequence in scheduler.running for block in sequence.blocks}
        assert len(held) + scheduler.pool.available == scheduler.pool.size
        assert scheduler.waiting_tokens == sum(len(s.tokens) for s in scheduler.waiting)
        return chunks

    def finish(self):
        """Returns how many steps that took."""
        steps = 0
        while self.scheduler.running or self.scheduler.waiting:
            self.step()
            steps += 1
        return steps


prompts = st.lists(st.integers(0, 1), min_size=1, max_size=24)
groups, tenants, salts = (st.sampled_from(names) for names in (["g", "g", "h", ""], "ttu", "aab"))
priorities = st.sampled_from([0, 0, 0, 1, 2])
arrivals = st.tuples(prompts, st.integers(1, 16), priorities, st.booleans(), groups, tenants, salts)


@settings(max_examples=300)
@given(
    events=st.lists(arrivals | st.sampled_from(["step", "abort"]), max_size=40),
    blocks=st.integers(10, 24),
    max_tokens=st.integers(1, 30),
    costly_context=st.sampled_from([3, 1000]),
    caching=st.booleans(),
)
def test_every_request_ends_reads_only_its_own_prefix_and_frees_its_blocks(
    events, blocks, max_tokens, costly_context, caching
):
    bench = Bench(blocks, max_tokens, costly_context=costly_context, caching=caching)
    for event in events:
        live = [*bench.scheduler.running, *bench.scheduler.waiting]
        if isinstance(event, tuple):
            bench.add(*event)
        elif live and event == "step":
            bench.step()
        elif live:
            bench.scheduler.remove(live[len(live) // 2])
    bench.finish()
    assert bench.scheduler.pool.available == blocks


def test_simultaneous_requests_compute_a_shared_prefix_once():
    bench = Bench(100)
    sequences = [bench.add([*range(40), 100 + i]) for i in range(5)]
    bench.finish()
    assert [sequence.cached for sequence in sequences] == [0, 40, 40, 40, 40]
    assert bench.computed == 45


def test_the_least_recently_used_prefix_is_evicted_first():
    bench = Bench(6)

    def cached(token):
        sequence = bench.add([token] * 9)
        bench.finish()
        return sequence.cached

    assert [cached(token) for token in (1, 2, 1, 3, 1, 2)] == [0, 0, 8, 0, 8, 4]


def test_a_long_prompt_is_chunked_around_running_streams_and_shrinks_with_context():
    bench = Bench(200, max_tokens=32, costly_context=100)
    stream = bench.add([7], max_tokens=500)
    bench.step()
    long = bench.add(list(range(400)))
    lengths = []
    while not long.generated:
        by_sequence = {chunk.sequence: chunk.length for chunk in bench.step()}
        assert by_sequence[stream] == 1
        lengths.append(by_sequence[long])
    assert lengths[0] == 31 and lengths[-2] < 10


def test_the_youngest_is_preempted():
    bench = Bench(5)
    elder, younger = bench.add([1] * 4, 12), bench.add([2] * 4, 12)
    while not bench.scheduler.preemptions:
        bench.step()
    assert (bench.scheduler.running, list(bench.scheduler.waiting)) == ([elder], [younger])


def test_a_lower_priority_number_overtakes_the_queue_and_a_prompt_under_way():
    bench = Bench(100, max_tokens=8)
    slow, late = bench.add([1] * 40, priority=5), bench.add([2] * 4, priority=5)
    bench.step()
    urgent = bench.add([3] * 8, priority=-1)
    assert [chunk.sequence for chunk in bench.step()] == [urgent]
    assert (bench.scheduler.running, bench.scheduler.waiting) == ([slow], [late])


def test_the_highest_priority_number_is_preempted_though_it_is_older():
    bench = Bench(5)
    elder = bench.add([1] * 4, 12, priority=1)
    bench.step()
    bench.add([2] * 4, 12)
    while not bench.scheduler.preemptions:
        bench.step()
    assert bench.scheduler.waiting == [elder]
