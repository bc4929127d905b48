"""Benchmarks of speed, memory and quality. `python -m benchmarks` lists them.

To add one, put a module in one of the folders. Start its docstring with one line that says what it
measures, then give its `python -m benchmarks.FOLDER.NAME` command on a line of its own.
Benchmarks may import tests/support, but no test imports a benchmark.
"""
