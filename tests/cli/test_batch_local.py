"""`octavo batch --local`, which needs no server."""

from tests.support.cli import Batch, octavo, openai_row

FLAGS = "--quantization", "none", "--dtype", "float32", "--served-model-name", "org/wide"


def test_it_resumes_a_servers_output_and_gives_that_servers_answers(rig, wide, tmp_path):
    (tmp_path / "served").mkdir()
    rows = [openai_row(f"{index}", prompt=f"Row {index}", seed=index) for index in range(6)]
    served, batch = Batch(rig.url, tmp_path / "served"), Batch(rig.url, tmp_path)
    served.write(*rows), batch.write(*rows[:2])
    assert served.run().status == batch.run().status == 0
    first = batch.lines()
    batch.write(*rows, openai_row("bad", temperature=-1))
    result = octavo("batch", batch.source, batch.out, "--local", wide, *FLAGS)
    assert (result.status, result.stdout) == (3, f"{batch.out} has 6 answers and 1 errors\n")
    assert batch.lines()[:2] == first
    assert [b["choices"] for b in batch.bodies()[:6]] == [b["choices"] for b in served.bodies()]


def test_a_models_flag_needs_local(tmp_path):
    result = octavo("batch", tmp_path / "in", tmp_path / "out", "--dtype", "float32")
    assert result.status == 2 and "--dtype needs --local" in result.stderr
