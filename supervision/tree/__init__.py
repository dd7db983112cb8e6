"""Supervisors at run time."""
