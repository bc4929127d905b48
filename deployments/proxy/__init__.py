"""The hop between Ray Serve's HTTP proxy and an ingress."""
