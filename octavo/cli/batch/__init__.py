"""`octavo batch`: runs a JSON Lines file of requests against a server, and can resume."""
