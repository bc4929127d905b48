"""A tensor-parallel replica is rank 0. The other ranks are its actors, in its placement group."""

import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from octavo.engine.config import EngineConfig
from octavo.errors import StartupError, one_line

if TYPE_CHECKING:
    from octavo.engine.distributed.collectives import TensorParallelGroup


class Rank:
    """One rank other than 0. It has two threads: one follows rank 0, and one answers pings."""

    def ping(self) -> None:
        """Does nothing. Rank 0's health check calls it to detect a frozen rank."""

    def follow(self, config: EngineConfig, rank: int, host: str, port: int) -> None:
        from octavo.engine.distributed.collectives import find_meeting
        from octavo.engine.distributed.tensor_parallel_runner import TensorParallelRunner
        from octavo.engine.startup.build import load_engine

        try:
            engine = load_engine(config, ranks=_join(config, find_meeting(host, port), rank))
        except StartupError:
            time.sleep(10)  # rank 0 most likely has the error too, and needs the time to report it
            raise
        cast(TensorParallelRunner, engine.runner).follow()


def start_workers(
    config: EngineConfig, on_loss: Callable[[str], None]
) -> tuple["TensorParallelGroup", list[Any]]:
    """Starts the other ranks, and returns their actors too.

    The actors end with this process. If one ends first, a thread calls `on_loss`.
    """
    from octavo.engine.distributed.collectives import open_meeting

    host, group = ray.util.get_node_ip_address(), ray.util.get_current_placement_group()
    assert group is not None
    meeting, actors, lives = open_meeting(host), [], []
    for rank, bundle in enumerate(group.bundle_specs[1:], 1):
        actor_class: Any = ray.remote(Rank).options(
            num_cpus=bundle.get("CPU", 0),
            num_gpus=bundle.get("GPU", 0),
            max_concurrency=2,
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, rank),
        )
        actors.append(actor := actor_class.remote())
        lives.append(actor.follow.remote(config, rank, host, meeting.port))

    def watch(kept_alive: object) -> None:
        (ended,), _ = ray.wait(lives)
        try:
            cause = ray.get(ended)
        except Exception as error:
            cause = one_line(error)
        on_loss(f"rank {lives.index(ended) + 1} has ended: {cause}")

    threading.Thread(target=watch, args=[actors], name="ranks", daemon=True).start()
    return _join(config, meeting, 0), actors


def _join(config: EngineConfig, meeting: Any, rank: int) -> "TensorParallelGroup":
    from octavo.engine.distributed.collectives import TensorParallelGroup
    from octavo.engine.startup.resolution import require_gpu
    from octavo.models.loader.sharding import Shard

    if on_gpu := config.device == "cuda":
        require_gpu()
    shard = Shard(rank, config.tensor_parallel_size)
    return TensorParallelGroup(meeting, ray.util.get_node_ip_address(), shard, on_gpu)
