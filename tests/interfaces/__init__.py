"""Tests of the command line, the gateway, reports, graphs, teams and model adapters."""
