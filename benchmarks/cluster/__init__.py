"""Several replicas and nodes, on a Ray cluster that is started on this machine."""
