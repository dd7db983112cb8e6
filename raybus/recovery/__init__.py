"""The implementation of `raybus.testing.check_recovery`."""
