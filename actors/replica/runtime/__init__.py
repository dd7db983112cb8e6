"""The implementation of `Context`: asks, steps, replay, quotas and streaming."""
