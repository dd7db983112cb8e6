"""Ships source files with a deploy. A module is pickled by reference, so its node would otherwise use an old copy.

A bundle is a zip archive. It travels with each replica's assignment, which needs no `runtime_env` and no upload.
"""

import contextlib
import hashlib
import importlib
import io
import os
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

from raybus.actors.errors import TooLarge
from raybus.actors.journal.location import JOB_DIRECTORY_PATTERN
from raybus.actors.journal.sqlite.manifest import MANIFEST_FILE_NAME
from raybus.cluster.bootstrap.ray_connection import is_installed_path

MAX_BUNDLE_BYTES = 100 * 2**20
_EXCLUDED_NAMES = {"__pycache__", "node_modules"}
_ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta")
_FRAMEWORK_PACKAGES = {"raybus", "__main__", "__mp_main__"}

_lock_descriptors: dict[Path, int] = {}
"""For each extracted bundle that this process uses, the descriptor whose shared lock prevents its deletion."""


def _iter_files(path: Path) -> Iterator[Path]:
    """Yield the files under `path`, except hidden ones, caches, Python environments and journals."""
    if path.name.startswith(".") or path.name in _EXCLUDED_NAMES:
        return
    if path.is_file():
        yield path
    elif path.is_dir() and not path.parent.resolve().is_relative_to(path.resolve()):  # A link can form a cycle.
        is_journal = (path / MANIFEST_FILE_NAME).exists() and any(path.glob("shard-*.db"))
        if not is_journal and not any((path / marker).exists() for marker in _ENVIRONMENT_MARKERS):
            for child in sorted(path.iterdir()):
                yield from _iter_files(child)


def _list_imported_sources() -> list[Path]:
    """Return the top-level modules and packages that this process has imported from outside its installation."""
    paths: list[Path] = []
    for name, module in list(sys.modules.items()):
        spec = getattr(module, "__spec__", None)
        if spec and "." not in name and name not in _FRAMEWORK_PACKAGES and spec.name == name:
            locations = spec.submodule_search_locations or ([spec.origin] if spec.has_location else [])
            paths += (Path(location) for location in locations if Path(location).name.partition(".")[0] == name)
    return [path for path in paths if not is_installed_path(path)]


def create_bundle(directory: str | None) -> bytes:
    """Return the contents of `directory`, or by default the user's imported modules and packages.

    Raises `TooLarge` beyond `MAX_BUNDLE_BYTES`.
    """
    roots = _list_imported_sources() if directory is None else sorted(Path(directory).iterdir())
    buffer, total_bytes, names = io.BytesIO(), 0, set[Path]()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as archive:
        for root in roots:
            for path in _iter_files(root) if root.name not in _FRAMEWORK_PACKAGES else ():
                # A namespace package has a location for each entry of `sys.path`, and Python imports from the first.
                if (name := path.relative_to(root.parent)) in names:
                    continue
                names.add(name)
                if (total_bytes := total_bytes + path.stat().st_size) > MAX_BUNDLE_BYTES:
                    raise TooLarge(
                        f"The files to deploy exceed {MAX_BUNDLE_BYTES // 2**20} MiB at {path}. "
                        "Move data and models out of the code's directory."
                    )
                archive.write(path, name)
    return buffer.getvalue()


def _extract_bundle(bundle: bytes, cache_directory: Path) -> Path:
    """Return the directory with the files of `bundle`, and lock it. Delete those that no process has locked."""
    import fcntl  # Shared locks are not portable, and only a deploy needs them.

    directory = cache_directory / hashlib.sha256(bundle).hexdigest()[:32]
    cache_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    with FileLock(cache_directory / ".lock"):
        if not directory.exists():
            temporary_directory = tempfile.mkdtemp(dir=cache_directory)
            with zipfile.ZipFile(io.BytesIO(bundle)) as archive:
                for member in archive.infolist():
                    os.chmod(archive.extract(member, temporary_directory), member.external_attr >> 16 & 0o555)
            os.rename(temporary_directory, directory)
        if directory not in _lock_descriptors:
            _lock_descriptors[directory] = os.open(directory, os.O_RDONLY)
            fcntl.flock(_lock_descriptors[directory], fcntl.LOCK_SH)
        for other_directory in cache_directory.glob("*/"):
            descriptor = os.open(other_directory, os.O_RDONLY)
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(other_directory, ignore_errors=True)
            os.close(descriptor)
    return directory


def install_bundle(bundle: bytes, cache_directory: Path) -> None:
    """Make this worker import from `bundle`. In a Ray job, it also replaces the job's working directory."""
    directory = _extract_bundle(bundle, cache_directory)
    sys.path.insert(0, str(directory))
    if JOB_DIRECTORY_PATTERN.match(os.getcwd()):
        os.chdir(directory)


@contextlib.contextmanager
def replace_modules(bundle: bytes, cache_directory: Path) -> Iterator[None]:
    """Make later imports of the modules in `bundle` load them from it, unless the block raises.

    Objects that were created from the previous modules keep working.
    """
    directory = _extract_bundle(bundle, cache_directory)
    names = {
        path.name.partition(".")[0]
        for path in directory.iterdir()
        if path.suffix == ".py" or (path.is_dir() and any(path.rglob("*.py")))
    }
    # A file that shadows an installed module does so in the workers too, which import raybus before the bundle.
    names -= {name for name in names if _is_installed_module(name)}

    def remove_modules() -> dict[str, object]:
        importlib.invalidate_caches()
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in names}

    previous_modules, previous_path = remove_modules(), sys.path[:]
    sys.path[:] = [str(directory), *(entry for entry in sys.path if Path(entry).parent != cache_directory)]
    try:
        yield
    except BaseException:
        remove_modules()
        sys.modules.update(previous_modules)  # type: ignore[arg-type]
        sys.path[:] = previous_path
        raise
    finally:
        for unused_directory in [path for path in _lock_descriptors if str(path) not in sys.path]:
            os.close(_lock_descriptors.pop(unused_directory))


def _is_installed_module(name: str) -> bool:
    path = getattr(sys.modules.get(name), "__file__", None)
    return name in sys.stdlib_module_names or (path is not None and is_installed_path(Path(path)))
