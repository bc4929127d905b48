"""Tests failover: kills replicas and nodes under 16 streams, then redeploys.

python -m benchmarks.cluster.chaos [--kills 20] [--disaggregated] [--tensor-parallel-size 2]
    [--silently] [--generators 2] [--tiny]

Reports how long the streams stall, and compares each answer with an undisturbed run's. With
--tiny the model is a random one that sleeps in each step, so that a few cores can run many.
"""

import itertools
import sys
import tempfile

from benchmarks.common import random_model
from benchmarks.common.arguments import make_parser
from octavo.config.settings import Settings
from tests.support.chaos import STREAMS, Chaos, changed_answers, chaos_request
from tests.support.cluster import cluster
from tests.support.streams import Traffic
from tests.support.waiting import until


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--model", default=Settings().model)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--disaggregated", action="store_true")
    parser.add_argument("--tensor-parallel-size", type=int, default=1)
    parser.add_argument("--silently", action="store_true", help="freeze a node, not kill it")
    parser.add_argument("--generators", type=int, default=2, help="on two nodes")
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    ranks = options.tensor_parallel_size
    args = {"model": options.model, "threads": 1, "tensor_parallel_size": ranks}
    args |= {"max_model_len": 1024, "num_blocks": 1024, "ingress_replicas": 1}
    args |= (
        {"prefill_replicas": 1} if options.disaggregated else {"min_replicas": options.generators}
    )
    pools = ["Generator", "Prefill"] if options.disaggregated else ["Generator"]
    if ranks > 1:
        pools.append("rank")
    victims = [*pools, "node", "Tokenizer", "Detokenizer"]
    graph = f"tests.support.{'slow_graph' if options.tiny else 'cpu_generators'}:build"
    gpus = ranks * -(-options.generators // 2)
    with tempfile.TemporaryDirectory() as folder, cluster(workers=2, gpus=gpus) as nodes:
        if options.tiny:
            random_model.save(folder, random_model.TINY_SHAPE)
            args["model"] = folder
        nodes.deploy(graph, **args)
        until(nodes.settled)
        with Traffic(nodes.url, STREAMS, chaos_request) as traffic:
            chaos = Chaos(nodes, traffic, options.silently)
            for victim in itertools.islice(itertools.cycle(victims), options.kills):
                until(nodes.settled)
                seconds = chaos.kill(victim)
                print(f"{victim:<12} every stream went on within {seconds:5.1f} s", flush=True)
            until(nodes.settled)
            replaced = chaos.redeploy(lambda: nodes.deploy(graph, **args, batch_wait_ms=4))
            print(f"redeploy     {replaced} replicas replaced")
        until(lambda: not traffic.open())
        wrong = changed_answers(nodes.url, traffic.answers)
    print(f"{len(traffic.answers)} streams, {len(traffic.errors())} lost, {len(wrong)} differ")
    sys.exit("\n".join(str(answer.error or answer.body) for answer in wrong) or None)


if __name__ == "__main__":
    main()
