"""Filters events down to what one tenant may see: its own requests, and the totals of all."""

from octavo.observability.event_log import Json


def visible_event(event: Json, tenant: str | None) -> Json | None:
    """Returns the event without `tenant` fields, or None if it is about another tenant.

    A `tenant` of None is an admin, who sees every request.
    """
    payload = event["payload"]
    if "tenant" in payload:
        own = _own([payload], tenant)
        return event | {"payload": own[0]} if own else None
    if "generators" in payload:
        return event | {"payload": visible_snapshot(payload, tenant)}
    if "running" in payload:
        return event | {"payload": _visible_generator(payload, tenant)}
    return event


def visible_snapshot(snapshot: Json, tenant: str | None) -> Json:
    generators = [_visible_generator(state, tenant) for state in snapshot["generators"]]
    return snapshot | {"generators": generators}


def _visible_generator(state: Json, tenant: str | None) -> Json:
    running, waiting = _own(state["running"], tenant), _own(state["waiting"], tenant)
    ids = {entry["id"] for entry in running}
    tables = {key: table for key, table in state["tables"].items() if key in ids}
    return state | {"running": running, "waiting": waiting, "tables": tables}


def _own(entries: list[Json], tenant: str | None) -> list[Json]:
    """Returns the entries that `tenant` may see, without their `tenant` fields."""
    return [
        {name: value for name, value in entry.items() if name != "tenant"}
        for entry in entries
        if tenant is None or entry["tenant"] == tenant
    ]
