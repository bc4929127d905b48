"""The server's configuration. Start at settings.py, which declares every setting.

flags.py turns the settings into flags, and served_model.py resolves them against a model's files.
"""
