"""The files that a deploy ships, and those that a driver keeps."""

import contextlib
import importlib.util
import io
import sys
import zipfile

from raybus.cluster.bootstrap.bundles import create_bundle, replace_modules


def test_files_of_replaced_and_failed_deploys_are_deleted(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    source_directory, cache_directory = tmp_path / "source", tmp_path / "cache"
    source_directory.mkdir()
    for version in range(6):
        (source_directory / "prompt.txt").write_text(str(version))
        with contextlib.suppress(ImportError), replace_modules(create_bundle(str(source_directory)), cache_directory):
            if version > 2:
                raise ImportError
    assert sorted(path.read_text() for path in cache_directory.glob("*/prompt.txt")) == ["2", "5"]


def test_namespace_package_ships_the_file_that_python_imports(tmp_path, monkeypatch):
    for directory_name in ("shadowed", "imported"):
        (package_directory := tmp_path / directory_name / "prompt_library").mkdir(parents=True)
        (package_directory / "greeting.py").write_text(f"SOURCE = {directory_name!r}")
        monkeypatch.syspath_prepend(package_directory.parent)
    package = importlib.util.module_from_spec(importlib.util.find_spec("prompt_library"))
    monkeypatch.setitem(sys.modules, "prompt_library", package)
    with zipfile.ZipFile(io.BytesIO(create_bundle(None))) as archive:
        assert archive.read("prompt_library/greeting.py") == b"SOURCE = 'imported'"
