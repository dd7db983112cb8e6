import shutil
import subprocess
import sys
import tarfile
import zipfile

import pytest

from tests.support.paths import REPOSITORY_ROOT
from tests.support.processes import run_script

LOWER_PACKAGES = ("actors", "supervision", "cluster")


@pytest.fixture
def checkout(tmp_path):
    checkout_directory = tmp_path / "checkout"
    for name in ("raybus", *LOWER_PACKAGES):
        shutil.copytree(
            REPOSITORY_ROOT / name,
            checkout_directory / name,
            symlinks=True,
            ignore=shutil.ignore_patterns("__pycache__"),
        )
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(REPOSITORY_ROOT / name, checkout_directory)
    return checkout_directory


def build_distribution(source_directory, target):
    process = run_script("-m", "hatchling", "build", "-t", target, cwd=source_directory)
    assert process.returncode == 0, process.stderr
    (distribution_path,) = (source_directory / "dist").glob("*.whl" if target == "wheel" else "*.tar.gz")
    return distribution_path


def read_package_files(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist() if ".dist-info/" not in name}


def test_wheel_from_checkout_or_sdist_contains_every_package_file(checkout, tmp_path):
    expected = {
        f"{'raybus/' * (name in LOWER_PACKAGES)}{path.relative_to(checkout)}": path.read_bytes()
        for name in ("raybus", *LOWER_PACKAGES)
        for path in (checkout / name).rglob("*")
        if path.is_file()
    }
    assert {"raybus/py.typed", *(f"raybus/{name}/__init__.py" for name in LOWER_PACKAGES)} <= expected.keys()
    assert read_package_files(build_distribution(checkout, "wheel")) == expected

    with tarfile.open(build_distribution(checkout, "sdist")) as archive:
        assert all(member.isfile() for member in archive)
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # Debian 12's Python 3.11.2 has none.
        archive.extractall(tmp_path / "sdist")
    (sdist_directory,) = (tmp_path / "sdist").iterdir()
    assert read_package_files(build_distribution(sdist_directory, "wheel")) == expected


def test_import_contracts_apply_through_symbolic_links(checkout):
    (checkout / "raybus/upper_layer.py").write_text("")
    (checkout / "actors/imports_cluster.py").write_text("import raybus.cluster.transport.endpoints")
    (checkout / "supervision/imports_ray.py").write_text("import ray")
    (checkout / "cluster/imports_upper_layer.py").write_text("import raybus.upper_layer")
    (checkout / "cluster/imports_root.py").write_text("import raybus")
    lint_script = "from importlinter.cli import lint_imports_command as lint; lint()"
    process = subprocess.run([sys.executable, "-c", lint_script], cwd=checkout, capture_output=True, text=True)
    assert process.returncode == 1
    for forbidden_import in (
        "raybus.actors.imports_cluster -> raybus.cluster.transport.endpoints",
        "raybus.supervision.imports_ray -> ray",
        "raybus.cluster.imports_upper_layer -> raybus.upper_layer",
        "raybus.cluster.imports_root -> raybus",
    ):
        assert forbidden_import in process.stdout
