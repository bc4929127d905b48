"""The API protocols. Each is a pair of pure translations, with no HTTP and no I/O in them.

- In: a pydantic schema (`*Body`, a `GenerationBody`) whose `translate` gives the internal
  `GenerationRequest`s.
- Out: a `Writer`, which turns the internal stream of `Delta`s into JSON or server-sent events.

`GENERATION_ROUTES` in `octavo/api/routes/inference.py` pairs the two under a path.
"""
