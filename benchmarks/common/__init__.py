"""Tools and code that the benchmarks share."""
