"""Runs the examples that are quick enough. `policy_gradient.py` is run by a benchmark."""

import runpy
import sys

from tests.support.engines import ROOT
from tests.support.real_models import MINILM, MS_MARCO
from tests.support.server import serving


def test_the_rag_example_is_short_and_finds_its_answer(smol, monkeypatch, capsys):
    script = ROOT / "examples/rag.py"
    assert len(script.read_text().splitlines()) < 30
    assert script.read_text() in (ROOT / "docs/guides/reranking.md").read_text()
    with serving(smol, embedding_model=MINILM, rerank_model=MS_MARCO) as server:
        monkeypatch.setattr(sys, "argv", [str(script), server.url])
        runpy.run_path(str(script))
    assert "Monday" in capsys.readouterr().out
