"""These tests run on a GPU where there is one, and under Triton's interpreter elsewhere."""

import pytest
import torch

import octavo_kernels
from tests.gpu.support import DEVICE, NAMES, ON_GPU


@pytest.fixture(scope="session", autouse=True)
def triton():
    pytest.importorskip("triton")
    if not ON_GPU:
        from tests.gpu.interpreter import repair

        repair()


@pytest.fixture(params=NAMES)
def ops(request):
    torch.manual_seed(0)
    return octavo_kernels.create(DEVICE, 1, request.param)
