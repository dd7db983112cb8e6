"""The private members of Pydantic AI that `raybus.llm` depends on."""

import ast
import inspect
import pkgutil
import re
from pathlib import Path

import pytest
from pydantic_ai.durable_exec import BaseDurabilityCapability
from pydantic_ai.models.wrapper import WrapperModel

from raybus.llm import pydantic_ai_internals

MODULE_PATH = Path(pydantic_ai_internals.__file__)


@pytest.mark.parametrize(("name", "expected_signature"), pydantic_ai_internals.PRIVATE_MEMBERS.items())
def test_private_member_has_the_expected_signature(name, expected_signature):
    function = pkgutil.resolve_name(name)
    parameters = inspect.signature(function).parameters.values()
    signature = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])
    assert f"{'async ' * inspect.iscoroutinefunction(function)}{signature}" == expected_signature


def test_missing_private_member_raises_import_error(monkeypatch):
    monkeypatch.delattr(BaseDurabilityCapability, "_find_model_id")
    with pytest.raises(ImportError, match=r"requires .*_find_model_id, which pydantic-ai \S+ does not have"):
        pydantic_ai_internals.require_private_members()


def find_private_names(path):
    """Return the private modules of Pydantic AI, and private members of its base classes, that `path` uses."""
    base_members = {*dir(BaseDurabilityCapability), *dir(WrapperModel)}
    names = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("pydantic_ai"):
            names.update(node.module.split("."), (alias.name for alias in node.names))
        names |= {getattr(node, "attr", None), getattr(node, "name", None)} & base_members
    return {name for name in names if name.startswith("_") and not name.endswith("__")}


def test_private_members_are_listed_and_used_in_one_module():
    listed_names = {part for name in pydantic_ai_internals.PRIVATE_MEMBERS for part in re.split("[.:]", name)}
    names_by_path = {path: names for path in MODULE_PATH.parent.glob("*.py") if (names := find_private_names(path))}
    assert names_by_path.keys() == {MODULE_PATH}
    assert names_by_path[MODULE_PATH] <= listed_names
