"""The fields and events that several protocols share."""
