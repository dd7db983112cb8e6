"""Tests of `raybus.supervision`."""
