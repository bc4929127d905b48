"""Stage 6: the GPU tests, side by side, and then those that need the card to themselves."""

import os

import pytest

from benchmarks.gpu.plan import Plan
from benchmarks.gpu.results import Results
from benchmarks.gpu.suite import ROOT
from octavo import machine

_FOLDER = ROOT / "tests/kernels/gpu"
_ALONE = _FOLDER / "test_memory.py"
_MAX_WORKERS = 16  # each has a CUDA context of its own


class _Recorder:
    """A pytest plugin that saves each outcome as it comes."""

    def __init__(self, results: Results) -> None:
        self._results, self._counts = results, {"passed": 0, "failed": 0, "skipped": 0}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self._counts[report.outcome] += 1
            self._results.update(tests=self._counts)
        if report.failed:
            print(report.longreprtext, flush=True)  # now, in case the deadline comes first
            crash = getattr(report.longrepr, "reprcrash", None)
            self._results.check(report.nodeid, False, crash.message if crash else "")


def run(plan: Plan, results: Results) -> None:
    files = [str(file) for file in sorted(_FOLDER.glob("test_*.py")) if file != _ALONE]
    workers, recorder = min(machine.usable_cores(), _MAX_WORKERS), _Recorder(results)
    # On a card, most time goes into compiling, which spreads best test by test.
    spread = "loadfile" if plan.rehearsal else "worksteal"
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # whatever else is installed stays out
    options = ["-q", "--tb=short", "-m", "gpu", "--rootdir", str(ROOT)]
    options += ["-p", "xdist.plugin", "-p", "no:cacheprovider"]
    runs = [(workers, files), (1, [str(_ALONE)])]
    if plan.tests:
        runs = [(min(workers, len(plan.tests)), list(plan.tests))]
    for count, paths in runs:
        status = pytest.main([*options, "-n", str(count), "--dist", spread, *paths], [recorder])
        if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
            results.check("pytest", False, f"it ended with {status!r}")
