"""Measures the memory and the stalls caused by a huge conversation and by a stalled reader.

python -m benchmarks.server.limits [--model MODEL]
"""

import json
import random
import statistics
import tempfile
import time
import urllib.request
from pathlib import Path

import psutil
import transformers

from benchmarks.common.arguments import make_parser
from benchmarks.common.servers import OCTAVO, post, serving, stream_beside
from octavo.config.settings import Settings
from octavo.models.loader.source import ModelSource
from tests.support.replica_process import replica_process

_SIZES = 100_000, 300_000, 1_000_000
_MESSAGE = 500  # characters


def _peak_mib(process: psutil.Process) -> float:
    """Returns the peak resident memory since the last call. Linux only."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    Path(f"/proc/{process.pid}/clear_refs").write_text("5")
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def report_tokenize(model: str) -> None:
    """Reports the time, memory and stalls that tokenising ever larger conversations causes."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(ModelSource(model).folder())
    words = [tokenizer.decode([token]) for token in range(300, 20_000)]
    print("| bytes | tokens | ms | tokenizer, MiB | ingress, MiB | another stream's gap, ms |")
    with serving([*OCTAVO, model]) as (url, pid), stream_beside(url) as longest_gap:
        stages = [replica_process(pid, name) for name in ("Tokenizer", "Ingress")]
        post(f"{url}/tokenize", {"messages": [{"role": "user", "content": "Hello"}]})
        resting, conversations = [stage.memory_info().rss / 2**20 for stage in stages], []
        print(f"| 0 | | | | | {longest_gap():.0f} |")
        for size in _SIZES:
            text = "".join(random.choices(words, k=size))[:size]
            messages = [
                {"role": ("user", "assistant")[turn % 2], "content": text[at : at + _MESSAGE]}
                for turn, at in enumerate(range(0, size, _MESSAGE))
            ]
            list(map(_peak_mib, stages))
            longest_gap()
            times = []
            for _ in range(5):
                start = time.perf_counter()
                ids = post(f"{url}/tokenize", {"messages": messages})["tokens"]
                times.append(1e3 * (time.perf_counter() - start))
            growth = [_peak_mib(stage) - rest for stage, rest in zip(stages, resting, strict=True)]
            figures = size, len(ids), statistics.median(times), *growth, longest_gap()
            print("|", " | ".join(f"{figure:,.0f}" for figure in figures), "|")
            conversations.append((messages, ids))
    for messages, ids in conversations:
        if ids != tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids:
            raise RuntimeError("the ids are not those of transformers")


def report_stalled_reader(model: str) -> None:
    """Reports how much memory a client that stops reading costs, and whether it loses output.

    A small random model fills the buffers fast, and more so as each event repeats the text.
    """
    sampling = {"n": 16, "max_new_tokens": 4000, "ignore_eos": True}
    body = json.dumps({"text": "a", "sampling_params": sampling, "stream": True}).encode()
    with tempfile.TemporaryDirectory() as folder:
        tokenizer = transformers.AutoTokenizer.from_pretrained(ModelSource(model).folder())
        tokenizer.save_pretrained(folder)
        sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1}
        config = transformers.LlamaConfig(
            vocab_size=len(tokenizer), num_hidden_layers=1, max_position_embeddings=8192, **sizes
        )
        transformers.LlamaForCausalLM(config).save_pretrained(folder)
        with serving([*OCTAVO, folder]) as (url, pid):
            processes = psutil.Process(pid).children(recursive=True)
            front = [p for p in processes if "ProxyActor" in "".join(p.cmdline())]
            front.append(replica_process(pid, "Ingress"))
            resting = sum(process.memory_info().rss for process in front) / 2**20
            list(map(_peak_mib, front))
            with urllib.request.urlopen(f"{url}/generate", body) as response:
                while not _requests_served(url):
                    time.sleep(1)
                growth = sum(map(_peak_mib, front)) - resting
                stream = response.read()
    whole = stream.count(b'"type":"length"') == 16 and stream.endswith(b"[DONE]\n\n")
    print(f"64,000 tokens unread: the proxy and the ingress grew by {growth:.0f} MiB")
    print(f"read at last, the stream has {len(stream) / 2**20:.0f} MiB, and is whole: {whole}")


def _requests_served(url: str) -> int:
    with urllib.request.urlopen(f"{url}/health") as response:
        return int(json.load(response)["requests_served"])


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--model", default=Settings().model)
    model = parser.parse_args().model
    report_tokenize(model)
    report_stalled_reader(model)


if __name__ == "__main__":
    main()
