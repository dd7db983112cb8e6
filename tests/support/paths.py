"""The location of the repository."""

from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[2]
STARTUP_DIRECTORY = REPOSITORY_ROOT / "tests" / "support" / "startup"
"""The directory of a `sitecustomize` module that shortens the start of a Python process."""
