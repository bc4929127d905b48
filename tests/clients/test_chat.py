"""`octavo chat`."""

import io

from typer.testing import CliRunner

from octavo.cli import app
from octavo.clients.chat import converse
from octavo.clients.server import Server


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
