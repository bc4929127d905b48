"""What every replica does first."""

import logging

from deployments import ray_compat


class _ToServe(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        logging.getLogger("ray.serve").handle(record)


def set_up_replica() -> None:
    """Keeps the replica's gRPC port off other interfaces, and sends our log lines to Serve's."""
    ray_compat.bind_grpc_to_node_address()
    # Serve files a replica's standard error as INFO, which its level drops.
    for package in ("octavo", "octavo_kernels"):
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [_ToServe()], False
