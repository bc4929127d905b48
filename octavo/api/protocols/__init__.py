"""The HTTP dialects. Each translates its bodies into requests, and deltas into its answers."""
