"""Model runners, which turn a scheduled step into a forward pass."""
