"""The Ray Serve graph, and the only code that imports Ray."""
