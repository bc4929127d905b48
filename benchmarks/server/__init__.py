"""One server: its overhead, and how it holds up under load and faults."""
