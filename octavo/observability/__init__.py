"""What operators see: events, recordings and metrics."""
