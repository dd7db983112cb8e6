"""Tests of `raybus.actors`."""
