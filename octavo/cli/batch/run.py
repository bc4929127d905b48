"""Runs a batch: reads the whole input, resumes the output, sends the rest, and sorts the output."""

import asyncio
import contextlib
from pathlib import Path
from typing import NamedTuple

from octavo.cli.batch.error_summary import ErrorSummary
from octavo.cli.batch.index import Count, Index
from octavo.cli.batch.jsonl import Json, json_lines
from octavo.cli.batch.output import OutputFile
from octavo.cli.batch.resume import resume
from octavo.cli.batch.rows import Defaults, Row, RowParser
from octavo.cli.batch.send import send_all
from octavo.cli.http_client import Server
from octavo.cli.terminal import OnProgress, brief, warn
from octavo.errors import StartupError, one_line


class Totals(NamedTuple):
    """How many rows of the input have an answer in the output, and how many an error."""

    answers: int
    errors: int


def run_batch(
    server: Server,
    source: Path,
    out: Path,
    defaults: Defaults,
    concurrency: int,
    progress: OnProgress,
) -> Totals:
    """Gives each row of `source` one line in `out`, and sends only those that lack an answer."""
    with Index.temporary() as index:
        try:
            if out.exists() and out.samefile(source):
                raise StartupError(f"{out} is both the input and the output")
            parser = RowParser(defaults, asyncio.run(server.first_model()), index.occurrence)
            _read_input(source, parser, index)
        except OSError as error:
            raise StartupError(one_line(error)) from None
        try:
            with contextlib.closing(OutputFile(out)) as output:
                if not index.count(Count.ROWS):
                    # More likely a failed export than a wish to move every answer out.
                    warn(f"{source} is empty")
                    return Totals(0, 0)
                resume(output, index)
                return _send_pending(server, output, index, concurrency, progress)
        except OSError as error:
            raise StartupError(
                f"cannot write {out}: {one_line(error)}. Fix that and run the same command again"
            ) from None


def _read_input(source: Path, parser: RowParser, index: Index) -> None:
    """Adds every row to the index. Refuses a file in which no row is a request."""
    first, any_request = None, False
    with source.open("rb") as file:
        for row in map(parser.parse, json_lines(file, str(source))):
            index.add_row(row)
            first, any_request = first or row, any_request or not row.problem
    if first and not any_request:
        cause = brief(f"line {first.line}: {first.problem}")
        raise StartupError(f"no line of {source} is a request; {cause}")


def _send_pending(
    server: Server, output: OutputFile, index: Index, concurrency: int, progress: OnProgress
) -> Totals:
    """Sends the rows that have no output line, then puts the output in the input's order."""
    done, total, errors = index.count(Count.ANSWERED), index.count(Count.ROWS), ErrorSummary()

    def record(row: Row, line: Json) -> None:
        nonlocal done
        index.add_output(row.key, row.request_hash, output.append(line))
        if line["error"]:
            errors.add(row.line, row.problem or line["error"]["message"])
        done += 1
        progress(done, total)

    any_pending = done < total
    if any_pending:
        progress(done, total)
        try:
            asyncio.run(send_all(server, index.pending_rows(), concurrency, record))
        finally:
            for message in errors.report():
                warn(message)
    if any_pending or not index.output_is_sorted():
        try:
            output.rewrite(index.current_spans())
        except OSError as error:
            warn(f"{output.name} is complete, but not in the input's order: {one_line(error)}")
    return Totals(total - errors.total, errors.total)
