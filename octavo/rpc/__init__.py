"""Remote procedure calls (RPC) over TCP, for the messages that every request and token causes.

A call through a Ray Serve handle costs its two ends milliseconds of CPU time, and one of these
costs tens of microseconds. Ray Serve still starts, lists, checks and stops the replicas.

    codec       values to msgpack and back; nothing is pickled
    connection  many calls on one socket, with flow control and heartbeats
    server      a replica's port and its methods
    client      connections to servers, and the ways to call a method
"""
