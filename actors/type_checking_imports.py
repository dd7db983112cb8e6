"""Evaluates annotations whose names are imported under `if TYPE_CHECKING`."""

import ast
import functools
import linecache
from collections.abc import Callable
from typing import Any

from raybus.actors import type_hints

GLOBAL_NAME = "__raybus_type_checking_imports__"
"""The global that holds the result of `find_imports` in a process that lacks the function's source file."""


def resolve(annotation: object, function: Callable[..., Any], scope: dict[str, Any]) -> Any:
    """Evaluate an annotation of `function` in a copy of `scope`, running only the imports that it needs."""
    imports, scope = dict(find_imports(function)), dict(scope)
    while True:
        try:
            return type_hints.resolve_annotation(annotation, scope)
        except NameError as error:
            if error.name not in imports:
                raise
            exec(imports.pop(error.name), scope)


def find_imports(function: Callable[..., Any]) -> dict[str, str]:
    """Return the import statements under `if TYPE_CHECKING` in `function`'s module, by the name that each binds."""
    imports: dict[str, str] | None = function.__globals__.get(GLOBAL_NAME)
    return _parse_imports(function.__code__.co_filename) if imports is None else imports


@functools.lru_cache(maxsize=256)
def _parse_imports(filename: str) -> dict[str, str]:
    source = "".join(linecache.getlines(filename))
    try:
        statements = ast.parse(source).body if "TYPE_CHECKING" in source else []
    except SyntaxError:  # A notebook cell, or a file that was edited after it was imported.
        return {}
    imports = {}
    for block in statements:
        if isinstance(block, ast.If) and ast.unparse(block.test).rpartition(".")[2] == "TYPE_CHECKING":
            for statement in block.body:
                if isinstance(statement, ast.Import | ast.ImportFrom):
                    for alias in list(statement.names):
                        statement.names = [alias]
                        imports[alias.asname or alias.name.partition(".")[0]] = ast.unparse(statement)
    return imports
