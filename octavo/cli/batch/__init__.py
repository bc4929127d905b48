"""`octavo batch`: runs a JSON Lines file of requests against a server, and can resume.

Start at run.py, which calls the other modules in order.
"""
