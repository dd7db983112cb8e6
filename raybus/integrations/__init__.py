"""Adapters that run the agents of other frameworks as durable steps. Each needs its own extra."""
