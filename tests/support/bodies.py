"""Reads a request's body as a route does."""

from octavo.api.body import read_json, validate


def parse(schema, body):
    return validate(schema, read_json(body))
