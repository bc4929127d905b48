"""Reads an engine's logits at every position of a text, to compare them with a reference."""

import math
from array import array

import torch
from torch import Tensor

from octavo.engine.core import Engine
from octavo.engine.sampling_params import SamplingParams
from octavo.engine.sequence import Sequence
from octavo.engine.step import Chunk
from octavo.engine.types import Request


def logits_at_each_position(engine: Engine, ids: list[int]) -> Tensor:
    """Runs `ids` through the engine's model runner, and returns logits of shape (tokens, vocab).

    The engine must be idle and its prefix cache empty, since this overwrites the first KV blocks.
    """
    limits = engine.scheduler.limits
    whole = Sequence(Request("text", ids, SamplingParams(max_tokens=1)))
    whole.blocks = array("i", range(math.ceil(len(ids) / limits.block_size)))
    parts = []
    for start in range(0, len(ids), limits.max_sequences):
        positions, whole.computed = range(start, min(start + limits.max_sequences, len(ids))), start
        engine.runner.forward([Chunk(whole, len(positions), False, positions)])
        parts.append(engine.runner.logits.live.to("cpu", copy=True))
    return torch.cat(parts)
