"""What became of each request, for the request log, the metrics and the events."""

import asyncio
import datetime
import json
import logging
import time
from collections.abc import Awaitable, Callable

from octavo.config.api_keys import ANYONE
from octavo.engine.types import Output
from octavo.errors import RequestError
from octavo.frontend.types import Delta, Generation, Usage
from octavo.observability import metrics
from octavo.observability.event_log import EventLog, Json
from octavo.observability.metrics_aggregator import Finished, MetricsReporter, MetricsUpdate, Totals
from octavo.observability.request_log import RequestLogFile

request_log = logging.getLogger("octavo.requests")
request_log.setLevel(logging.INFO)
CLIENT_CLOSED = 499  # the status of a request whose client went away


class StatLogger:
    """An ingress's open requests."""

    def __init__(
        self,
        journal: EventLog,
        post: Callable[[MetricsUpdate], Awaitable[Totals]],
        shows_text: bool,
    ) -> None:
        self.journal, self.shows_text = journal, shows_text
        self.books = MetricsReporter(post, self._settle)
        self.open: set[RequestStats] = set()

    def log_to(self, path: str) -> None:
        """Sends the request log to a file, and counts the lines that cannot be written."""
        loop = asyncio.get_running_loop()
        file = RequestLogFile(
            path, lambda lines: loop.call_soon_threadsafe(self._count_lost, lines)
        )
        request_log.handlers, request_log.propagate = [file], False

    def _count_lost(self, lines: int) -> None:
        metrics.LOST_LOG_LINES.add(self.books.sheet.counts, "", lines)
        self.books.wake()

    def _settle(self) -> int:
        for request_stats in self.open:
            request_stats.settle()
        return len(self.open)


class RequestStats:
    """Times are by this ingress's clock. With no `stat_logger`, it is counted nowhere."""

    def __init__(self, stat_logger: StatLogger | None = None) -> None:
        self.model, self.replica, self.caller = "", "", ANYONE
        self.error: RequestError | None = None
        self._stat_logger, self._arrived = stat_logger, time.monotonic()
        self._generation: Generation | None = None
        self._usage = self._counted = Usage(0)
        self._tokenized: float | None = None
        self._placed: float | None = None
        self._first: float | None = None  # its first output, and its last
        self._last = self._prefill = 0.0
        self._written: float | None = None
        self._heard: dict[str, tuple[float, int]] = {}  # of each sequence: when, and preemptions
        self._preemptions = self._failovers = 0
        self._is_placed = False
        self._reason: str | None = None
        if stat_logger:
            stat_logger.open.add(self)
            stat_logger.books.wake()

    def tokenized(self, generation: Generation, choices: int) -> None:
        self._generation, self._tokenized = generation, time.monotonic()
        if journal := self._watched():
            sizes = {"prompt_tokens": generation.usage.prompt_tokens, "choices": choices}
            journal.add("request", self._names | {"model": self.model} | sizes)

    def placed(self, replica: str) -> None:
        self.replica, self._placed = replica, self._placed or time.monotonic()
        self._is_placed = True

    def heard(self, output: Output) -> None:
        now = self._last = time.monotonic()
        if self._first is None:
            self._first, self._prefill = now, output.prefill_seconds
        before, preemptions = self._heard.get(output.id, (None, 0))
        self._heard[output.id] = now, output.preemptions
        self._preemptions += (preempted := max(0, output.preemptions - preemptions))
        if self._stat_logger:
            counts, tokens = self._stat_logger.books.sheet.counts, len(output.tokens)
            metrics.PREEMPTIONS.add(counts, self.model, preempted)
            if before and tokens:
                metrics.BETWEEN.add(counts, self.model, (now - before) / tokens, tokens)
            elif self._first == now:
                metrics.FIRST_TOKEN.add(counts, self.model, now - self._arrived)

    def wrote(self, delta: Delta) -> None:
        if delta.finish_reason:
            self._reason, self._written = delta.finish_reason, time.monotonic()
        if self._stat_logger and self._stat_logger.shows_text and (journal := self._watched()):
            text = "".join(piece.text for piece in delta.pieces)
            journal.add("text", self._names | {"index": delta.index, "text": text})

    def lost(self, generated: int) -> None:
        """A request that no generator had taken yet has nothing to fail over from."""
        if not (self._stat_logger and self._is_placed):
            return
        self._failovers, self._is_placed = self._failovers + 1, False
        metrics.FAILOVERS.add(self._stat_logger.books.sheet.counts, self.model)
        if journal := self._watched():
            names = self._names | {"model": self.model, "replica": self.replica}
            journal.add("failover", names | {"generated_tokens": generated})

    def embedded(self, tokens: int) -> None:
        self._usage, self._reason = Usage(tokens), "stop"

    def settle(self) -> None:
        """Counts the tokens since it last did. A prompt counts once its answer has begun."""
        if self._generation and (self._first or self._written):
            self._usage = self._generation.usage
        if not self._stat_logger or self._usage == self._counted:
            return
        prompt, generated, cached, _ = map(int.__sub__, self._usage, self._counted)
        counts, self._counted = self._stat_logger.books.sheet.counts, self._usage
        metrics.PROMPT.add(counts, self.model, prompt)
        metrics.GENERATED.add(counts, self.model, generated)
        metrics.QUERIES.add(counts, self.model, prompt if self._generation else 0)
        metrics.HITS.add(counts, self.model, max(cached, 0))

    @property
    def failure(self) -> RequestError | None:
        return self.error or (self._generation.error if self._generation else None)

    def close(self, status: int, about: Json) -> None:
        """`about` is for the log alone, since it has the client's own words."""
        self.settle()
        error = self.failure
        reason = "abort" if status == CLIENT_CLOSED else "error" if status >= 400 else self._reason
        seconds = self._seconds()
        summary = {
            "request": self._id,
            "model": self.model or None,
            "replica": self.replica or None,
            "finish_reason": reason,
            "prompt_tokens": self._usage.prompt_tokens,
            "cached_tokens": self._usage.cached_tokens,
            "completion_tokens": self._usage.completion_tokens,
            "preemptions": self._preemptions,
            "failovers": self._failovers,
            "seconds": {name: None if s is None else round(s, 4) for name, s in seconds.items()},
        }
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
        outcome = {"status": status, "error": error.code if error else None}
        request_log.info("%s", json.dumps({"time": now} | about | outcome | summary))
        if self._stat_logger:
            self._stat_logger.open.remove(self)
            self._count(self._stat_logger.books, status, reason, seconds)
            if self._generation and (journal := self._watched()):
                journal.add("finish", self._names | summary)

    @property
    def _id(self) -> str | None:
        return self._generation.id if self._generation else None

    @property
    def _names(self) -> Json:
        return {"request": self._id, "tenant": self.caller.tenant}

    def _watched(self) -> EventLog | None:
        return (
            self._stat_logger.journal
            if self._stat_logger and self._stat_logger.journal.watched
            else None
        )

    def _seconds(self) -> dict[str, float | None]:
        now, arrived, tokenized = time.monotonic(), self._arrived, self._tokenized
        found: dict[str, float | None] = dict.fromkeys([*metrics.STAGES, "first_token"])
        if tokenized:
            # Tokens may overtake their receipt.
            begun = max(tokenized, self._first - self._prefill) if self._first else now
            placed = min(self._placed or begun, begun)
            found |= {"tokenize": tokenized - arrived, "route": placed - tokenized}
            found["queue"] = begun - placed if self._placed or self._first else None
            if self._first:
                found |= {"prefill": self._first - begun, "first_token": self._first - arrived}
                found["decode"] = self._last - self._first
                found["detokenize"] = self._written and max(0, self._written - self._last)
        return found | {"total": now - arrived}

    def _count(
        self,
        books: MetricsReporter,
        status: int,
        reason: str | None,
        seconds: dict[str, float | None],
    ) -> None:
        sheet, model, total = books.sheet, self.model, seconds["total"] or 0
        sheet.requests += 1
        metrics.REQUESTS.add(sheet.counts, model, value=str(status))
        if reason != "error" and model:
            kind = reason if reason in metrics.SUCCESSES.values else "stop"
            metrics.SUCCESSES.add(sheet.counts, model, value=kind)
        if status < 400:
            metrics.LATENCY.add(sheet.counts, model, total)
            sheet.recent.append(Finished(total, self._usage.completion_tokens / (total or 1)))
        if (queued := seconds["queue"]) is not None:
            metrics.QUEUE.add(sheet.counts, model, queued)
        for stage in metrics.STAGES:
            metrics.STAGE.add(sheet.counts, model, seconds[stage] or 0, stage)
        books.wake()
