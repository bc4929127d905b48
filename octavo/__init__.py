"""A language-model server that runs as a Ray Serve graph."""

__version__ = "0.4.0"
