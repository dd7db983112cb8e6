"""What users subclass and decorate: agents, handlers and their context."""
