"""The web page (a chat and a live view of the engine), and the replay of recordings in it."""
