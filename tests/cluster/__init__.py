"""Tests of `raybus.cluster`."""
