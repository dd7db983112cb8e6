"""The API of a running app: `System`, `Run`, `Result` and subscriptions."""
