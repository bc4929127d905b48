"""The page, and the replay of a recording in it."""
