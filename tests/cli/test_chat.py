"""`octavo chat`: how it reads turns, and what it prints."""

import io
import subprocess

import pytest
from typer.testing import CliRunner

from octavo.cli.chat.conversation import converse
from octavo.cli.http_client import Server
from octavo.cli.main import app
from tests.support.cli import octavo
from tests.support.live_server import BIN


def test_each_line_is_a_turn_and_the_answer_cannot_drive_the_terminal(rig):
    arguments = ["chat", "--url", rig.url, "--system", "Be brief."]
    with rig.stages.saying("<think>Hm</think>Yes\x1b[2J"):
        result = CliRunner().invoke(app, arguments, "zero\n/clear\none\n\ntwo\n")
    assert (result.exit_code, result.stdout, result.stderr) == (0, "Yes[2J\n" * 3, "Hm\n" * 3)
    turns = [turn.partition("\n")[2] for turn in rig.stages.last_prompt.split("<|im_start|>")]
    said = ["Be brief.", "one", "Yes\x1b[2J", "two"]
    assert turns[1:-1] == [f"{text}<|im_end|>\n" for text in said]


def test_on_a_terminal_a_refused_turn_is_told_and_forgotten(rig, monkeypatch, capsys):
    keyboard = io.StringIO("word " * 3000 + "\nHello\n")
    keyboard.isatty = lambda: True
    monkeypatch.setattr("sys.stdin", keyboard)
    converse(Server(rig.url), {"max_tokens": 1}, None, None)
    assert "maximum context length" in capsys.readouterr().err
    assert "Hello" in rig.stages.last_prompt and "word" not in rig.stages.last_prompt


def chat(server, *arguments, stdin=None):
    return octavo("chat", "--url", server.url, "--max-tokens", 1, *arguments, stdin=stdin)


@pytest.mark.parametrize("ending", ["\r\n", "\r"])
def test_a_bom_and_line_endings_are_no_part_of_a_turn(rig, ending):
    chat(rig, "--system", "\ufeffHi", stdin=f"\ufeffcafé{ending}two".encode())
    assert "system\nHi<|im_end|>" in rig.stages.last_prompt
    assert "user\ncafé<|im_end|>" in rig.stages.last_prompt
    assert "user\ntwo<|im_end|>" in rig.stages.last_prompt


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_input_that_is_not_utf8_is_refused_and_not_sent(echo, encoding):
    result = chat(echo, stdin="café\n".encode(encoding))
    assert result.status == 1 and "line 1 of standard input is not UTF-8" in result.stderr
    assert "the prompt is not UTF-8" in chat(echo, "caf\udce9").stderr and not echo.received


def test_input_that_is_piped_beside_a_prompt_is_sent_or_said_not_to_be(rig):
    command = BIN / "octavo", "chat", "--url", rig.url, "--max-tokens", "1", "Sum up:"
    done = subprocess.run(command, input="text", capture_output=True, text=True, check=True)
    assert "unless you add --stdin" in done.stderr
    chat(rig, "Sum up:", "--stdin", stdin=b"one\r\n\r\n/clear\r\n")
    assert "user\nSum up:\n\none\n\n/clear<|im_end|>" in rig.stages.last_prompt
    assert "empty" in chat(rig, "Sum up:", "--stdin", stdin="").stderr


def test_an_answer_that_is_cut_short_is_said_to_be(rig):
    with rig.stages.saying("One two three"):
        result = chat(rig, "Count")
    assert result.stdout == "One\n" and "cut short by --max-tokens" in result.stderr


def test_a_refusal_cannot_drive_the_terminal(echo):
    echo.refusal = "bad \x1b[2J"
    assert r"bad \x1b[2J" in chat(echo, "Hi").stderr
