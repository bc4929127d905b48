"""`LLM`, as a user of vLLM calls it."""

import _thread
import contextlib
import copy
import json
import random
import subprocess
import sys
import threading
import weakref
from unittest import mock

import numpy as np
import pydantic
import pytest
import torch
import transformers

from octavo import (
    LLM,
    LoRARequest,
    RequestError,
    SamplingParams,
    StartupError,
    StructuredOutputsParams,
)
from octavo.library import local_model
from octavo.library.local_model import LocalModel
from tests.support.engines import eventually
from tests.support.images import about, draw, save_vision_model
from tests.support.versions import save_lora, save_trained

SEEDED = SamplingParams(seed=1, logprobs=0, ignore_eos=True)
PROMPT = list(range(500, 540))


@pytest.fixture(scope="module")
def llm(wide):
    with LLM(wide, num_blocks=256, max_num_seqs=8, enable_lora=True) as made:
        yield made


def answer(llm, **options):
    (output,) = llm.generate(PROMPT, SEEDED, use_tqdm=False, **options)
    return output.outputs, output.system_fingerprint


def test_importing_octavo_is_quick_and_the_library_needs_no_ray(wide):
    script = f"""
import sys, octavo
assert not {{"torch", "pydantic", "ray"}} & sys.modules.keys()
from octavo import LLM, SamplingParams
llm = LLM(model={str(wide)!r}, num_blocks=64)
outputs = llm.generate(["Hello, my name is", "AI is"], SamplingParams(temperature=0.8, top_p=0.95))
print([(each.prompt, len(each.outputs[0].token_ids)) for each in outputs], "ray" in sys.modules)
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=200
    )
    assert done.stdout == "[('Hello, my name is', 16), ('AI is', 16)] False\n", done.stderr
    assert done.returncode == 0 and "2/2" in done.stderr and "Traceback" not in done.stderr


def test_the_real_model_answers_as_transformers_does_and_takes_schemas_and_tools(smol):
    class City(pydantic.BaseModel):
        name: str = pydantic.Field(max_length=12)

    chat = [{"role": "user", "content": "What is the capital of France?"}]
    tool = {
        "type": "function",
        "function": {"name": "find", "parameters": City.model_json_schema()},
    }
    model = transformers.AutoModelForCausalLM.from_pretrained(smol, dtype=torch.float32)
    with LLM(smol, quantization="none", dtype="float32", num_blocks=128) as llm:
        (output,) = llm.chat(chat, SamplingParams(temperature=0, logprobs=3))
        ids, (found,) = output.prompt_token_ids, output.outputs
        expected = model.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=16)[0]
        assert found.token_ids == expected[len(ids) :].tolist() and found.finish_reason == "stop"
        assert found.text == llm.get_tokenizer().decode(found.token_ids[:-1])
        assert [[each.rank for each in at.values()] for at in found.logprobs] == [[1, 2, 3]] * len(
            found.token_ids
        )
        schema = StructuredOutputsParams(json=City)
        params = SamplingParams(temperature=0, max_tokens=60, structured_outputs=schema)
        assert City.model_validate_json(llm.chat(chat, params)[0].outputs[0].text).name
        params.structured_outputs = None
        (call,) = (
            llm.chat(chat, params, tools=[tool], tool_choice="required")[0].outputs[0].tool_calls
        )
        assert call.name == "find" and "name" in json.loads(call.arguments)


def test_prompts_come_in_any_form_and_number_and_keep_their_order(llm):
    ids = llm.get_tokenizer().encode("Hi there")
    forms = ["Hi there", ids, np.array(ids), {"prompt": "Hi there"}, {"prompt_token_ids": ids}]
    assert len({each.outputs[0].text for each in llm.generate(forms, SEEDED)}) == 1
    many = [SamplingParams(max_tokens=1 + index % 7, n=2, ignore_eos=True) for index in range(60)]
    outputs = llm.generate([f"{index}" for index in range(60)], many)
    assert [each.prompt for each in outputs] == list(map(str, range(60)))
    assert [[len(c.token_ids) for c in o.outputs] for o in outputs] == [
        [p.max_tokens] * 2 for p in many
    ]
    assert llm.generate([]) == llm.chat([]) == []


@pytest.mark.parametrize(
    ("bad", "cause"),
    [("word " * 3000, "maximum context"), ([10**7], "outside"), (None, "text or"), ("", "prompt")],
    ids=["long", "id", "none", "empty"],
)
def test_a_bad_prompt_is_named_before_any_work_is_done(llm, bad, cause):
    admitted = llm._local.stages.replica.loop.stats().admitted
    with pytest.raises(RequestError, match=f"^prompt 40: .*{cause}"):
        llm.generate([*["Hi"] * 40, bad])
    assert llm._local.stages.replica.loop.stats().admitted == admitted


def test_bad_settings_and_a_closed_model_raise_ordinary_errors(wide, llm):
    with pytest.raises(StartupError, match="max_model_len"):
        LLM(wide, max_modl_len=5)
    with pytest.raises(StartupError, match="needs a server"):
        LLM(wide, tensor_parallel_size=2)
    with pytest.raises(RequestError, match="temperature"):
        llm.generate("Hi", SamplingParams(temperature=-1))
    threads = {*threading.enumerate()}
    with LLM(wide, num_blocks=8) as closed:
        pass
    assert not {each.name for each in {*threading.enumerate()} - threads} & {"octavo", "engine"}
    with pytest.raises(RequestError, match="closed"):
        closed.generate("Hi")


def test_ctrl_c_stops_it_and_leaves_it_usable(llm):
    expected, loop = answer(llm), llm._local.stages.replica.loop
    interrupt = threading.Thread(
        target=lambda: eventually(lambda: not loop.idle) and _thread.interrupt_main()
    )
    interrupt.start()
    admitted = loop.stats().admitted
    with pytest.raises(KeyboardInterrupt):
        llm.generate(["Hi"] * 500, SamplingParams(max_tokens=400, ignore_eos=True))
    eventually(lambda: loop.idle and not loop.stats().used_blocks)
    assert loop.stats().admitted - admitted < 100 and answer(llm) == expected


def test_more_adapters_than_fit_take_turns(llm, wide, tmp_path):
    a, b = (LoRARequest(f"{i}", i, str(save_lora(wide, tmp_path / f"{i}", i))) for i in (1, 2))
    with LLM(wide, num_blocks=64, max_loras=1, lora_modules={"1": a.lora_path}) as fresh:
        expected = answer(fresh, lora_request="1")
    mixed = llm.generate([PROMPT] * 4, SEEDED, lora_request=[a, None, b, a])
    found = [(each.outputs, each.system_fingerprint) for each in mixed]
    assert found == [expected, answer(llm), answer(llm, lora_request=b), expected]
    assert len({outputs[0].text for outputs, _ in found}) == 3
    with pytest.raises(RequestError, match="not a folder"):
        answer(llm, lora_request=LoRARequest("absent", 3, str(tmp_path / "absent")))


def test_new_weights_come_from_a_folder_or_a_trainer_and_survive_sleep(wide, tmp_path):
    new = save_trained(wide, tmp_path / "new")
    trainer = transformers.AutoModelForCausalLM.from_pretrained(new)
    with LLM(wide, num_blocks=64) as llm, LLM(new, num_blocks=64) as fresh:
        old, expected = answer(llm), answer(fresh)
        marked = llm.update_weights(trainer.named_parameters())
        trainer.model.norm.weight.data.fill_(torch.nan)
        with pytest.raises(RequestError, match=r"model\.norm\.weight holds NaN"):
            llm.update_weights(trainer.state_dict())
        assert answer(llm) == (expected[0], marked) and expected[0] != old[0]
        llm.sleep()
        with pytest.raises(RequestError, match="wake_up"):
            answer(llm)
        llm.wake_up()
        assert answer(llm) == (expected[0], marked)
        assert llm.update_weights(wide) == old[1] and answer(llm) == old


def test_ten_thousand_sampled_logprobs_are_rescored_to_the_bit(wide):
    """A bias would count in the scores, so a low `top_k` makes the repeats that n-grams guess."""
    rng = random.Random(0)
    prompts = [rng.choices(range(300, 340), k=rng.randrange(5, 60)) for _ in range(50)]
    with LLM(wide, num_blocks=96, seed=0) as llm:
        params = SamplingParams(
            max_tokens=200, logprobs=1, ignore_eos=True, top_k=2, temperature=0.3
        )
        samples = llm.generate(prompts, params)
        engine = llm._local.stages.replica.engine
        assert engine.scheduler.preemptions and engine.draft_tokens > engine.accepted_tokens > 0
        whole = [each.prompt_token_ids + each.outputs[0].token_ids for each in samples]
        scored = llm.generate(whole, SamplingParams(max_tokens=0, prompt_logprobs=1))
    sampled = [at for each in samples for at in each.outputs[0].logprobs]
    assert len(sampled) == 10_000
    assert sampled == [at for each in scored for at in each.prompt_logprobs[-200:]]


def test_a_chat_takes_an_image_as_a_pillow_object_or_as_a_url(tmp_path):
    save_vision_model(tmp_path, "idefics3")
    first, second = draw(1), draw(2)
    chats = [[about(first)]]
    for image in first, second:
        chats.append([copy.deepcopy(chats[0][0])])
        parts = chats[-1][0]["content"]
        parts[:] = [p if "text" in p else {"type": "image_pil", "image_pil": image} for p in parts]
    with LLM(tmp_path, num_blocks=128) as llm:
        by_url, same, other = (each.outputs for each in llm.chat(chats, SEEDED))
        assert by_url == same != other
        with pytest.raises(RequestError, match="language_model_only"):
            llm.update_weights(tmp_path)


@pytest.mark.parametrize("interrupted", ["sleep", "wake_up", "update_weights"])
def test_a_change_that_ctrl_c_interrupts_is_completed(wide, tmp_path, monkeypatch, interrupted):
    new, change = save_trained(wide, tmp_path / "new"), LocalModel.run_to_end

    def with_ctrl_c(local, work):
        with mock.patch.object(local_model, "_wait", side_effect=KeyboardInterrupt):
            change(local, work)

    with LLM(wide, num_blocks=64, enable_sleep_mode=True) as llm, LLM(new, num_blocks=64) as fresh:
        for name, *arguments in [("update_weights", new), ("sleep",), ("wake_up",)]:
            with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
                if name == interrupted:
                    patch.setattr(LocalModel, "run_to_end", with_ctrl_c)
                getattr(llm, name)(*arguments)
                assert name != interrupted
        assert answer(llm) == answer(fresh)
        engine = weakref.ref(llm._local.stages.replica.engine)
        llm.sleep()
        assert engine() is None


def test_the_callers_tokenizer_is_its_own(llm):
    llm.get_tokenizer()("a b c d", truncation=True, max_length=2)
    assert len(llm.generate("a b c d")[0].prompt_token_ids) == 4
