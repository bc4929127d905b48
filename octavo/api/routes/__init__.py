"""The HTTP routes: `inference` (every POST), `status` and `observability`."""
