"""`LLMPredictor`, by itself and under Ray Data."""

import asyncio
import functools
import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pyarrow
import pytest

from octavo import LLM, LLMPredictor, RequestError, SamplingParams
from tests.support.live_server import FRUGAL, Process
from tests.support.server import serving

PROMPTS = [f"Story number {index}:" for index in range(100)]
JOB = """
import json, os, sys
from pathlib import Path
import ray
from octavo import LLMPredictor, SamplingParams

model, folder = sys.argv[1], Path(sys.argv[2])

class Mortal(LLMPredictor):
    async def __call__(self, batch):
        answered = await super().__call__(batch)
        (folder / f"worker-{os.getpid()}").touch()
        if 50 in batch["id"] and not (folder / "killed").exists():
            (folder / "killed").touch()
            os.kill(os.getpid(), 9)
        return answered

ray.init("local", num_cpus=3, include_dashboard=False, object_store_memory=200 << 20)
rows = ray.data.from_items(json.loads((folder / "rows.json").read_text()), override_num_blocks=20)
answers = rows.map_batches(
    Mortal,
    fn_constructor_args=[model, SamplingParams(max_tokens=24)],
    fn_constructor_kwargs={"num_blocks": 256},
    batch_size=5,
    compute=ray.data.ActorPoolStrategy(size=2),
    max_concurrency=2,
)
(folder / "answers.json").write_text(json.dumps(answers.take_all()))
"""


def test_the_library_the_server_and_two_workers_agree_though_one_is_killed(wide, tmp_path):
    rows = [{"id": i, "prompt": p, "sampling_params": {"seed": i}} for i, p in enumerate(PROMPTS)]
    rows.append({"id": 100, "prompt": "word " * 3000, "sampling_params": {"seed": 0}})
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    with Process(sys.executable, "-c", JOB, wide, tmp_path, env=FRUGAL) as job:
        with LLM(wide, num_blocks=256) as llm:
            params = [SamplingParams(max_tokens=24, seed=seed) for seed in range(100)]
            expected = [each.outputs[0].text for each in llm.generate(PROMPTS, params)]
        with serving(wide) as server, ThreadPoolExecutor(16) as pool:
            create = functools.partial(server.openai.completions.create, model="", max_tokens=24)
            served = pool.map(lambda seed: create(prompt=PROMPTS[seed], seed=seed), range(100))
            assert [each.choices[0].text for each in served] == expected
        assert job.popen.wait(300) == 0
    *found, bad = sorted(json.loads((tmp_path / "answers.json").read_text()), key=lambda r: r["id"])
    assert [(row["id"], row["generated_text"], row["error"]) for row in found] == [
        (index, text, None) for index, text in enumerate(expected)
    ]
    assert "maximum context length" in bad["error"] and bad["generated_text"] is None
    assert (tmp_path / "killed").exists() and len([*tmp_path.glob("worker-*")]) >= 2


def test_each_bad_row_gets_its_own_error_and_batches_share_the_engine(wide):
    predictor = LLMPredictor(str(wide), SamplingParams(seed=1, logprobs=0), num_blocks=256)
    chat = [{"role": "user", "content": "Hi"}]
    rows = [
        {"prompt": None, "messages": json.dumps(chat), "sampling_params": '{"max_tokens": 3}'},
        {"prompt": "Hi", "messages": "", "sampling_params": None},
        {"prompt": None, "messages": None},
        {"messages": "[{"},
        {"messages": '[{"role": "nobody"}]'},
        {"prompt": "Hi", "sampling_params": '{"temperature": -1}'},
        {"prompt": "Hi", "sampling_params": "[1]"},
        {"prompt": "Hi", "sampling_params": '{"echo": true}'},
    ]
    long = {"messages": [chat], "sampling_params": [{"max_tokens": 1500, "ignore_eos": True}]}

    async def main():
        slow = asyncio.create_task(predictor(long))
        await asyncio.sleep(0.01)
        return await predictor(pyarrow.Table.from_pylist(rows)), slow.done(), await slow

    table, had_ended, last = asyncio.run(main())
    found, causes = (
        table.to_pylist(),
        ["either", "not JSON", "role", "temperature", "an object", "echo"],
    )
    assert [len(row["logprobs"]) for row in found[:2]] == [3, 16] and not had_ended
    assert last["generated_tokens"][0].as_py()[:3] == found[0]["generated_tokens"]
    assert all(cause in row["error"] for cause, row in zip(causes, found[2:], strict=True))
    with pytest.raises(RequestError, match="no column prompt or messages"):
        asyncio.run(predictor({"text": ["Hi"]}))
