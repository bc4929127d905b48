"""Settings, flags, API keys, and the models that they resolve to."""
