"""What runs before any route: logging, the API key check, draining and body limits."""
