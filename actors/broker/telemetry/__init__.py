"""Spans and metrics, which a broker derives from its records."""
