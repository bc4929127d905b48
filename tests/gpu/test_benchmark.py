"""The GPU benchmark runs from end to end, on shapes so small that its figures mean nothing."""

import pytest

import octavo_kernels
from octavo.models.config import parse_config
from tests.gpu.support import DEVICE, NAMES

pytest.importorskip("triton")
from benchmarks import gpu
from benchmarks.gpu_kernels import measure_limits
from benchmarks.gpu_steps import decode_bytes

SMALL = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "head_dim": 16}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 8}
SMALL |= {
    "num_hidden_layers": 1,
    "num_experts": 3,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
}
PLAN = gpu.Plan(DEVICE, batches=(1, 2), context=2, prompt=4, step_tokens=4, steps=1, cold_bytes=1)


def test_every_row_is_reported(capsys):
    ops, raw = octavo_kernels.create(DEVICE, 1, NAMES[0]), gpu.SHAPES["Qwen3-30B-A3B"] | SMALL
    limits = measure_limits(ops, 32)
    gpu.report_kernels(ops, raw, PLAN, limits)
    gpu.report_kernels(ops, gpu.SHAPES["Llama-3.1-8B"] | SMALL, PLAN, limits)
    gpu.report_steps(ops.name, raw, PLAN, limits)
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
    llama, qwen = map(parse_config, gpu.SHAPES.values())
    assert [round(each.parameters / 1e9, 1) for each in (llama, qwen)] == [8.0, 30.5]
    embedding = qwen.vocab_size * qwen.hidden_size
    assert round((decode_bytes(qwen, 1, 0) + embedding) / 1e9, 1) == 3.3  # its active parameters
