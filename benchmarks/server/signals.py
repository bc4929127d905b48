"""Measures recovery from a frozen replica, and draining on SIGTERM, under 16 streams.

python -m benchmarks.server.signals [--octavo PATH]

Each stage of `octavo serve` gets SIGSTOP in turn, and then the server gets SIGTERM.
"""

import os
import signal
import sys
import threading
import time

from benchmarks.common.arguments import make_parser
from benchmarks.common.servers import OCTAVO, serving
from octavo.machine import usable_threads
from tests.support.chaos import STREAMS, chaos_request
from tests.support.replica_process import replica_process
from tests.support.streams import Answer
from tests.support.waiting import until

_TOKENS = 150


def begin(url: str) -> list[Answer]:
    """Starts the streams, each read by a thread of its own."""
    answers = [Answer(chaos_request(number, _TOKENS)) for number in range(STREAMS)]
    for answer in answers:
        threading.Thread(target=answer.read, args=[url], daemon=True).start()
    return answers


def flowing(answers: list[Answer]) -> list[Answer]:
    """Waits until every stream has its first token."""
    until(lambda: all(answer.arrivals for answer in answers))
    return answers


def finished(answers: list[Answer]) -> list[Answer]:
    """Waits until every stream has ended."""
    until(lambda: all(answer.usage or answer.error for answer in answers))
    return answers


def report(event: str, answers: list[Answer], undisturbed: list[Answer], figure: str) -> bool:
    """Prints one line, and returns whether every stream had the text of the undisturbed run."""
    lost = sum(bool(answer.error) for answer in answers)
    differ = sum(a.text != b.text for a, b in zip(answers, undisturbed, strict=True))
    print(f"{event:<20} {figure}; of {len(answers)}, {lost} lost, {differ} differ", flush=True)
    return not (lost or differ)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--octavo", default=OCTAVO[0], help="another checkout's command")
    command = [parser.parse_args().octavo, "serve", "--threads", str(usable_threads())]
    with serving(command) as (url, pid):
        undisturbed, whole = finished(begin(url)), []
        for stage in ("Generator", "Tokenizer", "Detokenizer"):
            # A stream that flows no longer needs the tokenizer, so these begin after it froze.
            answers = [] if stage == "Tokenizer" else flowing(begin(url))
            replica_process(pid, stage).suspend()
            answers = finished(answers or begin(url))
            waits = [a.arrivals[0] - a.sent for a in answers if a.arrivals]
            longest = max([*waits, *(gap for answer in answers for gap in answer.gaps)])
            whole.append(
                report(f"SIGSTOP {stage}", answers, undisturbed, f"stalled {longest:.1f} s")
            )
        answers, start = flowing(begin(url)), time.monotonic()
        still_open = sum(not answer.finish_reason for answer in answers)
        os.kill(pid, signal.SIGTERM)
        finished(answers)
        figure = f"{still_open} open, ended in {time.monotonic() - start:.1f} s"
        whole.append(report("SIGTERM", answers, undisturbed, figure))
    sys.exit(not all(whole))


if __name__ == "__main__":
    main()
