"""Finds the operating-system process of a Serve replica."""

import re

import psutil


def replica_process(pid: int, deployment: str) -> psutil.Process:
    """Returns the only replica of `deployment` under the server whose process id is `pid`."""
    processes = psutil.Process(pid).children(recursive=True)
    title = re.compile(rf":{deployment}(\.\w+)?$")  # during a call, Ray appends the method
    (found,) = (p for p in processes if title.search("".join(p.cmdline())))
    return found
