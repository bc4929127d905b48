"""These tests run on a GPU where there is one, and under Triton's interpreter elsewhere."""

import pytest
import torch

import octavo_kernels
from tests.support.gpu import DEVICE, NAMES, ON_GPU


@pytest.fixture(scope="session", autouse=True)
def triton():
    pytest.importorskip("triton")
    if not ON_GPU:
        from tests.support.triton_interpreter import repair, speed_up

        repair()
        speed_up()


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """The interpreter's tiles are too small to share, and each would wait for a busy core."""
    threads = torch.get_num_threads()
    torch.set_num_threads(threads if ON_GPU else 1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(params=NAMES)
def ops(request):
    torch.manual_seed(0)
    return octavo_kernels.create(DEVICE, 1, request.param)
