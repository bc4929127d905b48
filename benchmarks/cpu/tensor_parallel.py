"""Compares tensor parallelism with a single rank: logits, weight memory and decode speed.

python -m benchmarks.cpu.tensor_parallel [--ranks 2]
"""

import itertools
import time
from dataclasses import replace
from typing import cast
from unittest import mock

from tokenizers import Tokenizer
from torch import Tensor

from benchmarks.common.arguments import make_parser
from octavo.config.settings import Settings
from octavo.engine.core import Engine
from octavo.engine.distributed.collectives import TensorParallelGroup
from octavo.engine.runner.model_runner import ModelRunner
from octavo.engine.sampling_params import SamplingParams
from octavo.engine.startup.build import load_engine
from octavo.engine.types import Request
from tests.support.logits import logits_at_each_position
from tests.support.tensor_parallel import divergence, tensor_parallel_engine, weight_bytes


def _decoding_speed(engine: Engine, streams: int, tokens: int = 100) -> float:
    for index in range(streams):
        engine.add(Request(str(index), [index], SamplingParams(tokens)))
    start = time.perf_counter()
    while engine.busy:
        engine.step()
    return streams * tokens / (time.perf_counter() - start)


def main() -> None:
    from pydoc_data.topics import topics

    parser = make_parser(__doc__)
    parser.add_argument("--model", default=Settings().model)
    parser.add_argument("--ranks", type=int, default=2)
    options = parser.parse_args()
    config = Settings(model=options.model, device="cpu", threads=1, num_blocks=512).engine_config()
    tokenizer = Tokenizer.from_file(str(config.source.folder() / "tokenizer.json"))
    ids, alone = tokenizer.encode(topics["specialnames"]).ids[:1000], load_engine(config)
    expected = logits_at_each_position(alone, ids)
    config = replace(config, tensor_parallel_size=options.ranks)
    shares = ", ".join(f"{size / alone.runtime.weight_bytes:.1%}" for size in weight_bytes(config))
    print(f"the ranks hold {shares} of the weights")
    with tensor_parallel_engine(config) as engine:
        print(f"KL {divergence(logits_at_each_position(engine, ids), expected):.1e}")
        for streams in (1, 16):
            one, many = (_decoding_speed(each, streams) for each in (alone, engine))
            print(f"{streams:2} stream(s): {one:.0f} tokens/s on one rank, {many:.0f} on all")

    # A control: skipping one all-reduce must show in the KL divergence.
    layers = len(cast(ModelRunner, alone.runner).caches)
    calls, all_reduce = itertools.cycle(range(2 * layers + 1)), TensorParallelGroup.all_reduce

    def skipping_one(ranks: TensorParallelGroup, rows: Tensor) -> None:
        all_reduce(ranks, rows.clone() if next(calls) == layers else rows)

    with (
        mock.patch.object(TensorParallelGroup, "all_reduce", skipping_one),
        tensor_parallel_engine(config) as engine,
    ):
        found = logits_at_each_position(engine, ids)
    print(f"KL {divergence(found, expected):.1e} without the middle all-reduce")


if __name__ == "__main__":
    main()
