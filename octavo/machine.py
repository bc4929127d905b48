"""Measures the cores and memory that this process may use, and tunes its allocator and threads.

The measures respect a container's cgroup limits.
"""

import ctypes
import gc
import importlib.util
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# The GPU tests run with only torch, Triton and transformers installed.
psutil: Any = importlib.util.find_spec("psutil") and importlib.import_module("psutil")

ROOT = Path("/")  # under which /proc and /sys are; tests give another
_PAGE_CACHE = "active_file", "inactive_file"  # in memory.stat
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # mallopt's parameters, from malloc.h


def usable_cores(root: Path = ROOT) -> int:
    """Counts the usable physical cores, since two threads on one core share its vector units."""
    threads = usable_threads(root)
    return min(threads, (psutil and psutil.cpu_count(logical=False)) or threads)


def usable_threads(root: Path = ROOT) -> int:
    """Counts the logical CPUs that the affinity mask and the cgroup's quota allow; at least one."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    for folder in _cgroups(root, "cpu"):
        words = _words(folder / "cpu.max") or [
            *_words(folder / "cpu.cfs_quota_us"),
            *_words(folder / "cpu.cfs_period_us"),
        ]
        if len(words) == 2 and words[0].isdigit():
            cores = min(cores, int(words[0]) // int(words[1]))
    return max(cores, 1)


def free_memory(root: Path = ROOT) -> int:
    """Returns the bytes of host memory that can still be allocated, within the cgroup's limit."""
    if psutil:
        free: int = psutil.virtual_memory().available
    else:
        free = os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for folder in _cgroups(root, "memory"):
        limit = _words(folder / "memory.max") or _words(folder / "memory.limit_in_bytes")
        used = _words(folder / "memory.current") or _words(folder / "memory.usage_in_bytes")
        if not (limit and used and limit[0].isdigit()):
            continue
        # The usage includes cached files, such as the checkpoint, which the kernel gives back.
        words = _words(folder / "memory.stat")
        stat = dict(zip(words[::2], map(int, words[1::2]), strict=False))
        cached = sum(stat.get(f"total_{name}", stat.get(name, 0)) for name in _PAGE_CACHE)
        free = min(free, int(limit[0]) - int(used[0]) + cached)
    return max(free, 0)


def gpu_memory() -> list[int | None]:
    """Returns each NVIDIA GPU's bytes of memory, or None for one that shares the host's."""
    query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    try:
        lines = subprocess.run(query, capture_output=True, check=True, text=True).stdout.split()
    except (OSError, subprocess.CalledProcessError):
        return []
    return [int(mib) << 20 if mib.isdigit() else None for mib in lines]


def interface_of(address: str) -> str | None:
    """Returns the name of the network interface that has an IP address, if one is known."""
    for name, entries in (psutil.net_if_addrs() if psutil else {}).items():
        if any(entry.address == address for entry in entries):
            return str(name)
    return None


def return_freed_memory() -> None:
    """Gives freed memory back to the system. glibc keeps what loading freed unless it is asked."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def reuse_freed_memory() -> None:
    """Makes glibc keep large freed blocks for reuse.

    Torch allocates each result anew, and by default a large one would get fresh pages every time.
    """
    if sys.platform == "linux" and (option := getattr(ctypes.CDLL(None), "mallopt", None)):
        option(_M_MMAP_THRESHOLD, 32 << 20)
        option(_M_TRIM_THRESHOLD, 128 << 20)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Yields the folders of this process's cgroup and of those above it, in cgroups v1 or v2."""
    for line in _words(root / "proc/self/cgroup"):
        _, _, rest = line.partition(":")
        controllers, _, path = rest.partition(":")
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def _words(path: Path) -> list[str]:
    """Returns a file's words, or none if it cannot be read."""
    try:
        return path.read_text().split()
    except OSError:
        return []


def calm_garbage_collector() -> None:
    """Makes collections rare and short, in a process that has finished loading.

    Python's default starts one for each few messages, and a full one stalls every stream.
    """
    gc.freeze()
    gc.set_threshold(20_000)


def prepare_threads() -> None:
    """Sets a replica's GIL switch interval, and the stack size of its new threads.

    The interval is short because the threads share the GIL with an event loop that streams tokens.
    """
    sys.setswitchinterval(0.0005)
    # llguidance recurses once for each link of a chain of rules or $refs, and a platform's
    # stack for threads may be smaller than the one on which the grammar was validated.
    threading.stack_size(256 << 20)
