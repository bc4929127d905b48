"""Serve files a replica's standard error as INFO, which its level drops. Ours go around."""

import logging


class _ToServe(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        logging.getLogger("ray.serve").handle(record)


def join_serves_log() -> None:
    for package in ("octavo", "octavo_kernels"):
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [_ToServe()], False
