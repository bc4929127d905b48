"""The Python API: the server's front end and engine in the caller's process, with no Ray."""
