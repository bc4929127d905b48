"""Reading a recording, and the two ways to hand it out."""

import gzip
import json
import re
import urllib.request
from pathlib import Path

import pytest

from octavo.cli.replay import export
from octavo.cli.startup import listen
from octavo.errors import StartupError
from octavo.web.page import render
from octavo.web.recording import pack, read_events, schedule
from tests.support.engines import eventually
from tests.support.live_server import BIN, Process, fetch
from tests.support.waiting import free_port

RECORDING = Path(__file__).with_name("recording-v1.jsonl")


def test_a_recording_cut_anywhere_and_appended_to_loses_only_the_cut_line(tmp_path):
    lines = RECORDING.read_bytes().splitlines(keepends=True)
    header, first, file = lines[0], json.loads(lines[1]), tmp_path / "cut.jsonl"
    assert list(read_events(RECORDING)) == [
        event for event in map(json.loads, lines) if "format" not in event
    ]
    last = '{"type": "text", "payload": {"text": "é {\\"format\\""}}'.encode()
    for cut in range(1, len(last)):
        file.write_bytes(header + lines[1] + last[:cut])
        assert list(read_events(file)) == [first]
        for joint in (b"", b"\n"):
            begun = header[: 1 + cut % 20] + joint + header
            file.write_bytes(begun + lines[1] + last[:cut] + joint + header + lines[1])
            assert list(read_events(file)) == [first, first]


def test_idle_time_is_cut_short_but_not_a_long_step_and_time_never_runs_back():
    moments = [1000, 1000.5, 1000.25, 1001, 5000, 5009, "soon", 1e300, 100, 101]
    events = [{"type": "step", "timestamp": at, "payload": {"seconds": 0.1}} for at in moments]
    events[5]["payload"]["seconds"] = 9
    assert [at for at, _ in schedule(events)] == [0, 0.5, 0.5, 1, 3, 12, 12, 12, 12, 13]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (None, "cannot read .*: No such file"),
        (b"", "is not a recording"),
        (b'{"type": "step"}\n', "is not a recording"),
        (gzip.compress(b"words"), "is not a recording"),
        (b'{"a":' * 10**4, "is not a recording"),
        (b'{"format": "octavo-events", "version": 1}\n[]\n', "holds no events"),
        (b'{"format": "octavo-events", "version": 2}\n', "version 2, and this octavo reads"),
    ],
    ids=range(7),
)
def test_a_file_that_cannot_be_played_gets_one_line(tmp_path, content, complaint):
    if content is not None:
        (tmp_path / "file").write_bytes(content)
    with pytest.raises(StartupError, match=complaint):
        pack(tmp_path / "file")


def test_an_export_replaces_an_earlier_one_and_nothing_else(tmp_path):
    (tmp_path / "notes").write_text("mine")
    export(render(b"earlier"), tmp_path)
    index = export(later := render(pack(RECORDING)), tmp_path)
    assert index.read_text(encoding="utf-8") == later.html
    index.write_text("mine")
    for folder, complaint in (tmp_path, "not an exported"), (tmp_path / "notes", "cannot write"):
        with pytest.raises(StartupError, match=complaint):
            export(later, folder)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine", "mine"]


def test_the_command_serves_only_the_page_without_ray_or_torch():
    port, expected = free_port(), render(pack(RECORDING))
    command = BIN / "octavo", "replay", RECORDING, "--port", port
    with Process(*command, env={"PYTHONPROFILEIMPORTTIME": "1"}) as replay:
        replay.patience = 0
        eventually(lambda: f"at http://127.0.0.1:{port}/" in replay.output, 60)
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/?any") as response:
            assert response.read().decode() == expected.html
            assert "connect-src 'none'" in response.headers["Content-Security-Policy"]
        assert fetch(f"http://127.0.0.1:{port}/{RECORDING.name}")[0] == 404
        with pytest.raises(StartupError, match=f"cannot listen on 127.0.0.1 port {port}"):
            listen("127.0.0.1", port)
        imported = set(re.findall(r"\| +(\w+)$", replay.output, re.MULTILINE))
    assert "typer" in imported and not imported & {"ray", "torch"}
