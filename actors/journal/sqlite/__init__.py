"""The SQLite journal backend."""
