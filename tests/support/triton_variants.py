"""Compiles, with no GPU, the variants that the launchers choose for one card, and reports each.

python -m tests.support.triton_variants SM [--covering]    (without TRITON_INTERPRET)

Each goes through Triton's own launcher, so it is specialised as on the card.
"""

import argparse
import itertools
import json
import re
import subprocess
import tempfile
import types

import torch
import triton
from triton.backends.compiler import GPUTarget

import octavo_kernels
from octavo_kernels.gpu.launch import GpuSpec
from octavo_kernels.gpu.ops import TritonOps
from octavo_kernels.ops import FP8, Batch, CacheShape, Gate, Precision, Sampling
from tests.kernels.gpu.test_gemm import FORMATS, matrix_of
from tests.kernels.gpu.test_mamba import layer_of

# An A100, an L4, an H100 and a B200.
GPUS = {
    80: GpuSpec(8, 108, 166912, 80 << 30),
    89: GpuSpec(8, 58, 101376, 24 << 30),
    90: GpuSpec(9, 132, 232448, 80 << 30),
    100: GpuSpec(10, 148, 232448, 180 << 30),
}
HEAD_DIMS = 64, 96, 128, 256
CAPPED_HEAD_DIMS = 128, 256  # Gemma 2's
MAMBA_SIZES = (48, 32, 128, 4), (48, 64, 256, 4), (48, 64, 128, 4)
TOKENS, WIDTH = 2048, 1280
# By head size, bytes of a cached value, whether the spans are spread over programs, which mostly
# takes more registers and shared memory, and whether scores are capped.
COVERING_ATTENTION = {
    (64, 2, True, False),
    (96, 1, True, False),
    (128, 2, True, False),
    (128, 1, False, False),
    (256, 2, True, True),
}


def every_call(ops):
    """Yields an op and its arguments for each way that models call the ops.

    Integer arguments are never specialised, so sizes matter only where they pick a tile.
    """
    count, index = torch.zeros(1, dtype=torch.int32), torch.zeros(TOKENS, dtype=torch.int32)
    floats, routing = torch.zeros(TOKENS), ops.routing(TOKENS, 2, 2)
    rows = {kind: ops.rows(TOKENS, WIDTH, count, kind) for kind in Precision}
    pairs = {kind: ops.rows(TOKENS, WIDTH, count, kind, 2) for kind in Precision}
    exact, narrow, operand = rows.values()
    for kind in FORMATS:
        weight = ops.weight([matrix_of(kind, WIDTH, WIDTH)])
        yield "embed", exact, weight, index, index
        yield "linear", narrow, operand, weight
        if kind != "int8":
            yield "linear", pairs[Precision.HALF], operand, weight, routing
    both, doubled = (
        matrix_of("bfloat16", WIDTH, WIDTH, 2),
        ops.rows(TOKENS, 2 * WIDTH, count, Precision.HALF),
    )
    yield "add_and_gate", narrow, narrow, narrow, Gate.NONE
    yield "rms_norm", narrow, narrow, None, floats, 1e-6
    for out in narrow, operand:
        for gate in Gate.SILU, Gate.GELU:
            yield "linear", out, out, ops.weight([both], None, gate)
            yield "add_and_gate", out, doubled, doubled, gate
        yield "rms_norm", out, exact, None, floats, 1e-6
        yield "rms_norm", out, exact, narrow, floats, 1e-6
    for each in rows.values():
        yield "gather", each, each, index
    for experts in 128, 256, 512:
        yield "moe_route", ops.routing(TOKENS, experts, 2), exact, True
    for shared, logits in (None, 2), (narrow, 2), (narrow, 3):
        yield (
            "moe_sum",
            narrow,
            pairs[Precision.HALF],
            routing,
            shared,
            ops.rows(TOKENS, logits, count),
        )
    for cap in 0, 30:
        yield "scale", exact, 2, cap
    yield "rope_cos_sin", exact, index, floats, 1.0
    yield "sample", index, exact, Sampling(floats, floats, index, index.long())
    batch = Batch(count, index, index, index, index[:256], index, 4096, index)
    for sizes in MAMBA_SIZES:
        layer = layer_of(ops, *sizes)
        yield "causal_conv1d", narrow, narrow, layer, floats, batch
        yield "selective_scan", exact, narrow, narrow, layer, floats, batch
    for head_dim, dtype in itertools.product(HEAD_DIMS, [torch.bfloat16, FP8]):
        (cache,) = ops.cache(CacheShape(1, 2, head_dim, 16, dtype), 1)
        qkv = ops.rows(TOKENS, 12 * head_dim, count, Precision.HALF)
        whole, partial = (ops.rows(TOKENS, n, count) for n in (head_dim, head_dim * 3 // 4))
        for angles, norms in itertools.product([None, whole], [None, (floats, floats)]):
            yield "rotary", qkv, angles, norms, 1e-6, cache, batch
        yield "rotary", qkv, partial, None, 1e-6, cache, batch
        caps = [0, 50] if head_dim in CAPPED_HEAD_DIMS else [0]
        for kind, cap in itertools.product([Precision.HALF, Precision.GEMM_INPUT], caps):
            out = ops.rows(TOKENS, 8 * head_dim, count, kind)
            yield "attention", out, qkv, cache, batch, 0, None, cap


def every_launch(sm):
    name = next(name for name, least in octavo_kernels.TRITON.items() if divmod(sm, 10) >= least)
    ops = TritonOps(name, torch.device("cpu"), gpu=GPUS[sm])
    calls, found = list(every_call(ops)), {}
    for power in range(TOKENS.bit_length()):
        launches = ops.calls_of(lambda: [getattr(ops, op)(*rest) for op, *rest in calls], 2**power)
        found |= {launch.variant: launch for launch in launches}
    return found.values()


def cases_of(launch):
    """Lists the cases that a launch covers among its kernel's variants."""
    name, constants = launch.kernel.fn.__name__, launch.constants
    given = dict(zip(launch.kernel.arg_names, launch.arguments, strict=False))
    if name == "_gemm":
        tile = constants["OUTPUTS"], constants["TOKENS"], given["x"].dtype
        return [(name, tile), (name, given["weights"].dtype, constants["SCALE_ROWS"])]
    if name == "_paged_attention":
        spread, capped = given["parts"] is not None, bool(constants["CAP"])
        case = constants["HEAD_DIM"], given["cache"].itemsize, spread, capped
        return [(name, case)] if case in COVERING_ATTENTION else []
    return [name]


def weight_of(launch):
    """Ranks a launch by its tile, its operands, and its one-byte operands, which take most code."""
    sizes = [each.itemsize for each in launch.arguments if isinstance(each, torch.Tensor)]
    tile = launch.constants.get("OUTPUTS", 0) * launch.constants.get("TOKENS", 0)
    return tile, len(sizes), sizes.count(1)


def covering(launches):
    """The heaviest launch of each case. Among equals the last wins, whose sizes are largest."""
    heaviest = {case: each for each in sorted(launches, key=weight_of) for case in cases_of(each)}
    return list(dict.fromkeys(heaviest.values()))


def target(sm):
    driver = types.SimpleNamespace(
        get_current_device=lambda: sm,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", sm, 32),
    )
    triton.runtime.driver.set_active(driver)


def compile_launch(launch):
    return launch.kernel.run(*launch.arguments, grid=launch.grid, warmup=True, **launch.constants)


def waiting_loads(ir):
    """The loads in a loop with a dot that Triton did not turn into copies ahead of their use."""
    loops = re.findall(r"^( +)(?:%\S+ = )?scf\.for (.*?)^\1}", ir, re.MULTILINE | re.DOTALL)
    dots = [body for _, body in loops if re.search(r"tt\.dot|_dot |tc_gen5_mma", body)]
    return sum(body.count("tt.load ") for body in dots) if dots else None


def report(launch):
    compiled = compile_launch(launch)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
        code = ""
        if "wgmma" in compiled.asm["ptx"]:
            code = subprocess.check_output(
                [triton.knobs.nvidia.nvdisasm.path, "--print-code", cubin.name], text=True
            )
    waits = code.count("WARPGROUP.DEPBAR")
    instructions = r"(?:wgmma\.mma_async|tcgen05\.mma|mma\.sync)[\w.:]*"
    return {
        "kernel": compiled.name,
        "types": [str(a.dtype) for a in launch.arguments if isinstance(a, torch.Tensor)],
        "constants": launch.constants,
        "registers": int(usage["REG"]),
        "spilled": int(usage["STACK"]) + int(usage["LOCAL"]),
        "shared": compiled.metadata.shared,
        "instructions": sorted(set(re.findall(instructions, compiled.asm["ptx"]))),
        # ptxas waits after every wgmma when it finds a sum read that Triton did not wait for.
        "serialized": waits >= code.count("GMMA.")
        and waits > compiled.asm["ptx"].count("wgmma.wait_group"),
        "waiting_loads": waiting_loads(compiled.asm["ttgir"]),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("sm", type=int, choices=GPUS)
    parser.add_argument("--covering", action="store_true", help="only the heaviest of each case")
    arguments = parser.parse_args()
    target(arguments.sm)
    launches = every_launch(arguments.sm)
    for each in covering(launches) if arguments.covering else launches:
        print(json.dumps(report(each)), flush=True)
