"""The `octavo` command line. main.py lists the commands, and each has its own file or folder.

Every command's module is imported at each start, even for `--help`. So a command imports what is
slow to load (torch, Ray, aiohttp, the models) inside its function.
"""
