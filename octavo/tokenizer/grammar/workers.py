"""Writes and tries out grammars in child processes, which a time limit can end.

A small grammar can take hours to convert or compile, in code that a thread cannot be taken out of.
"""

import asyncio
import contextlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

from octavo.errors import RequestError, UnavailableError
from octavo.tokenizer.grammar.compiler import GrammarJob, write_grammar
from octavo.tokenizer.tool_parser import Syntax

Written = tuple[str, Syntax]
CPU_SECONDS = 5.0
_WALL_SECONDS = 30
_WORKERS = 4
_REMEMBERED = 64


class GrammarWorkers:
    """A process starts when none is idle, and ends with its parent."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_WORKERS)
        self._idle: queue.SimpleQueue[subprocess.Popen[bytes]] = queue.SimpleQueue()
        self._recent: OrderedDict[bytes, Written] = OrderedDict()

    async def write(self, job: GrammarJob) -> Written | RequestError:
        message = pickle.dumps((job, CPU_SECONDS))
        if message not in self._recent:
            loop = asyncio.get_running_loop()
            answer = await loop.run_in_executor(self._threads, self._ask, message, job)
            if isinstance(answer, RequestError):
                return answer
            self._recent[message] = answer
            if len(self._recent) > _REMEMBERED:
                self._recent.popitem(last=False)
        self._recent.move_to_end(message)
        return self._recent[message]

    def _ask(self, message: bytes, job: GrammarJob) -> Written | RequestError:
        worker = self._take()
        assert worker.stdin and worker.stdout
        frozen = threading.Timer(_WALL_SECONDS, worker.kill)  # a stopped process uses no CPU time
        frozen.start()
        try:
            worker.stdin.write(message)
            worker.stdin.flush()
            answer: Written | RequestError = pickle.load(worker.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            worker.communicate()
            if worker.returncode == -signal.SIGKILL:
                return UnavailableError("The grammar compiler stalled. Try again.")
            reason = f"{job.field}: it is too complex to compile"  # in time, or on the stack
            return RequestError(reason, job.field, "invalid_grammar")
        finally:
            frozen.cancel()
        self._idle.put(worker)
        return answer

    def _take(self) -> subprocess.Popen[bytes]:
        with contextlib.suppress(queue.Empty):
            while (worker := self._idle.get_nowait()).poll() is not None:
                worker.communicate()
            return worker
        return subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # a panic's message may quote the grammar
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        )


def _serve() -> None:
    with contextlib.suppress(EOFError):
        while True:
            job, seconds = pickle.load(sys.stdin.buffer)
            signal.setitimer(signal.ITIMER_PROF, seconds)  # unhandled, its signal ends the process
            answer: Written | RequestError
            try:
                answer = write_grammar(job)
            except RequestError as error:
                answer = error
            signal.setitimer(signal.ITIMER_PROF, 0)
            pickle.dump(answer, sys.stdout.buffer)
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve()
