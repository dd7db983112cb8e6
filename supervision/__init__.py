"""App specifications, limit and restart policies, the supervision tree and its controller. No module imports Ray."""
