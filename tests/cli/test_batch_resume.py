"""`octavo batch` run again: after edits, kills, a full disk, or an upgrade."""

import fcntl
import os
import random
import shutil
import subprocess
import tracemalloc
from pathlib import Path

import pytest

from tests.support.cli import jsonl, openai_row
from tests.support.live_server import BIN

RELEASED = Path(__file__).parent / "output_0.3.0"  # out.jsonl is what 0.3.0 made of in.jsonl


def serials(lines):
    return [line["response"]["body"]["serial"] for line in lines if not line["error"]]


def restore(folder, files):
    for path in folder.iterdir():
        path.unlink()
    for name, content in files.items():
        (folder / name).write_bytes(content)


def test_output_from_0_3_0_resumes_with_no_answer_asked_for_again(batch, echo):
    shutil.copytree(RELEASED, batch.folder, dirs_exist_ok=True)
    answers = [line for line in batch.lines() if not line["error"]]
    for flags in [], ["--model", "other", "--max-tokens", 5]:
        result = batch.run(*flags)
        assert "5 answers and 1 errors" in result.stdout and "custom_id alone" in result.stderr
        assert len(answers) == 3 and all(line in batch.lines() for line in answers)
        assert {body.get("prompt") for body in echo.received} == {"a", "A plain row"}
        names = [line["custom_id"] for line in batch.lines()]
        assert names == ["france", "café", 7, "refused", None, None]


def test_ids_do_not_change_between_releases(batch):
    batch.write(openai_row("a"), {"prompt": "é", "top_p": 0.5})
    batch.run()
    assert [line["id"].removeprefix("batch_req_") for line in batch.lines()] == [
        "dbea35bc7f21752194bf49390c6f6a35_1af88ffc15bb64cacd871924c923870e",
        "78686d2dccfbd3be5e2d1ff198082cd6_8c9bf92af2442f052257bbfccf0a5522",
    ]


def test_rows_without_a_custom_id_keep_their_answers_when_they_move(batch):
    a, b, c = ({"prompt": text} for text in "abc")
    batch.write(a, b, a)
    batch.run("--concurrency", 1)
    batch.write(c, a, a, "", b, a)
    assert batch.run("--concurrency", 1).status == 0
    assert serials(batch.lines()) == [4, 1, 3, 2, 5] and not batch.archived()
    assert [line["line"] for line in batch.lines()] == [1, 2, 3, 5, 6]


def test_a_custom_id_whose_body_changed_is_asked_again_and_its_answer_archived(batch):
    batch.write(openai_row("a"), openai_row("b"))
    batch.run()
    kept, outdated = batch.lines()
    batch.write(openai_row("a", priority=3), openai_row("b", prompt="new"))
    assert "out.jsonl.old-1" in batch.run().stderr and batch.archived() == [outdated]
    assert batch.lines()[0] == kept and batch.bodies()[1]["request"]["prompt"] == "new"


def test_another_model_or_limit_is_another_request(batch, echo):
    batch.write({"prompt": "a"})
    for flags, serial in [([], 1), (["--model", "first"], 1), (["--max-tokens", 4], 2), ([], 3)]:
        assert batch.run(*flags).status == 0 and serials(batch.lines()) == [serial]
    echo.model = "second"
    batch.run()
    assert serials(batch.lines()) == [4] and serials(batch.archived()) == [1, 2, 3]
    with batch.out.open("a") as file:
        file.write(jsonl(batch.archived()))
    batch.run("--model", "first")
    assert serials(batch.lines()) == [1] and len(echo.received) == 4


def test_several_inputs_can_share_one_output(batch, echo):
    for name in "aba":
        batch.write(openai_row(name))
        result = batch.run()
    assert sorted(line["custom_id"] for line in batch.lines()) == ["a", "b"]
    assert len(echo.received) == 2 and "not in the input" in result.stderr


def test_whatever_byte_a_kill_cuts_at_the_next_run_completes_the_file(batch):
    batch.write({"prompt": "é\\", "top_p": 1e-7, "seed": -1})
    batch.run()
    whole = batch.out.read_bytes()
    odd = whole.index(b"\\u00e9")
    for size in [0, 1, 12, *range(odd, odd + 40), *range(len(whole) - 8, len(whole))]:
        batch.out.write_bytes(whole[:size])
        assert batch.run().status == 0 and len(serials(batch.lines())) == 1


def test_a_rewrite_keeps_the_lock_the_link_and_the_mode(batch, monkeypatch):
    target = batch.folder / "target"
    target.touch(0o640)
    batch.out.symlink_to(target)
    batch.write(openai_row("a"), "{")
    replace, renames = Path.replace, []

    def replace_and_try_the_lock(source, name):
        renames.append(replace(source, name))
        with batch.out.open() as file, pytest.raises(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)

    monkeypatch.setattr(Path, "replace", replace_and_try_the_lock)
    assert batch.run().status == batch.run().status == 3 and len(renames) == 3
    assert batch.out.is_symlink() and target.stat().st_mode & 0o777 == 0o640


def test_a_full_disk_stops_the_run_and_loses_no_written_answer(batch):
    def run_with_room_for(blocks):
        command = "sh", "-c", f'ulimit -f {blocks}; exec "$@"', "sh", BIN / "octavo"
        done = subprocess.run([*command, *batch.arguments], capture_output=True, text=True)
        assert done.returncode == 1 and "cannot write" in done.stderr

    batch.write("{", *map(openai_row, range(30)))
    run_with_room_for(8)
    before, written = batch.files(), serials(batch.lines())
    run_with_room_for(1)  # too little for the copy that drops the error line
    assert written and batch.files() == before
    assert "30 answers" in batch.run().stdout and set(written) < set(serials(batch.lines()))


def test_memory_does_not_grow_with_the_files(batch, echo):
    batch.write({"custom_id": 0, "prompt": "a" * 10_000})
    batch.run()
    (row,), (answer,) = batch.source.read_text().splitlines(), batch.lines()
    batch.write(*(row.replace("0", str(name), 1) for name in range(500)), "{")
    batch.out.write_text(jsonl(answer | {"custom_id": name} for name in range(500)))
    tracemalloc.start()
    try:
        assert "500 answers" in batch.run().stdout and len(echo.received) == 1
        assert tracemalloc.get_traced_memory()[1] < batch.source.stat().st_size / 3
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("seed", range(4))
def test_through_random_edits_and_kills_no_answer_is_mismatched_or_lost(
    batch, echo, monkeypatch, seed
):
    rng, rows, flags, states = random.Random(seed), [], [], []

    def noting_the_files(function):
        """What is on disk at each of these calls is what a kill there would leave."""
        return lambda *arguments: states.append(batch.files()) or function(*arguments)

    for name in "pread", "fsync":
        monkeypatch.setattr(os, name, noting_the_files(getattr(os, name)))

    def edit():
        row = {"prompt": rng.choice("abc")} | rng.choice([{}, {}, {}, {"refuse": "no"}])
        name = rng.choice([None, None, None, "x", "y", 1, "1"])
        if name is not None and all(each.get("custom_id") != name for each in rows):
            row["custom_id"] = name
        place = rng.randint(0, len(rows))
        rows[place : place + rng.randint(0, 1)] = [row]  # inserts or replaces
        if len(rows) > 5:
            del rows[rng.randrange(len(rows))]

    saved = set()

    def check_that_none_is_lost():
        found = set(serials(batch.lines() + batch.archived()))
        assert saved <= found
        saved.update(found)

    for _ in range(15):
        for _ in range(rng.randint(1, 3)):
            edit()
        if rng.random() < 0.3:
            flags = rng.choice([[], ["--max-tokens", 7]])
        batch.write(*rows)
        if rng.random() < 0.6:
            states.clear()
            batch.run(*flags)
            restore(batch.folder, rng.choice([*states, batch.files()]))
            check_that_none_is_lost()
            if rng.random() < 0.5:
                with batch.out.open("a") as file:
                    file.write('{"id": "batch_req_0123", "custom_id": nu'[: rng.randint(1, 40)])
        failing = sum("refuse" in row for row in rows)
        assert batch.run(*flags).status == (3 if failing else 0)
        lines = batch.lines()
        for number, (row, line) in enumerate(zip(rows, lines[: len(rows)], strict=True), 1):
            assert line["custom_id"] == row.get("custom_id")
            assert "custom_id" in row or (line["line"], line["input"]) == (number, row)
            assert bool(line["error"]) == ("refuse" in row)
            if not line["error"]:
                request = line["response"]["body"]["request"]
                assert request["prompt"] == row["prompt"]
                assert ("max_tokens" in request) == bool(flags)
        assert all(line["custom_id"] and not line["error"] for line in lines[len(rows) :])
        assert len(set(serials(lines))) == len(lines) - failing
        check_that_none_is_lost()
        sent = len(echo.received)
        batch.run(*flags)
        assert len(echo.received) == sent + failing and not list(batch.folder.glob(".*"))
