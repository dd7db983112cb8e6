"""The in-memory state that the broker derives from its records."""
