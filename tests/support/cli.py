"""Runs the client commands as a user does."""

import json
from typing import NamedTuple

from typer.testing import CliRunner

from octavo.cli.main import app
from octavo.errors import StartupError


class Result(NamedTuple):
    status: int
    stdout: str
    stderr: str


def octavo(*arguments, stdin=None):
    result = CliRunner().invoke(app, list(map(str, arguments)), stdin)
    if isinstance(result.exception, StartupError):
        return Result(1, result.stdout, f"{result.stderr}octavo: {result.exception}\n")
    assert isinstance(result.exception, SystemExit | None), result.exception
    return Result(result.exit_code, result.stdout, result.stderr)


def jsonl(rows):
    """A row that is a string is written as it is."""
    lines = (row if isinstance(row, str) else json.dumps(row, ensure_ascii=False) for row in rows)
    return "".join(f"{line}\n" for line in lines)


def read(path):
    return list(map(json.loads, path.read_bytes().splitlines()))


def openai_row(custom_id, url="/v1/completions", **body):
    body = {"prompt": "a", "max_tokens": 2} | body
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": body}


class Batch:
    """An input and an output in one folder, and the command that runs them."""

    def __init__(self, url, folder):
        self.folder, self.source, self.out = folder, folder / "in.jsonl", folder / "out.jsonl"
        self.arguments = "batch", self.source, self.out, "--url", url, "--concurrency", "4"

    def write(self, *rows):
        self.source.write_text(jsonl(rows), encoding="utf-8")

    def run(self, *flags):
        return octavo(*self.arguments, *flags)

    def lines(self):
        return read(self.out)

    def bodies(self):
        return [line["response"]["body"] for line in self.lines()]

    def archived(self):
        return [line for path in sorted(self.folder.glob("*.old-*")) for line in read(path)]

    def files(self):
        return {path.name: path.read_bytes() for path in self.folder.iterdir()}
