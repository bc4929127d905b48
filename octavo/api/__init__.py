"""The HTTP API: routes, middleware, and a translation for each protocol.

`app.py` builds the application. A request passes through `middleware/` to a route in `routes/`.
A route that generates has a module of `protocols/` translate the body into `GenerationRequest`s,
hands those to `octavo.frontend`, and has the same protocol write the deltas that come back.
"""
