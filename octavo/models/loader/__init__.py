"""Finds, downloads and reads a checkpoint."""
