"""The request log's file, when its disk is full or stalls."""

import logging
import os
from pathlib import Path

import pytest

from octavo.observability.request_log import RequestLogFile
from tests.support.engines import eventually
from tests.support.live_server import fetch
from tests.support.observability import Metrics
from tests.support.server import serving


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs Linux's /dev/full")
def test_a_full_disk_is_logged_once_and_counted(wide, tmp_path, monkeypatch, caplog):
    for name in ("handlers", "propagate"):  # so that they are put back
        logger = logging.getLogger("octavo.requests")
        monkeypatch.setattr(logger, name, getattr(logger, name))
    (path := tmp_path / "log").symlink_to("/dev/full")
    with serving(wide, request_log=str(path)) as rig:
        for _ in range(3):
            assert fetch(f"{rig.url}/tokenize", {"prompt": "a"})[0] == 200
        eventually(lambda: Metrics(rig.url)("octavo_request_log_lost_lines_total") == 3, 10)
        assert caplog.text.count("No space left") == 1
        path.unlink()
        fetch(f"{rig.url}/tokenize", {"prompt": "a"})
        eventually(lambda: path.exists() and path.read_text().count("\n") == 1, 10)


def test_a_stalled_file_blocks_no_caller(tmp_path):
    lost, path = [], tmp_path / "log"
    handler = RequestLogFile(str(path), lost.append)
    path.unlink()
    os.mkfifo(path)  # opening it waits for a reader
    for _ in range(10_100):
        handler.emit(logging.makeLogRecord({"msg": "line"}))
    assert sum(lost) in (99, 100)
