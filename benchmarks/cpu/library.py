"""Measures the Python API: its speed, its memory under Ray Data, and its use for training.

python -m benchmarks.cpu.library [speed] [memory] [rescoring] [training]
"""

import json
import random
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

from benchmarks.common import random_model
from benchmarks.common.arguments import run_parts
from benchmarks.common.libraries import drive_engine
from benchmarks.common.workloads import Prompts
from octavo import LLM, LLMPredictor, SamplingParams
from octavo.cli.bench.workloads import TEMPERATURE, TOP_P, WORKLOADS, random_text
from octavo.engine.config import EngineConfig
from octavo.engine.startup.build import load_engine
from octavo.models.loader.source import DEFAULT_MODEL, ModelSource

_ROUNDS, _ROW_COUNTS = 4, (1_000, 10_000)
_EXAMPLE = Path(__file__).parents[2] / "examples/policy_gradient.py"


def speed() -> None:
    """Both run 16 sequences at once, on the same lengths, and take turns at going first."""
    chat, rng = WORKLOADS["chat"], random.Random(0)
    source = ModelSource(DEFAULT_MODEL)
    engine = load_engine(EngineConfig(source, max_num_seqs=chat.streams, disable_speculation=True))
    llm = LLM(DEFAULT_MODEL, max_num_seqs=chat.streams, disable_speculation=True)
    prompts, ratios = Prompts(llm.get_tokenizer().backend_tokenizer), []
    for turn in range(_ROUNDS):
        load, rates = prompts.sample_load(chat, rng), {}
        params = [
            SamplingParams(
                max_tokens=each.max_tokens, temperature=TEMPERATURE, top_p=TOP_P, ignore_eos=True
            )
            for each in load.requests
        ]
        for name in ("LLM", "engine")[:: -1 if turn % 2 else 1]:
            if name == "engine":
                rates[name] = drive_engine(engine, [load])[0].tokens_per_second
                continue
            began = time.perf_counter()
            outputs = llm.generate([each.text for each in load.requests], params, use_tqdm=False)
            tokens = sum(len(each.outputs[0].token_ids) for each in outputs)
            rates[name] = tokens / (time.perf_counter() - began)
        ratios.append(rates["LLM"] / rates["engine"])
        print(f"LLM.generate {rates['LLM']:.0f} tokens/s, the bare engine {rates['engine']:.0f}")
    print(f"LLM.generate has {statistics.median(ratios):.1%} of the bare engine's speed")


def memory() -> None:
    """A small random model answers rows from files, on two workers with a fixed KV cache."""
    import ray

    with tempfile.TemporaryDirectory() as model:
        sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
        heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
        random_model.save(model, random_model.SHAPES["SmolLM2-135M"] | sizes | heads)
        for count in _ROW_COUNTS:
            ray.init("local", num_cpus=3, include_dashboard=False, log_to_driver=False)
            with tempfile.TemporaryDirectory() as folder:
                rng = random.Random(0)
                for part in range(count // 100):
                    rows = (json.dumps({"prompt": random_text(100, rng)}) for _ in range(100))
                    Path(folder, f"{part}.jsonl").write_text("\n".join(rows))
                answers = ray.data.read_json(folder, lines=True).map_batches(
                    LLMPredictor,
                    fn_constructor_args=[model, SamplingParams(max_tokens=16)],
                    fn_constructor_kwargs={"num_blocks": 2048},
                    compute=ray.data.ActorPoolStrategy(size=2),
                    batch_size=50,
                    max_concurrency=4,
                )
                peaks, done = {"a worker": 0, "all processes": 0}, threading.Event()
                watcher = threading.Thread(target=_watch_memory, args=[peaks, done])
                watcher.start()
                answered = sum(row["error"] is None for row in answers.iter_rows())
                done.set()
                watcher.join()
            ray.shutdown()
            found = ", ".join(f"{name} {size >> 20} MiB" for name, size in peaks.items())
            print(f"{answered} of {count} rows answered; peak resident memory: {found}")


def _watch_memory(peaks: dict[str, int], done: threading.Event) -> None:
    while not done.wait(0.5):
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        try:
            sizes = [(each.memory_info().rss, "".join(each.cmdline())) for each in family]
        except psutil.Error:
            continue
        workers = (size for size, title in sizes if "LLMPredictor" in title)
        peaks["a worker"] = max([peaks["a worker"], *workers])
        peaks["all processes"] = max(peaks["all processes"], sum(size for size, _ in sizes))


def rescoring() -> None:
    """The KV cache is too small for the batch, and the prompts invite repeats for n-grams."""
    llm = LLM(DEFAULT_MODEL, num_blocks=160, seed=0)
    prompts = [f"Count from {start}: {start}, {start + 1}," for start in range(50)]
    params = SamplingParams(max_tokens=200, temperature=0.6, ignore_eos=True, logprobs=0)
    samples = llm.generate(prompts, params, use_tqdm=False)
    engine = llm._local.stages.replica.engine
    print(f"{engine.scheduler.preemptions} preemptions, {engine.accepted_tokens} drafts accepted")
    whole = [each.prompt_token_ids + each.outputs[0].token_ids for each in samples]
    scored = llm.generate(whole, SamplingParams(max_tokens=0, prompt_logprobs=0), use_tqdm=False)
    sampled = [at for each in samples for at in each.outputs[0].logprobs or ()]
    again = [at for each in scored for at in (each.prompt_logprobs or [])[-200:]]
    equal = sum(first == second for first, second in zip(sampled, again, strict=True))
    print(f"{equal} of {len(sampled)} logprobs are equal to the bit")


def training() -> None:
    """Runs the example, and compares its updates with a new process that loads the model."""
    print(report := subprocess.check_output([sys.executable, _EXAMPLE], text=True), end="")
    update = statistics.median(map(float, re.findall(r"update in (\S+) s", report)))
    script = f"from octavo import LLM; LLM({DEFAULT_MODEL!r}, node_cache_gib=0); print()"
    restarts = []
    for _ in range(3):
        began = time.perf_counter()
        with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as process:
            assert process.stdout and process.stdout.readline()
            restarts.append(time.perf_counter() - began)
    restart = statistics.median(restarts)
    print(f"an update takes {update:.2f} s, {update / restart:.0%} of a restart's {restart:.1f} s")


if __name__ == "__main__":
    parts = {"speed": speed, "memory": memory, "rescoring": rescoring, "training": training}
    run_parts(__doc__, parts)
