"""The casts and dots that the other tests rely on are right, in the interpreter or on a GPU."""

import pytest
import torch

from octavo_kernels.ops import FP8
from tests.support.gpu import DEVICE, NAMES, ON_GPU

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
blocks = pytest.importorskip("octavo_kernels.gpu.primitives")

pytestmark = pytest.mark.gpu
BYTES = [torch.uint8, FP8] if "triton-fp8" in NAMES else [torch.uint8]


@triton.jit
def cast(out, x, steps):
    for step in range(steps):
        at = step * 256 + tl.arange(0, 256)
        tl.store(out + at, blocks.narrow(blocks.widen(tl.load(x + at)), out.dtype.element_ty))


@triton.jit
def multiply(out, a, b, ROWS: tl.constexpr):
    left = tl.arange(0, ROWS)[:, None] * 64 + tl.arange(0, 64)[None, :]
    right = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    tl.store(out + left, tl.dot(tl.load(a + left), tl.load(b + right)))


def converted(x, dtype):
    out = torch.empty(len(x), dtype=dtype, device=DEVICE)
    cast[(1,)](out, x.to(DEVICE), len(x) // 256)
    return out.cpu()


@pytest.mark.parametrize("dtype", BYTES)
def test_every_bfloat16_rounds_to_fp8_as_in_torch_and_saturates(dtype):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16).float()
    x = x.nan_to_num().where(x.abs() > 1e-30, 0)
    expected = x.clamp(-448, 448).to(FP8)
    assert torch.equal(converted(x, dtype).view(torch.uint8), expected.view(torch.uint8))


@pytest.mark.parametrize("dtype", BYTES)
def test_every_fp8_value_widens_exactly(dtype):
    codes = torch.arange(256, dtype=torch.uint8)
    finite = codes & 127 != 127
    found = converted(codes.view(dtype), torch.float32)
    assert torch.equal(found[finite], codes.view(FP8).float()[finite])


def test_float32_rounds_to_the_nearest_bfloat16():
    x = torch.randn(4096, generator=torch.Generator().manual_seed(0))
    assert torch.equal(converted(x, torch.bfloat16), x.bfloat16())


def test_a_bfloat16_dot_is_right_and_ignores_its_tile():
    torch.manual_seed(0)
    a, b = torch.randn(2, 64, 64, device=DEVICE).bfloat16()
    short, tall = torch.empty(2, 64, 64, device=DEVICE)
    multiply[(1,)](short, a[16:], b, 16)
    multiply[(1,)](tall, a, b, 64)
    torch.testing.assert_close(tall, a.float() @ b.float(), atol=1e-3, rtol=0)
    assert ON_GPU or torch.equal(short[:16], tall[16:32])  # on a GPU these are two instructions
