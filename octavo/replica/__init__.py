"""The insides of a replica, without Ray: above all, what serves one engine to many ingresses.

engine_replica.py joins the engine's thread, the output streams and KV transfer.
"""
