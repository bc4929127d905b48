"""Load balancing: which replica takes a request, and when a request is retried on another."""
