"""Compiles grammars in child processes, each with a time limit.

A small grammar can take hours to compile, or overflow the stack, in native code that a thread
cannot interrupt. In a child process it costs only its own request.

The pool is written here because users would lose something with either of the standard library's:

- When one worker dies, `ProcessPoolExecutor` fails every job in the pool, and
  `multiprocessing.Pool` never answers the lost one. Neither can end a single job. Here one client's
  grammar fails alone, and the exit status tells one that is too complex from a stalled worker.
- Their workers either fork a process that has threads or import the parent's `__main__` again.
- A `ProcessPoolExecutor`'s workers outlive a replica that is killed. These end with their stdin.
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
from octavo.tokenizer.grammar.compiler import GrammarJob, compile_grammar
from octavo.tokenizer.types import OutputSyntax

Compiled = tuple[str, OutputSyntax]
CPU_SECONDS = 5.0  # for one grammar; CPU time, so that a busy machine refuses no more of them
_WALL_SECONDS = 30  # for a worker that is frozen, and so uses no CPU time
_MAX_WORKERS = 4
_CACHED_GRAMMARS = 64


class GrammarWorkers:
    """A pool of compiler processes, with an LRU cache of their results.

    A process starts when none is idle. Use the pool from one event loop.
    """

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_MAX_WORKERS)  # each waits for one process
        self._idle: queue.SimpleQueue[subprocess.Popen[bytes]] = queue.SimpleQueue()
        self._cache: OrderedDict[bytes, Compiled] = OrderedDict()

    async def compile(self, job: GrammarJob) -> Compiled:
        """Runs `compile_grammar` in a worker. A cached grammar does not wait for a free one."""
        message = pickle.dumps((job, CPU_SECONDS))
        if message not in self._cache:
            future = self._threads.submit(self._run_in_worker, message, job.field)
            self._cache[message] = await asyncio.wrap_future(future)
            if len(self._cache) > _CACHED_GRAMMARS:
                self._cache.popitem(last=False)
        self._cache.move_to_end(message)
        return self._cache[message]

    def _run_in_worker(self, message: bytes, field: str) -> Compiled:
        """Sends a pickled job to a worker, and blocks until that answers or dies."""
        worker = self._take_worker()
        assert worker.stdin and worker.stdout
        watchdog = threading.Timer(_WALL_SECONDS, worker.kill)
        watchdog.start()
        try:
            worker.stdin.write(message)
            worker.stdin.flush()
            answer: Compiled | RequestError = pickle.load(worker.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            worker.communicate()
            if worker.returncode == -signal.SIGKILL:
                raise UnavailableError("The grammar compiler stalled. Try again.") from None
            reason = f"{field}: it is too complex to compile"  # it ran out of time or of stack
            raise RequestError(reason, field, "invalid_grammar") from None
        finally:
            watchdog.cancel()
        self._idle.put(worker)
        if isinstance(answer, RequestError):
            raise answer
        return answer

    def _take_worker(self) -> subprocess.Popen[bytes]:
        """Returns an idle worker that is still alive, or starts one."""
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


def _worker_main() -> None:
    """Compiles each job that comes on stdin, and writes its result or error to stdout."""
    with contextlib.suppress(EOFError):
        while True:
            job, seconds = pickle.load(sys.stdin.buffer)
            signal.setitimer(signal.ITIMER_PROF, seconds)  # unhandled, its signal ends the process
            answer: Compiled | RequestError
            try:
                answer = compile_grammar(job)
            except RequestError as error:
                answer = error
            signal.setitimer(signal.ITIMER_PROF, 0)
            pickle.dump(answer, sys.stdout.buffer)
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    _worker_main()
