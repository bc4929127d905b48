"""How the scheduler shares a batch between requests and tenants. Everything is counted in steps."""

import random

import pytest

from octavo.engine.scheduler import MAX_OVERTAKES
from tests.support.scheduler import SchedulerRig


def text(length, seed):
    return random.Random(seed).choices(range(1000), k=length)


def steps_until(rig, condition, most=2000):
    for steps in range(most):
        if condition():
            return steps
        rig.step()
    raise AssertionError(f"still false after {most} steps")


def steps_to_first_token(rig, sequence):
    return steps_until(rig, lambda: sequence.generated)


def add_large(rig, count, length, max_tokens, same=False, **options):
    options = {"group": "large"} | options
    return [rig.add(text(length, 0 if same else i), max_tokens, **options) for i in range(count)]


# The rig's settings, and the large request.
LOADS = {
    "many prompts": ({"blocks": 500}, {"count": 1024, "length": 6, "max_tokens": 40}),
    "many prompts, no answers": ({"blocks": 500}, {"count": 1024, "length": 6, "max_tokens": 1}),
    "each prompt fills a step": ({"blocks": 500}, {"count": 200, "length": 64, "max_tokens": 1}),
    "long prompts": ({"blocks": 900}, {"count": 20, "length": 400, "max_tokens": 30}),
    "one long prompt": ({"blocks": 900}, {"count": 1, "length": 1500, "max_tokens": 1}),
    "choices fill the pool": (
        {"blocks": 60, "max_sequences": 48},
        {"count": 128, "length": 9, "max_tokens": 60, "same": True},
    ),
    "decodes take every token": (
        {"blocks": 900, "max_tokens": 24, "max_sequences": 24},
        {"count": 128, "length": 1, "max_tokens": 60},
    ),
    "prompt logprobs": (
        {"blocks": 900, "max_sequences": 32},
        {"count": 9, "length": 400, "max_tokens": 1, "logprobs": True},
    ),
    "a later priority": (
        {"blocks": 500},
        {"count": 100, "length": 6, "max_tokens": 60, "priority": 9},
    ),
    "another tenant's many requests": (
        {"blocks": 500},
        {"count": 300, "length": 6, "max_tokens": 60, "group": "", "tenant": "other"},
    ),
    "another tenant's long prompts": (
        {"blocks": 900},
        {"count": 40, "length": 400, "max_tokens": 5, "group": "", "tenant": "other"},
    ),
}


@pytest.mark.parametrize("caching", [True, False])
@pytest.mark.parametrize("load", LOADS)
def test_a_small_request_starts_within_a_few_steps_and_then_never_stalls(load, caching):
    settings, large = LOADS[load]
    for head_start in (0, 1, 7, 16):
        rig = SchedulerRig(**settings, caching=caching)
        add_large(rig, **large)
        for _ in range(head_start):
            rig.step()
        small = rig.add(text(12, -1), 20)
        assert steps_to_first_token(rig, small) <= 3
        assert steps_until(rig, lambda small=small: small.generated == 20) == 19


@pytest.mark.parametrize("load", ["long prompts", "one long prompt", "decodes take every token"])
def test_the_step_of_a_small_requests_first_token_is_short_but_never_the_next_one(load):
    settings, large = LOADS[load]
    rig = SchedulerRig(**settings)
    add_large(rig, **large)
    rig.step()
    for seed in range(6):
        small = rig.add(text(4, -1 - seed))
        sequences = [chunk.sequence for chunk in rig.step()]
        assert small.generated and (sequences == [small]) == (seed % 2 == 0)


def test_prompt_logprobs_take_few_steps_though_decodes_take_every_row():
    rig = SchedulerRig(900, max_sequences=32)
    add_large(rig, 64, 1, 100)
    rig.step()
    assert steps_to_first_token(rig, rig.add(text(24, -1), logprobs=True)) <= 4


def test_a_prompt_counts_as_short_when_most_of_it_is_cached():
    rig, history = SchedulerRig(900), text(600, 0)
    rig.add(history)
    rig.finish()
    rig.add(text(700, 1))
    rig.step()
    assert steps_to_first_token(rig, rig.add([*history, 1, 2, 3])) == 1


def test_a_long_prompt_keeps_half_of_each_step_however_many_short_ones_come():
    rig = SchedulerRig(900, max_sequences=32)
    long = rig.add(text(640, -1))
    for step in range(20):
        rig.step()
        for index in range(10):
            rig.add(text(8, 10 * step + index))
    assert long.generated


def test_prompts_of_like_length_are_read_one_after_the_other():
    rig = SchedulerRig(900)
    first, second = rig.add(text(320, 0)), rig.add(text(300, 1))
    assert (steps_to_first_token(rig, first), second.computed) == (5, 0)


def test_a_short_prompt_waits_for_the_prefix_that_a_long_one_is_computing():
    rig, long = SchedulerRig(900), text(800, 0)
    rig.add(long)
    rig.step()
    rig.add([*long[:200], 1])
    rig.finish()
    assert rig.computed == 801


def test_tenants_get_equal_shares_and_so_do_the_requests_of_each():
    rig = SchedulerRig(900, max_sequences=24)
    for tenant, group in ["a1", "a2", "a3", "b1"]:
        add_large(rig, 300, 2, 10, group=group, tenant=tenant)
        rig.step()
    for _ in range(25):
        rig.step()
    groups = [chunk.sequence.group for chunk in rig.step()]
    counts = [groups.count(name) for name in ("a1", "a2", "a3", "b1")]
    assert counts == pytest.approx([4, 4, 4, 12], abs=1) and rig.scheduler.preemptions <= 24


def test_when_the_pool_runs_out_the_largest_request_is_preempted_and_not_the_youngest():
    rig = SchedulerRig(30)
    add_large(rig, 4, 4, 40)
    rig.step()
    small = rig.add(text(4, -1), 30)
    rig.finish()
    assert rig.scheduler.preemptions and not small.preemptions


def test_nothing_is_preempted_for_a_later_priority_an_equal_or_a_much_longer_prompt():
    for large, newcomer in [
        ({}, {"prompt": [1], "priority": 1}),
        ({"group": ""}, {"prompt": [1], "priority": -1}),
        ({}, {"prompt": text(150, -1), "tenant": "other"}),
    ]:
        rig = SchedulerRig(50)
        add_large(rig, 8, 13, 10, **large)
        steps_until(rig, lambda rig=rig: len(rig.scheduler.running) == 8)
        rig.add(**newcomer)
        rig.finish()
        assert not rig.scheduler.preemptions


def test_small_requests_overtake_one_that_does_not_fit_but_only_so_often():
    rig = SchedulerRig(40)
    rig.add(text(40, -1), 20)
    rig.step()
    large, small = rig.add(text(150, -2)), []
    while not large.generated:
        small += [rig.add(text(4, len(small)), 4)]
        rig.step()
        assert small[0].generated and len(small) < 2 * MAX_OVERTAKES
    assert sum(bool(each.generated) for each in small) <= MAX_OVERTAKES + 1


@pytest.mark.parametrize("seed", range(30))
def test_under_endless_small_requests_large_ones_end_and_little_is_computed_twice(seed):
    rng = random.Random(seed)
    sizes = rng.randint(30, 90), rng.choice([8, 32, 64]), rng.choice([4, 8, 16])
    rig, large, small = SchedulerRig(*sizes, caching=seed % 2), [], []
    for group in "abc":
        shape = rng.choice([1, 6, 20]), rng.randint(1, 70), rng.randint(1, 30)
        tenant = rng.choice("tu")
        large += add_large(rig, *shape, rng.random() < 0.5, group=group, tenant=tenant)

    def keep_three_open():
        if sum(each.generated < 6 for each in small[-20:]) < 3:
            prompt = text(rng.randint(1, 9), -len(small))
            small.append(rig.add(prompt, 6, tenant=rng.choice("tu")))
        return all(each.generated == each.sampling.max_tokens for each in large)

    steps_until(rig, keep_three_open, most=3000)
    rig.finish()
    assert all(each.preemptions <= each.generated for each in large)
    assert rig.computed <= 2.5 * sum(len(each.tokens) for each in large + small)
