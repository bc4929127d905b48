"""Logits processors and logprobs, against transformers' own, and the seam for a new processor."""

import dataclasses

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from octavo.engine.sample import logits_processors, token_masks
from octavo.engine.sample.logits_processors import LOGITS_PROCESSORS, LogitsProcessor
from octavo.engine.sampling_params import SamplingParams
from octavo.engine.types import Request
from octavo.errors import RequestError
from tests.support.engines import (
    KERNELS,
    NATIVE,
    VOCABULARY,
    load,
    logits_of,
    random_ids,
    request,
    run,
    save_tiny,
)

EXACT = {"quantization": "none", "dtype": "float32"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("processors")
    reference = save_tiny(folder)
    return folder, lambda ids: reference(torch.tensor([ids])).logits[0].detach()


def outputs_of(engine, *requests):
    for each in requests:
        engine.add(each)
    outputs = []
    while engine.busy:
        outputs += (o._replace(preemptions=0, prefill_seconds=0) for o in engine.step())
    return [[output for output in outputs if output.id == each.id] for each in requests]


@pytest.mark.parametrize("overlap", [False, True])
def test_penalties_biases_and_min_p_give_the_logits_of_transformers(model, overlap):
    (folder, forward), prompt, bias = model, random_ids(30), {5: 6.0, 6: -3.0, 7: 7.0}
    penalties = {"repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": 0.25}
    asked = request("target", prompt, 40, temperature=0.7, min_p=0.02, logit_bias=bias, **penalties)
    found, output = logits_of(load(folder, overlap=overlap, **EXACT), request("a", [1], 30), asked)
    assert len(set(output.tokens)) < 40
    every = forward(prompt + output.tokens)
    for step, row in enumerate(found):
        seen, logits = torch.tensor([prompt + output.tokens[:step]]), every[None, 29 + step]
        logits = transformers.RepetitionPenaltyLogitsProcessor(1.3)(seen, logits)
        logits = transformers.SequenceBiasLogitsProcessor([[[t], bias[t]] for t in bias])(
            seen, logits
        )
        counts = seen[0, 30:].bincount(minlength=VOCABULARY)
        logits = logits - 0.25 * counts - 0.4 * (counts > 0)  # as OpenAI's reference gives it
        expected = 0.7 * transformers.MinPLogitsWarper(0.02)(seen, logits / 0.7)[0]
        torch.testing.assert_close(row, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("by_row", [True, False], ids=["as on a CPU", "as on a GPU"])
def test_a_stop_token_waits_for_min_tokens(tiny, by_row, monkeypatch):
    engine = load(tiny)
    if not by_row:
        monkeypatch.setattr(token_masks, "_add_row_by_row", token_masks._add_all_at_once)
    ending = {"stop_token_ids": frozenset([9]), "logit_bias": {9: 100}}
    outputs = run(engine, *(request(str(n), [4], min_tokens=n, **ending) for n in (0, 5, 8)))
    endings = [(len(o.tokens), o.tokens.count(9), o.finish_reason) for o in outputs.values()]
    assert endings == [(1, 1, "stop"), (6, 1, "stop"), (8, 0, "length")]


@pytest.mark.parametrize(
    "sampling", [{"logit_bias": {VOCABULARY: 1}}, {"stop_token_ids": frozenset([-1])}]
)
def test_ids_outside_the_vocabulary_are_refused_by_name(tiny, sampling):
    with pytest.raises(RequestError, match=next(iter(sampling))):
        load(tiny).check(request("a", [1], **sampling))


@pytest.mark.parametrize("kernels", [KERNELS[0], "reference"])
@pytest.mark.parametrize("most", [0, 5])
def test_a_cached_prompt_has_the_logprobs_of_transformers(model, kernels, most):
    (folder, forward), prompt = model, random_ids(64)
    engine = load(folder, kernels=kernels, max_num_seqs=7, **EXACT)
    run(engine, request("cached", prompt))
    (outputs,) = outputs_of(
        engine, request("a", prompt, most, top_logprobs=3, prompt_logprobs=True)
    )
    ids = prompt + [token for output in outputs for token in output.tokens]
    scores = [*outputs[0].prompt_logprobs, *(score for o in outputs for score in o.logprobs)]
    assert len(ids) == 64 + most and outputs[-1].finish_reason == "length"
    for token, score, row in zip(ids[1:], scores, forward(ids).log_softmax(1)[:-1], strict=True):
        assert score.logprob == pytest.approx(float(row[token]), abs=1e-3)
        assert [other for other, _ in score.top_logprobs] == row.topk(3).indices.tolist()


extras = st.fixed_dictionaries(
    {},
    optional={
        "repetition_penalty": st.just(1.5),
        "frequency_penalty": st.just(-0.5),
        "min_p": st.just(0.1),
        "min_tokens": st.just(6),
        "top_logprobs": st.integers(0, 3),
    },
)


@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.integers(1, 50), st.integers(0, 20), extras), min_size=2, max_size=6),
    st.sampled_from([3, 16, 64]),
    st.booleans(),
)
def test_no_token_or_logprob_depends_on_the_batch_or_on_preemption(tiny, asked, tokens, overlap):
    stops = frozenset(range(0, 301, 9))
    requests = [
        request(str(i), random_ids(length), most, seed=i, stop_token_ids=stops, **more)
        for i, (length, most, extra) in enumerate(asked)
        for more in [extra | {"prompt_logprobs": "top_logprobs" in extra}]
    ]
    requests = [dataclasses.replace(each, priority=len(each.prompt) % 2) for each in requests]
    crowded = load(tiny, num_blocks=6, max_num_batched_tokens=tokens, overlap=overlap)
    alone = load(tiny, disable_prefix_caching=True)
    for each, found in zip(requests, outputs_of(crowded, *requests), strict=True):
        assert [o._replace(cached_tokens=0) for o in found] == outputs_of(alone, each)[0]
    assert crowded.scheduler.pool.available == 6


@dataclasses.dataclass(frozen=True, slots=True)
class WithNewField(SamplingParams):
    """Stands for `SamplingParams` after a contributor has added a field."""

    no_repeat_ngram_size: int = 0


def apply_no_repeat_ngram(logits, rows):
    """The contributor's processor: bans each token that would repeat an n-gram."""
    for index, row in enumerate(rows):
        if size := row.sampling.no_repeat_ngram_size:
            tokens = row.tokens
            ending = tokens[len(tokens) - size + 1 :]
            for start in range(len(tokens) - size + 1):
                if tokens[start : start + size - 1] == ending:
                    logits.data[index, tokens[start + size - 1]] = -torch.inf


def register(monkeypatch, **options):
    """Adds the contributor's line to the registry."""
    processor = LogitsProcessor(
        apply_no_repeat_ngram, lambda s: s.sampling.no_repeat_ngram_size > 0, **options
    )
    monkeypatch.setattr(logits_processors, "LOGITS_PROCESSORS", [*LOGITS_PROCESSORS, processor])


@pytest.mark.parametrize("overlap", [False, True])
def test_a_new_field_needs_only_a_registered_processor(tmp_path, monkeypatch, overlap):
    """It gives transformers' tokens, also under overlap, speculation and preemption."""
    register(monkeypatch)
    model, bias = save_tiny(tmp_path), {5: 30.0, 6: 29.0}  # so that n-grams do come again
    requests = [
        Request(
            str(size), [5, 6] * 9, WithNewField(60, 0, logit_bias=bias, no_repeat_ngram_size=size)
        )
        for size in (0, 6, 9)
    ]
    engine = load(tmp_path, overlap=overlap, disable_speculation=False, num_blocks=8, **EXACT)
    outputs = run(engine, *requests)
    for each in requests:
        expected = model.generate(
            torch.tensor([each.prompt]),
            max_new_tokens=60,
            eos_token_id=None,
            sequence_bias=[[[token], value] for token, value in bias.items()],
            no_repeat_ngram_size=each.sampling.no_repeat_ngram_size,
        )
        assert outputs[each.id].tokens == expected[0, 18:].tolist()
    assert len({tuple(output.tokens) for output in outputs.values()}) == 3
    assert engine.scheduler.preemptions and (engine.accepted_tokens or not NATIVE)


@pytest.mark.parametrize("after_logprobs", [False, True])
def test_a_processor_chooses_whether_logprobs_show_it(tiny, monkeypatch, after_logprobs):
    register(monkeypatch, after_logprobs=after_logprobs)
    sampling = WithNewField(1, logit_bias={6: 30.0}, top_logprobs=1, no_repeat_ngram_size=2)
    output = run(load(tiny), Request("a", [5, 6, 5], sampling))["a"]
    ((likeliest, _),) = output.logprobs[0].top_logprobs
    assert output.tokens != [6] and (likeliest == 6) == after_logprobs
