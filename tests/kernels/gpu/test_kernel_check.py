"""A Triton kernel that fails its check at start ends the start."""

import pytest

from octavo.errors import StartupError
from tests.support.engines import load, save_tiny
from tests.support.gpu import DEVICE

pytestmark = pytest.mark.gpu
SETTINGS = {"device": DEVICE, "threads": 1, "max_model_len": 4, "max_num_batched_tokens": 4}


def with_wrong_eps(launch):
    launch.arguments = *launch.arguments[:-1], 1.0


def with_no_such_argument(launch):
    launch.arguments = *launch.arguments, *[0] * 9


def break_kernel(monkeypatch, module, op, spoil):
    from octavo_kernels.gpu.ops import TritonOps, as_op

    sound = getattr(module, op)

    def launcher(bucket, *arguments):
        launches = sound(bucket, *arguments)
        spoil(launches[0])
        return launches

    launcher.__name__ = op
    monkeypatch.setattr(TritonOps, op, as_op(launcher))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [(with_wrong_eps, "away from the reference"), (with_no_such_argument, "TypeError")],
)
def test_a_kernel_that_fails_its_check_ends_the_start(tmp_path, monkeypatch, spoil, cause):
    from octavo_kernels.gpu import rowwise

    break_kernel(monkeypatch, rowwise, "rms_norm", spoil)
    save_tiny(tmp_path, num_hidden_layers=1)
    line = f"^the Triton kernel for rms_norm failed .*{cause}.*OCTAVO_KERNELS=reference.*$"
    with pytest.raises(StartupError, match=line):
        load(tmp_path, kernels="triton-bf16", **SETTINGS)
    monkeypatch.setenv("OCTAVO_KERNELS", "reference")
    assert load(tmp_path, **SETTINGS).runtime.kernels == "reference"


def test_the_transformers_back_end_does_not_work_around_a_failed_kernel(tmp_path, monkeypatch):
    """Attention first runs in a probe whose other errors only turn paged attention off."""
    from octavo.models.backends.transformers.layers import LayerReplacer
    from octavo_kernels.gpu import attention

    monkeypatch.setattr(
        LayerReplacer, "replace_embeddings", lambda *_: None
    )  # slow under the interpreter
    break_kernel(monkeypatch, attention, "attention", with_no_such_argument)
    save_tiny(tmp_path, num_hidden_layers=1)
    settings = SETTINGS | {"backend": "transformers", "quantization": "none"}
    with pytest.raises(StartupError, match=r"^the Triton kernel for attention .*OCTAVO_KERNELS"):
        load(tmp_path, kernels="triton-bf16", **settings)
