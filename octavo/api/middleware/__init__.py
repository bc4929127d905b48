"""What runs before any route.

From the outside in: CORS (Starlette's own), `request_logging`, `auth` (the API key check, which
first calls `host_check`), `drain`, and `body_limit` (which runs the route through `disconnect`).
"""
