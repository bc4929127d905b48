"""What the protocols share: base classes, request fields, and the parts of a chat history."""
