"""`octavo bench`, against our routes and against a server whose timing is known."""

import asyncio
import itertools
import json
import random
import statistics

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from typer.testing import CliRunner

from octavo.cli.bench.driver import Target, Trace, drive
from octavo.cli.bench.metrics import Percentiles, RunMetrics
from octavo.cli.bench.run import plan
from octavo.cli.bench.workloads import WORDS, BenchRequest, Load, random_text
from octavo.cli.http_client import Server
from octavo.cli.main import app
from octavo.errors import StartupError
from tests.support.observability import Metrics


def bench(rig, *arguments):
    return CliRunner().invoke(app, ["bench", "--url", rig.url, *map(str, arguments)])


@pytest.mark.parametrize(
    ("flags", "names", "plot", "magic"),
    [
        ("--workload chat,prefix", ["chat", "prefix"], "a.png", b"\x89PNG"),
        ("--rate 200 --rate 50 --chat", ["chat at 50/s", "chat at 200/s"], "a.svg", b"<?xml"),
    ],
)
def test_the_table_the_report_and_the_plot_are_of_what_was_served(
    rig, tmp_path, flags, names, plot, magic
):
    before = Metrics(rig.url)("vllm:generation_tokens_total")
    files = "--json", tmp_path / "a.json", "--plot", tmp_path / plot
    result = bench(rig, *flags.split(), "--requests", 3, *files)
    assert result.exit_code == 0 and all(name in result.stdout for name in names)
    assert "22 of 22 requests" in result.stderr
    runs = json.loads((tmp_path / "a.json").read_text())["runs"]
    assert [(run["requests"], run["failed"], run["cut_short"]) for run in runs] == [(3, 0, 0)] * 2
    served = Metrics(rig.url)("vllm:generation_tokens_total") - before
    assert 16 * 8 <= served - sum(run["output_tokens"] for run in runs) <= 16 * 16  # the warm-up
    assert (tmp_path / plot).read_bytes().startswith(magic)


def test_metrics_leave_failures_out_and_share_a_chunks_wait_among_its_tokens():
    request = BenchRequest("", 11)
    traces = [Trace(request, 0, [1, 1.5, 3], 11, 7, 3), Trace(request, 1, [4], 1, 7, 4)]
    found = RunMetrics.of("chat", None, [*traces, Trace(request, 0, [0.1], error="lost")])
    assert (found.failed, found.first_error, found.cut_short) == (1, "lost", 1)
    assert (found.output_tokens_per_second, found.requests_per_second) == (3, 0.5)
    assert found.first_token_ms == Percentiles(2000, 2980)
    assert (found.between_tokens_ms, found.between_chunks_ms.median) == (
        Percentiles(200, 200),
        1000,
    )


def test_a_sweep_keeps_its_rate_and_lengths_and_samples_new_words(tokenizer):
    (first,), (second,) = (plan([], ["20"], None, None) for _ in range(2))
    times = [request.due for request in first.load.requests]
    assert len(times) == first.load.streams == 600 and times[-1] == pytest.approx(30, rel=0.15)
    assert statistics.stdev(b - a for a, b in itertools.pairwise(times)) > 0.03
    for one, other in zip(first.load.requests, second.load.requests, strict=True):
        assert one.text != other.text and len(one.text.split()) == len(other.text.split())
    assert len(tokenizer.encode(random_text(2000, random.Random(0)))) == 2000 and len(WORDS) > 100


def test_other_servers_streams_are_read_and_broken_ones_are_failures():
    end = (
        '{"choices":[{"finish_reason":"length"}],"usage":{"prompt_tokens":1,"completion_tokens":2}}'
    )
    role, word = '{"choices":[{"delta":{"role":"x"}}]}', '{"choices":[{"delta":{"content":"a"}}]}'
    streams = {
        "fine": f":\r\ndata:{role}\r\n\r\ndata:{word}\r\n\r\ndata: {end}\n\ndata: [DONE]\n\n",
        "no finish_reason": f"data: {word}\n\n",
        "no usage": 'data: {"choices":[{"text":"a","finish_reason":"stop"}]}\n\n',
        "gone": 'data: {"error":{"message":"gone"}}\n\n',
        "not in OpenAI's form": "data: <html>\n\n",
    }

    async def answer(request):
        body = await request.json()
        assert "ignore_eos" not in body
        return web.Response(text=streams.get(body["prompt"]), status=200 if body["prompt"] else 502)

    async def main():
        application = web.Application()
        application.router.add_post("/v1/completions", answer)
        async with TestServer(application) as server:
            target = Target(Server(str(server.make_url(""))), {"ignore_eos": None})
            return await drive(target, Load(1, [BenchRequest(text, 2) for text in [*streams, ""]]))

    fine, *broken = asyncio.run(main())
    assert (fine.error, len(fine.arrivals), fine.tokens) == (None, 1, 2)
    assert all((trace.request.text or "status 502") in trace.error for trace in broken)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("--workload caht", "no workload 'caht'"),
        ("--rate 0", "--rate takes"),
        ("--extra []", "JSON object"),
        ("--plot a.bmp", "must end in"),
        ("--json nowhere/a.json", "cannot write"),
        ("--workload long", "every request of long failed: status 400.*context length"),
    ],
)
def test_a_mistake_gets_one_line(rig, arguments, complaint):
    with pytest.raises(StartupError, match=complaint):
        raise bench(rig, *arguments.split()).exception
