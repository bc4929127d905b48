"""OpenAI's chat and text completions, through the official client."""

import collections

import openai
import pytest
import torch
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from transformers import AutoModelForCausalLM

from tests.support.live_server import QUESTION, events_of, fetch

SEEDED = {"model": "any", "seed": 1, "max_tokens": 9}


def test_prompts_times_n_come_in_order_streamed_or_not_and_each_prompt_counts_once(rig):
    prompts, create = [[5] * 40, [6, 7]], rig.openai.completions.create
    whole = create(prompt=prompts, n=3, **SEEDED)
    texts = [choice.text for choice in whole.choices]
    assert [choice.index for choice in whole.choices] == list(range(6)) and len(set(texts)) == 6
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (42, 54)
    assert texts[3] == create(prompt=prompts[1], **SEEDED).choices[0].text

    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = create(prompt=prompts, n=3, **SEEDED, **options)
    streamed, reasons = [""] * 6, collections.Counter()
    for (choice,) in (chunk.choices for chunk in chunks):
        streamed[choice.index] += choice.text
        reasons[choice.index] += choice.finish_reason == "length"
    assert streamed == texts and set(reasons.values()) == {1}
    assert last.choices == [] and last.usage.prompt_tokens_details.cached_tokens == 32


def test_streamed_chat_choices_and_logprobs_add_up_to_the_whole(rig):
    asked = SEEDED | {"messages": QUESTION, "n": 2, "logprobs": True, "top_logprobs": 3}
    whole = ChatCompletion.model_validate(fetch(f"{rig.url}/v1/chat/completions", asked)[1])
    for event in events_of(fetch(f"{rig.url}/v1/chat/completions", asked | {"stream": True})[1]):
        assert (
            ChatCompletionChunk.model_validate(event).system_fingerprint == whole.system_fingerprint
        )
    with rig.openai.chat.completions.stream(**asked) as stream:
        stream.until_done()
        streamed = stream.current_completion_snapshot
    for mine, other in zip(whole.choices, streamed.choices, strict=True):
        assert (mine.message.content, mine.logprobs) == (other.message.content, other.logprobs)
        spelt = bytes(byte for entry in mine.logprobs.content for byte in entry.bytes)
        assert spelt.decode(errors="replace") == mine.message.content
        assert {len(entry.top_logprobs) for entry in mine.logprobs.content} == {3}


@pytest.mark.parametrize("as_ids", [False, True])
def test_echo_scores_every_token_of_a_cached_prompt_but_the_first(rig, wide, as_ids):
    text = "Größer 日本<|im_end|> is a word. " * 4
    ids = rig.stages.tokenizer.encode(text)
    asked = {"model": "any", "prompt": ids if as_ids else text, "max_tokens": 0}
    assert rig.openai.completions.create(**asked).choices[0].text == ""
    answer = rig.openai.completions.create(**asked, echo=True, logprobs=1)
    (choice,), found = answer.choices, answer.choices[0].logprobs
    assert (choice.text, choice.finish_reason, answer.usage.completion_tokens) == (
        text,
        "length",
        0,
    )
    logits = AutoModelForCausalLM.from_pretrained(wide)(torch.tensor([ids])).logits[0, :-1]
    expected = logits.log_softmax(1)[range(len(ids) - 1), ids[1:]].tolist()
    assert found.token_logprobs == [None, *(pytest.approx(x, abs=1e-3) for x in expected)]
    for token, offset in zip(found.tokens, found.text_offset, strict=True):
        assert token.startswith("bytes:") or text.startswith(token, offset)


def test_an_eos_token_has_its_entry_since_harnesses_drop_the_last(rig):
    asked = {"prompt": [5, 6], "max_tokens": 1, "echo": True, "logprobs": 1, "temperature": 0}
    with rig.stages.saying(""):
        (choice,) = rig.openai.completions.create(model="any", **asked).choices
    assert choice.logprobs.tokens[2:] == ["<|im_end|>"]
    assert choice.logprobs.token_logprobs[2] == max(choice.logprobs.top_logprobs[2].values())


def test_a_masked_token_is_minus_9999(rig):
    asked = {"messages": QUESTION, "guided_choice": ["a"], "logprobs": 2}
    (choice,) = fetch(f"{rig.url}/v1/chat/completions", asked)[1]["choices"]
    (entry,) = choice["logprobs"]["content"]
    assert [top["logprob"] for top in entry["top_logprobs"]] == [0, -9999]


@pytest.mark.parametrize(
    ("extra", "text", "reason"),
    [
        ({}, "one two three", "stop"),
        ({"skip_special_tokens": False}, "one<|im_start|>[ARGS] two three", "stop"),
        ({"stop_token_ids": [827]}, "one", "stop"),
        ({"stop": "wo", "include_stop_str_in_output": True}, "one two", "stop"),
        ({"max_completion_tokens": 1}, "one", "length"),
    ],
)
def test_the_extra_fields_decide_where_an_answer_ends_and_what_its_text_keeps(
    rig, extra, text, reason
):
    with rig.stages.saying("one<|im_start|>[ARGS] two three"):
        answer = rig.openai.chat.completions.create(model="", messages=QUESTION, extra_body=extra)
    assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == (text, reason)


def test_sampling_fields_reach_the_engine(rig):
    penalties = {"presence_penalty": 1, "frequency_penalty": -1, "repetition_penalty": 2}
    extra = penalties | {"min_p": 0.5, "min_tokens": 2, "top_k": 7}
    rig.openai.completions.create(
        prompt="a", logit_bias={"9": 3}, **SEEDED, extra_body=extra | {"priority": -4}
    )
    (request,) = rig.stages.admitted
    assert {name: getattr(request.sampling, name) for name in extra} == extra
    assert (request.priority, request.sampling.logit_bias) == (-4, {9: 3})


def test_chat_echoes_the_message_that_it_continues_or_else_the_prompt(rig):
    def chat(messages, **extra):
        with rig.stages.saying(" Paris"):
            answer = rig.openai.chat.completions.create(
                model="", messages=messages, extra_body=extra
            )
        return answer.choices[0]

    begun = [*QUESTION, {"role": "assistant", "content": "It is"}]
    assert chat(begun, continue_final_message=True).message.content == " Paris"
    assert rig.stages.last_prompt.endswith("assistant\nIt is")
    assert chat(begun, continue_final_message=True, echo=True).message.content == "It is Paris"
    echoed = chat(QUESTION, echo=True, logprobs=1)
    assert echoed.message.content == rig.stages.last_prompt + " Paris"
    assert len(echoed.logprobs.content) == len(rig.stages.admitted[0].prompt)


@pytest.mark.parametrize(
    ("extra", "param"),
    [
        ({"logit_bias": {"99999": 1}}, "logit_bias"),
        ({"stop_token_ids": [-1]}, "stop_token_ids"),
        ({"chat_template_kwargs": {"chat_template": "{{ 7 * 7 }}"}}, "chat_template_kwargs"),
    ],
)
def test_what_only_a_later_stage_can_judge_is_a_400_before_the_stream(rig, extra, param):
    with pytest.raises(openai.BadRequestError) as caught:
        rig.openai.chat.completions.create(
            model="", messages=QUESTION, stream=True, extra_body=extra
        )
    assert caught.value.param == param


def test_both_clients_find_the_model_and_the_root_names_it(rig):
    assert rig.openai.models.retrieve("org/wide") == rig.openai.models.list().data[0]
    assert [model.display_name for model in rig.anthropic.models.list()] == ["org/wide"]
    root = fetch(rig.url)[1]
    assert root.pop("version") and root == {"model": "org/wide", "status": "ok"}
