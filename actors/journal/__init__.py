"""The journal: the interface that brokers use to store and query records, and its SQLite backend."""
