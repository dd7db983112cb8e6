"""Starts in-process systems and inspects their results."""

import asyncio
from collections import defaultdict

from raybus import App, testing
from tests.apps.basic import Out


def start_system(*children, journal_directory=None, outputs=(Out,), **options):
    return testing.start(App("test", *children, outputs=outputs, **options), journal=journal_directory)


def create_events():
    """Return a mapping that creates an `asyncio.Event` for each name on first use."""
    return defaultdict(asyncio.Event)


def get_failure_reasons(result):
    return [failure.reason for failure in result.errors]
