"""Tensor parallelism: the all-reduce and the other collectives, and the runner on each rank."""
