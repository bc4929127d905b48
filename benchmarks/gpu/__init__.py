"""Kernels and engine steps on a GPU."""
