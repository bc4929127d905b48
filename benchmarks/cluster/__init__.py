"""Several replicas and nodes."""
