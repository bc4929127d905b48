"""The processes that run one model between them, joined by torch.distributed."""

import datetime
import os
import socket
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from octavo import machine
from octavo.models.loader.sharding import Shard

T = TypeVar("T")
_FOR_EVER = datetime.timedelta(days=3650)  # a rank may wait for a download, or for a request
_FEW_ROWS = 16
_ORDER_LENGTH = 4
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # before torch 2.13


def open_meeting(host: str) -> Any:
    """For rank 0. It listens only on `host`, and the others need its `port`."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, 0), family=family)
    port = listener.getsockname()[1]
    return TCPStore(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def find_meeting(host: str, port: int) -> Any:
    return TCPStore(host, port)


class TensorParallelGroup:
    """A process has at most one. `host` is its own address."""

    def __init__(self, meeting: Any, host: str, shard: Shard, on_gpu: bool) -> None:
        self.shard = shard
        if interface := machine.interface_of(host):  # gloo would take the host name's, often lo
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
        backend = "nccl" if on_gpu else "gloo"
        dist.init_process_group(backend, store=meeting, rank=shard.rank, world_size=shard.ranks)
        self._hosts = dist.new_group(backend="gloo", timeout=_FOR_EVER)
        # NCCL takes its memory at each kind's first use, which must be before the KV pool is sized.
        rows = torch.zeros(_FEW_ROWS + 1, shard.ranks, device="cuda" if on_gpu else "cpu")
        for collective in (self.share, self.gather, self.all_reduce):
            collective(rows)

    def leave(self) -> None:
        dist.destroy_process_group()

    def exchange(self, value: T) -> list[T]:
        values = [value] * self.shard.ranks
        dist.all_gather_object(values, value, self._hosts)
        return values

    def order(self, *numbers: int) -> list[int]:
        """Gives every rank the numbers of rank 0, and zeros after them."""
        message = torch.tensor([*numbers, *[0] * (_ORDER_LENGTH - len(numbers))])
        self.share_on_host(message)
        return message.tolist()

    def share_on_host(self, tensor: Tensor) -> None:
        dist.broadcast(tensor, 0, self._hosts)

    def send(self, tensor: Tensor, rank: int) -> None:
        dist.send(tensor, rank, self._hosts)

    def receive(self, tensor: Tensor, rank: int) -> Tensor:
        dist.recv(tensor, rank, self._hosts)
        return tensor

    def share(self, tensor: Tensor) -> None:
        dist.broadcast(tensor, 0)

    def gather(self, tensor: Tensor) -> list[Tensor]:
        """Every rank's on rank 0, and nothing on the others."""
        count = 0 if self.shard.rank else self.shard.ranks
        pieces = [torch.empty_like(tensor) for _ in range(count)]
        dist.gather(tensor, pieces or None, 0)
        return pieces

    def all_reduce(self, rows: Tensor) -> None:
        """In order of rank. A library's all-reduce picks an order by the tensor's size."""
        ranks, flat = self.shard.ranks, rows.view(-1)
        if ranks == 2 and flat.is_cuda:  # two terms have only one sum
            dist.all_reduce(flat)
        elif ranks == 2 or len(rows) <= _FEW_ROWS or len(flat) % ranks:
            terms = flat.new_empty(ranks * len(flat))
            self._join(terms, flat)
            flat.copy_(_in_order(terms.view(ranks, -1)))
        else:  # two rounds, but each rank gets only its share of the terms
            terms = torch.empty_like(flat)
            dist.all_to_all_single(terms, flat)
            self._join(flat, _in_order(terms.view(ranks, -1)).to(flat.dtype))

    def _join(self, out: Tensor, own: Tensor) -> None:
        if own.is_cuda:
            _all_gather(out, own)
        else:  # gloo's all-gather takes twice as long as this, and its all-reduce six times
            dist.all_to_all_single(out, own.repeat(self.shard.ranks))


def _in_order(terms: Tensor) -> Tensor:
    total = terms[0].float()
    for term in terms[1:]:
        total += term
    return total
