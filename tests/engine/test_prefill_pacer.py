"""A step's prefill is sized by measured time while other streams decode."""

import types

import pytest

from octavo.engine import core
from octavo.engine.prefill_pacer import MIN_PREFILL_TOKENS, MIN_STEP_SECONDS
from tests.support.engines import load, random_ids, request, run


def timed_steps(engine, monkeypatch, fixed, each):
    """Puts the engine on a clock by which a step takes `fixed` seconds, and `each` for a token."""
    steps, forward = [], engine.runner.forward

    def timed(chunks):
        steps.append(sum(chunk.length for chunk in chunks))
        forward(chunks)

    engine.runner.forward = timed
    clock = types.SimpleNamespace(monotonic=lambda: sum(fixed + each * size for size in steps))
    monkeypatch.setattr(core, "time", clock)
    return steps


@pytest.mark.parametrize(
    ("fixed", "each", "most"),
    [
        (0.005, 0.0001, 384),  # a fast model keeps the whole budget
        (0.005, 0.002, MIN_STEP_SECONDS / 0.002),
        (0.2, 0.01, 4 * 0.21 / 0.01),  # a slow one takes four decode steps' time
        (0.005, 1.0, MIN_PREFILL_TOKENS + 1),
    ],
)
def test_a_prompt_beside_a_stream_is_cut_to_the_time_allowed(tiny, monkeypatch, fixed, each, most):
    stream, prompt = request("stream", random_ids(40), 90), request("late", random_ids(900, 1))
    expected = run(load(tiny), stream, prompt)
    engine = load(tiny)
    steps = timed_steps(engine, monkeypatch, fixed, each)
    engine.add(stream)
    early = [token for _ in range(3) for output in engine.step() for token in output.tokens]
    found = run(engine, prompt)
    assert 0.7 * most <= max(steps[3:]) <= most
    assert found["late"].tokens == expected["late"].tokens
    assert early + found["stream"].tokens == expected["stream"].tokens


def test_a_prompt_with_no_stream_beside_it_takes_the_whole_budget(tiny, monkeypatch):
    engine = load(tiny)
    steps = timed_steps(engine, monkeypatch, 0.005, 0.01)
    run(engine, request("only", random_ids(900)))
    assert steps[0] == 384 and steps[1] > 300  # a token costs more after others
