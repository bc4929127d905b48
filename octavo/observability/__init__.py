"""What operators see: metrics, the request log, events and their recordings."""
