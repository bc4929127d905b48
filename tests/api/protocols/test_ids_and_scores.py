"""Token ids and log-probabilities, as reinforcement learning asks vLLM and SGLang for them."""

import json

import httpx
import pytest
import torch
import transformers

PROMPT = [504, 3575, 282, 4649, 314, 253, 1739]
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "seed": 1}


@pytest.fixture(scope="module")
def reference(wide):
    """Gives transformers' logits at each position."""
    model = transformers.AutoModelForCausalLM.from_pretrained(wide, dtype=torch.float32)
    return lambda ids: model(torch.tensor([ids])).logits[0].detach()


def post(rig, path, **body):
    response = httpx.post(rig.url + path, json=body)
    assert response.status_code == 200, response.text
    if not body.get("stream"):
        return response.json()
    return [json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {")]


@pytest.mark.parametrize(
    "mode", [None, "raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"]
)
def test_each_mode_scores_as_transformers_processors_do(rig, reference, mode):
    sampling = {"temperature": 0.6, "top_k": 12, "top_p": 0.8, "min_p": 0.05, "seed": 3}
    bias = {int(reference(PROMPT)[-1].argmax()): 0.5}
    asked = {"prompt": PROMPT, "logprobs": 2, "max_tokens": 6, "logit_bias": bias}
    options = {"logprobs_mode": mode, "return_token_ids": True, "return_tokens_as_token_ids": True}
    (choice,) = post(rig, "/v1/completions", **asked, **sampling, **options)["choices"]
    ids, found = choice["token_ids"], choice["logprobs"]
    scores = reference(PROMPT + ids)[len(PROMPT) - 1 : -1]
    if not (mode or "").startswith("raw"):
        scores[:, list(bias)] += 0.5
    if (mode or "").startswith("processed"):
        for warper in (
            transformers.TemperatureLogitsWarper(0.6),
            transformers.MinPLogitsWarper(0.05),
            transformers.TopKLogitsWarper(12),
            transformers.TopPLogitsWarper(0.8),
        ):
            scores = warper(None, scores)
    scores = scores if (mode or "").endswith("logits") else scores.log_softmax(1)
    assert found["tokens"] == [f"token_id:{each}" for each in ids]
    assert found["token_logprobs"] == pytest.approx(scores[range(6), ids].tolist(), abs=1e-4)
    for row, own, top in zip(scores, ids, found["top_logprobs"], strict=True):
        expected = {f"token_id:{i}": float(row[i]) for i in [*row.topk(2).indices.tolist(), own]}
        assert top == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions"])
def test_prompt_logprobs_have_vllms_shape_and_transformers_values(rig, reference, path, stream):
    asked = CHAT if "chat" in path else {"prompt": PROMPT}
    options = {"prompt_logprobs": 2, "return_token_ids": True, "max_tokens": 2, "stream": stream}
    answer = post(rig, path, **asked, **options, temperature=0.5, logprobs_mode="processed_logits")
    first = answer[0] if stream else answer
    holder = first if "chat" in path else first["choices"][0]
    ids, (nothing, *found) = holder["prompt_token_ids"], holder["prompt_logprobs"]
    assert nothing is None and first["choices"][0]["logprobs"] is None
    for row, own, entry in zip(reference(ids).log_softmax(1)[:-1], ids[1:], found, strict=True):
        assert list(map(int, entry)) == [*dict.fromkeys([own, *row.topk(2).indices.tolist()])]
        for token, about in entry.items():
            assert about["logprob"] == pytest.approx(float(row[int(token)]), abs=1e-4)
            assert about["rank"] == pytest.approx(1 + int((row > row[int(token)]).sum()), abs=2)
            assert isinstance(about["decoded_token"], str)


@pytest.mark.parametrize("stop", [None, "wo thr"])
def test_with_ids_each_has_a_logprob_even_an_end_token_or_a_stop_string(rig, stop):
    asked = CHAT | {"logprobs": True, "return_token_ids": True, "stop": stop}
    with rig.stages.saying("one two three"):
        (choice,) = post(rig, "/v1/chat/completions", **asked)["choices"]
        chunks = post(rig, "/v1/chat/completions", **asked, stream=True)
    assert len(choice["token_ids"]) == len(choice["logprobs"]["content"]) == (3 if stop else 4)
    parts = [each["choices"][0] for each in chunks if each["choices"][0]["logprobs"]]
    assert all(len(each["token_ids"]) == len(each["logprobs"]["content"]) for each in parts)
    assert [e for each in parts for e in each["logprobs"]["content"]] == choice["logprobs"][
        "content"
    ]


def test_sglangs_return_logprob_rescores_a_sample_to_the_bit(rig):
    asked = {"return_logprob": True, "top_logprobs_num": 2}
    params = {"max_new_tokens": 9, "seed": 5}
    sampled = post(rig, "/generate", input_ids=PROMPT, sampling_params=params, **asked)
    about, ids = sampled["meta_info"], sampled["output_ids"]
    assert [(each[1], each[2]) for each in about["output_token_logprobs"]] == [
        (i, None) for i in ids
    ]
    assert about["input_token_logprobs"] == [[None, PROMPT[-1], None]]
    streamed = post(
        rig, "/generate", input_ids=PROMPT, sampling_params=params, stream=True, **asked
    )
    assert streamed[-1]["meta_info"]["output_top_logprobs"] == about["output_top_logprobs"]
    asked |= {"logprob_start_len": len(PROMPT) - 1, "sampling_params": {"max_new_tokens": 0}}
    again = post(rig, "/generate", input_ids=PROMPT + ids, **asked)["meta_info"]
    assert again["input_token_logprobs"][1:] == about["output_token_logprobs"]
    assert again["input_top_logprobs"] == [None, *about["output_top_logprobs"]]
