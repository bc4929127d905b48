"""Launching a step before the last one's tokens are read changes no answer."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.engines import KERNELS, load, random_ids, request, run

requests = st.tuples(st.integers(1, 50), st.integers(1, 40), st.integers(0, 2), st.booleans())


@pytest.fixture(scope="module")
def plain(tiny):
    return load(tiny, max_model_len=70, disable_prefix_caching=True)


@given(
    events=st.lists(requests | st.sampled_from(["step", "step", "abort", "raise"]), max_size=30),
    blocks=st.integers(5, 12),
    tokens=st.sampled_from([3, 16, 64]),
)
def test_overlap_changes_no_token_under_stops_aborts_faults_and_preemption(
    tiny, plain, events, blocks, tokens
):
    engine = load(
        tiny, overlap=True, max_model_len=70, num_blocks=blocks, max_num_batched_tokens=tokens
    )
    sent, outputs = [], []
    for name, event in enumerate(events):
        if event == "step":
            outputs += engine.step()
        elif event == "abort":
            outputs += engine.abort(sent[-1].id) if sent else []
        elif event == "raise":
            engine.add(request(f"bad{name}", [3], temperature="hot"))
        else:
            length, most, text, stops = event
            stop_ids = frozenset(range(0, 301, 9) if stops else ())
            sent.append(
                request(
                    str(name),
                    random_ids(length, text),
                    most,
                    seed=name % 2,
                    stop_token_ids=stop_ids,
                )
            )
            engine.add(replace(sent[-1], group="large" if name % 4 else ""))
    while engine.busy:
        outputs += engine.step()
    for name, expected in run(plain, *sent).items():
        *earlier, last = mine = [output for output in outputs if output.id == name]
        found = [token for output in mine for token in output.tokens]
        assert not any(output.finish_reason for output in earlier)
        if last.finish_reason == "abort":
            assert found == expected.tokens[: len(found)]
        else:
            assert (found, last.finish_reason) == (expected.tokens, expected.finish_reason)
    assert engine.scheduler.pool.available == blocks


@pytest.mark.parametrize("kernels", [KERNELS[0], "reference"])
def test_a_step_is_launched_before_the_last_is_read_and_none_after_the_last_token(tiny, kernels):
    engine, events = load(tiny, kernels=kernels, overlap=True), []
    sample = engine.runner.sample

    def watch(sequences):
        events.append("launch")
        tokens = sample(sequences)
        return lambda: events.append("read") or tokens()

    engine.runner.sample = watch
    asked = request("a", [4, 5], 3)
    assert run(engine, asked) == run(load(tiny, kernels=kernels), asked)
    assert events == ["launch", "launch", "read", "launch", "read", "read"]
