"""Brings the output of earlier runs into line with the current input."""

import json

import pydantic_core

from octavo.cli.batch.index import Count, Index, Span
from octavo.cli.batch.jsonl import Json
from octavo.cli.batch.output import OutputFile
from octavo.cli.batch.rows import ID_PREFIX
from octavo.cli.terminal import warn
from octavo.errors import StartupError

_OPENING = f'{{"id": "{ID_PREFIX}'  # how each line starts when it is written


def resume(output: OutputFile, index: Index) -> None:
    """Leaves only current answers in the output, and records them in the index.

    Error lines are dropped, so that their rows are tried again. Outdated answers are moved to
    another file.
    """
    errors = _index_answers(output, index)
    outdated = index.count(Count.OUTDATED)
    if errors or outdated or index.count(Count.MOVED):
        archived = index.outdated_spans() if outdated else None
        if archive := output.rewrite(index.current_spans(), archived):
            warn(
                f"moved {outdated} answer(s) to {archive}: they are duplicates, or their row, "
                "the model or --max-tokens has changed"
            )
        index.forget_output()
        _index_answers(output, index)
    if count := index.count(Count.WITHOUT_ROW):
        warn(f"{count} answer(s) in {output.name} have a custom_id that is not in the input")
    if count := index.count(Count.UNVERIFIED):
        warn(
            f"{count} answer(s) in {output.name} do not record their request, and are matched by "
            "custom_id alone. If a row, the model or --max-tokens has changed, delete their lines"
        )


def _index_answers(output: OutputFile, index: Index) -> int:
    """Adds the output's answers to the index, and returns the number of its error lines."""
    errors = 0
    lines = output.lines()
    for line in lines:
        result = _parse(line.text)
        if result is None:
            is_last = next(lines, None) is None
            if not (is_last and _is_cut_short(line.text)):
                raise StartupError(
                    f"line {line.number} of {output.name} is not one JSON object as `octavo batch` "
                    "writes it. Repair or delete that line, or name another output file"
                )
            output.truncate(line.offset)
        elif result.get("error"):
            errors += 1
        else:
            index.add_saved(result, Span(line.offset, len(line.text.encode())))
    return errors


def _parse(text: str) -> Json | None:
    """Returns the line if it is an answer or an error from `octavo batch`."""
    try:
        result = json.loads(text)
    except (ValueError, RecursionError):
        return None
    if not isinstance(result, dict):
        return None
    line_id = str(result.get("id"))
    has_outcome = result.get("error") or isinstance(result.get("response"), dict)
    return result if line_id.startswith(ID_PREFIX) and line_id.isascii() and has_outcome else None


def _is_cut_short(text: str) -> bool:
    """Says whether the text is what a kill leaves of a line: its start, with nothing else wrong."""
    if not _OPENING.startswith(text[: len(_OPENING)]):
        return False
    try:
        pydantic_core.from_json(text)
    except ValueError as error:
        return str(error).startswith("EOF")
    return False
