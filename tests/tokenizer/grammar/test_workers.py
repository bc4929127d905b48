"""A grammar that its worker cannot compile in time fails alone."""

import asyncio

from octavo.errors import RequestError
from octavo.tokenizer.chat_formats import HERMES
from octavo.tokenizer.grammar.compiler import GrammarJob, compile_grammar
from octavo.tokenizer.grammar.workers import GrammarWorkers
from octavo.tokenizer.types import OutputSyntax, StructuredOutput


def job(kind, source):
    return GrammarJob(StructuredOutput(kind, source, "field"), None, HERMES, OutputSyntax())


def test_a_worker_that_runs_out_of_time_fails_no_running_or_queued_job(monkeypatch):
    monkeypatch.setattr("octavo.tokenizer.grammar.workers.CPU_SECONDS", 0.3)
    chain = "".join(f'r{i} ::= "a" r{i + 1}\n' for i in range(5000))
    slow = job("grammar", f'root ::= r0\n{chain}r5000 ::= "b"')
    quick = [job("regex", f"a{{{count}}}") for count in range(1, 9)]

    async def main():
        compiling = map(GrammarWorkers().compile, [slow, *quick])
        return await asyncio.gather(*compiling, return_exceptions=True)

    failed, *others = asyncio.run(main())
    assert isinstance(failed, RequestError) and "too complex" in failed.message
    assert others == list(map(compile_grammar, quick))
