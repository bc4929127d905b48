"""Codex CLI and Claude Code themselves, given only a URL, a key and a model name.

Each runs only if its variable, CODEX_PROGRAM or CLAUDE_CODE_PROGRAM, names the executable. Both
call their makers' servers too, so run them where there is no network.
"""

import json
import logging
import os
import subprocess

import pytest

from tests.support.agents import KEY, call, replying

SECRET = "plum-4711"  # in a file, so that it reaches a prompt only through a tool
PIXEL = bytes.fromhex(
    "89504e470d0a1a0a0000000d4948445200000001000000010802000000907753de"
    "0000000c49444154789c63f8cfc0000003010100c9fe92ef0000000049454e44ae426082"
)
PROVIDER = """\
model = "{model}"
model_provider = "octavo"

[model_providers.octavo]
name = "octavo"
base_url = "{url}/v1"
env_key = "OCTAVO_API_KEY"
"""
CODEX, CLAUDE = os.environ.get("CODEX_PROGRAM"), os.environ.get("CLAUDE_CODE_PROGRAM")
needs_codex = pytest.mark.skipif(not CODEX, reason="CODEX_PROGRAM is not set")
needs_claude = pytest.mark.skipif(not CLAUDE, reason="CLAUDE_CODE_PROGRAM is not set")


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "project"
    folder.mkdir()
    subprocess.run(["git", "init", "-q"], cwd=folder, check=True)
    (folder / "note.txt").write_text(SECRET)
    (folder / "dot.png").write_bytes(PIXEL)
    return folder


@pytest.fixture
def request_log(caplog):
    """Gives the server's record of each POST so far."""
    caplog.set_level(logging.INFO, "octavo.requests")
    return lambda: [
        json.loads(record.getMessage())
        for record in caplog.records
        if record.name == "octavo.requests"
    ]


def run(command, project, **variables):
    kept = {k: v for k, v in os.environ.items() if k == "PATH" or k.lower().endswith("_proxy")}
    done = subprocess.run(
        command,
        cwd=project,
        env=kept | {"HOME": str(project.parent)} | variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def codex(project, config, *arguments):
    (project.parent / ".codex").mkdir(exist_ok=True)
    (project.parent / ".codex/config.toml").write_text(config)
    command = [CODEX, "exec", *arguments]
    return run(command, project, OCTAVO_API_KEY=KEY, CODEX_API_KEY=KEY)


def claude(server, project, *arguments):
    variables = {"BASE_URL": server.url, "API_KEY": KEY, "MODEL": "org/wide"}
    variables = {f"ANTHROPIC_{name}": value for name, value in variables.items()}
    return run([CLAUDE, "-p", *arguments], project, **variables)


def steps(*calls):
    """Makes these calls, one a turn, and then says whether it has seen the secret."""

    def reply(prompt):
        results = prompt.count("<|im_start|>tool\n")
        if results < len(calls):
            return f"<think>Step {results}.</think>{calls[results]}"
        return f"It says {SECRET}." if SECRET in prompt else "I saw nothing."

    return reply


READ_NOTE = call("exec_command", cmd="cat note.txt")
PATCH = '*** Begin Patch\n*** Add File: new.txt\n+"quoted"\n*** End Patch\n'
SCRIPT = 'text((await tools.exec_command({cmd: "cat note.txt"})).output)'
# Codex chooses its kinds of tool by the model's name.
CODEX_TASKS = {
    "org/wide": [call("goals.get_goal"), call("view_image", path="dot.png"), READ_NOTE],
    "gpt-5.5": [
        call("tool_search", query="current goal"),
        call("goals.get_goal"),
        call("apply_patch", input=PATCH),
        READ_NOTE,
    ],
    "gpt-6.2-sol": [call("functions.exec", input=SCRIPT)],
}


@pytest.mark.parametrize("model", CODEX_TASKS)
@needs_codex
def test_codex_finishes_a_task_and_goes_on_with_it(server, project, request_log, model):
    config = PROVIDER.format(model=model, url=server.url)
    with replying(server.stages, steps(*CODEX_TASKS[model])) as prompts:
        first = codex(project, config, "What does note.txt say?")
        second = codex(project, config, "resume", "--last", "Say it again.")
    assert first.stdout.strip() == second.stdout.strip() == f"It says {SECRET}."
    assert len(prompts) == len(CODEX_TASKS[model]) + 2 and "Say it again." in prompts[-1]
    assert "unsupported call" not in prompts[-1] and "<think>Step 0.</think>" in prompts[-1]
    assert {line["status"] for line in request_log()} == {200}


@needs_codex
def test_codex_turns_from_websockets_to_http_without_retrying(server, project):
    config = f'model = "org/wide"\nopenai_base_url = "{server.url}/v1"\n'
    with replying(server.stages, steps(READ_NOTE)):
        done = codex(project, config, "What does note.txt say?")
    assert SECRET in done.stdout and "Reconnecting" not in done.stderr


@needs_claude
def test_claude_code_finishes_a_task_and_finds_its_next_prompt_cached(server, project, request_log):
    reads = [call("Read", file_path=str(project / name)) for name in ("dot.png", "note.txt")]
    search = call("ToolSearch", query="select:CronList", max_results=1)
    with replying(server.stages, steps(*reads, search, call("CronList"))) as prompts:
        first = claude(server, project, "What does note.txt say?")
        second = claude(server, project, "--continue", "Say it again.")
        before = len(request_log())
        claude(server, project, "Start afresh, and tell me what is in the note.")
    assert first.stdout.strip() == second.stdout.strip() == f"It says {SECRET}."
    assert "[image omitted" in prompts[-1]
    assert {line["status"] for line in request_log()} == {200}
    opening = request_log()[before]
    print("cached: {cached_tokens} of {prompt_tokens} tokens".format(**opening))
    assert opening["cached_tokens"] > 0.7 * opening["prompt_tokens"]


@needs_claude
def test_claude_code_goes_on_after_an_image_is_refused(server, project, request_log):
    with replying(server.stages, lambda prompt: "I cannot see it."):
        claude(server, project, "Look at @dot.png")
        done = claude(server, project, "--continue", "Never mind.")
    assert done.stdout.strip() == "I cannot see it."
    assert [line["status"] for line in request_log()] == [400, 200, 200]
