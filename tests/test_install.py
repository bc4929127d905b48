"""octavo, installed outside the checkout. Only its dependencies come from this environment."""

import subprocess
import sys
import sysconfig
import venv

import pytest

from tests.deployments.live import Process, check_chats_and_streams, free_port
from tests.support import KERNELS, ROOT


def install(folder, source, env=None):
    venv.create(folder / "venv")
    python = folder / "venv/bin/python"
    (packages,) = (folder / "venv/lib").glob("python*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    options = ["--no-deps", "--no-build-isolation", "--ignore-installed", "--no-cache-dir"]
    with Process(python, "-m", "pip", "install", *options, source, env=env, cwd=folder) as pip:
        assert pip.popen.wait() == 0
    script = "import octavo, deployments; print(octavo.__file__, deployments.__file__)"
    paths = subprocess.check_output([python, "-c", script], cwd=folder, text=True).split()
    assert all(path.startswith(str(packages)) for path in paths)


def serves(folder):
    port = free_port()
    flags = "--port", port, "--warmup-batches", 1
    with Process(folder / "venv/bin/octavo", "serve", *flags, cwd=folder) as server:
        server.wait_for("octavo is ready")
        check_chats_and_streams(f"http://127.0.0.1:{port}")
        return server.output


def test_a_wheel_built_from_the_source_archive_serves(smol, tmp_path):
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", "-o", tmp_path, ROOT], check=True
    )
    (wheel,) = tmp_path.glob("*.whl")
    install(tmp_path, wheel)
    assert f"{KERNELS[0]} kernels" in serves(tmp_path)


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_a_git_url_installs_with_no_compiler_and_says_so(smol, tmp_path):
    install(tmp_path, f"git+{ROOT.as_uri()}", {"CXX": "/bin/false", "CC": "/bin/false"})
    assert "slow reference ops" in serves(tmp_path)
