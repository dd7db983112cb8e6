"""Finds and connects to a running app."""
