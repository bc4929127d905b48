"""The GPU benchmark runs from end to end, on shapes so small that its figures mean nothing."""

import pytest

import octavo_kernels
from octavo.models.config import parse_config
from tests.support.gpu import DEVICE, NAMES

pytest.importorskip("triton")
from benchmarks.gpu import suite
from benchmarks.gpu.kernels import measure_limits
from benchmarks.gpu.steps import decode_bytes

SMALL = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "head_dim": 16}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 8}
SMALL |= {
    "num_hidden_layers": 1,
    "num_experts": 3,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
}
PLAN = suite.Plan(DEVICE, batches=(1, 2), context=2, prompt=4, step_tokens=4, steps=1, cold_bytes=1)


def test_every_row_is_reported(capsys):
    ops, raw = octavo_kernels.create(DEVICE, 1, NAMES[0]), suite.SHAPES["Qwen3-30B-A3B"] | SMALL
    limits = measure_limits(ops, 32)
    suite.report_kernels(ops, raw, PLAN, limits)
    suite.report_kernels(ops, suite.SHAPES["Llama-3.1-8B"] | SMALL, PLAN, limits)
    suite.report_steps(ops.name, raw, PLAN, limits)
    printed = capsys.readouterr().out
    for row in (
        "down",
        "experts",
        "attention",
        "norm",
        "rotary",
        "sample",
        "decode, batch 2",
        "prefill",
    ):
        assert f"\n| {row}" in printed


def test_the_shapes_have_the_published_sizes():
    llama, qwen = map(parse_config, suite.SHAPES.values())
    assert [round(each.parameters / 1e9, 1) for each in (llama, qwen)] == [8.0, 30.5]
    embedding = qwen.vocab_size * qwen.hidden_size
    assert round((decode_bytes(qwen, 1, 0) + embedding) / 1e9, 1) == 3.3  # its active parameters
