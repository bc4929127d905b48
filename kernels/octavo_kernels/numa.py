"""Places the CPU kernels' threads on NUMA nodes.

A thread packs and later multiplies the same share of each weight, and Linux puts a page on the node
that first writes it. So a thread that stays on one node reads its weights from that node's memory.
"""

import os
from pathlib import Path

NODES = Path("/sys/devices/system/node")


def cpus_of_threads(threads: int) -> list[list[int]]:
    """Returns the CPUs that each thread may run on. An empty list leaves a thread to the system.

    Neighbouring threads share a node, and nodes get threads in proportion to their usable cores.
    If one node has cores for all the threads, the system places them: other replicas may be there.
    """
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()
    cores: list[list[int]] = []  # for each physical core, the CPUs of its node
    largest = 0
    for node in sorted(NODES.glob("node[0-9]*")):
        found = {int(cpu.name.removeprefix("cpu")): cpu for cpu in node.glob("cpu[0-9]*")}
        cpus = sorted(allowed & found.keys())
        siblings = (found[cpu].glob("topology/thread_siblings_list") for cpu in cpus)
        own = {file.read_text() for files in siblings for file in files}  # a sandbox may hide them
        cores += [cpus] * len(own)
        largest = max(largest, len(own))
    if threads <= largest or largest == len(cores):
        return [[]] * threads
    return [cores[thread * len(cores) // threads] for thread in range(threads)]
