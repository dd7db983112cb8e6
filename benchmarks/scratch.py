"""The temporary directory in which a benchmark stores its journal and input files."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

# /tmp is often a tmpfs, where fsync costs nothing and a durable journal would appear too fast.
_PARENT_DIRECTORY = "/var/tmp"


@contextlib.contextmanager
def create_scratch_directory() -> Iterator[Path]:
    """Yield an empty directory on disk, and delete it on exit."""
    with tempfile.TemporaryDirectory(prefix="raybus-bench-", dir=_PARENT_DIRECTORY) as directory:
        yield Path(directory)
