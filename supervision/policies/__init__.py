"""Decisions without I/O: limits, deadlocks, poison messages, restarts and autoscaling."""
