"""`octavo bench`: a load generator for any OpenAI-compatible server.

workloads.py makes the requests, driver.py sends them, and metrics.py computes throughput, TTFT,
TPOT and ITL. The scripts in benchmarks/ use the first two as well.
"""
