"""Loads the app that `FILE[:app]` names. `FILE` is a path or a dotted module name."""

import contextlib
import importlib.util
import inspect
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from importlib.machinery import PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from click import ClickException

from raybus.actors.errors import RaybusError
from raybus.actors.messages import Message
from raybus.actors.validation import suggest_closest
from raybus.app import App
from raybus.cluster.bootstrap.pickling import register_pickle_by_value

_LOADER_MODULES = (__name__, "contextlib", "importlib", "importlib._bootstrap", "importlib._bootstrap_external")
"""Modules whose frames are removed from the start of a user's traceback."""


class _AppStartIntercepted(BaseException):
    """Stops the execution of a file at its call to `App.start`."""


@contextlib.contextmanager
def _intercept_app_start(file_or_module: str) -> Iterator[list[App]]:
    """Stop user code at its first `App.start`, so that a script without a `__main__` guard can be loaded.

    Yields a list that receives the intercepted app. An error in the user's code becomes a `ClickException`.
    """

    def intercept_start(app: App, *args: object, **kwargs: object) -> NoReturn:
        intercepted_apps.append(app)
        raise _AppStartIntercepted

    intercepted_apps: list[App] = []
    original_start, original_argv = App.start, sys.argv
    App.start, sys.argv = intercept_start, [file_or_module]  # type: ignore[method-assign, assignment]
    try:
        yield intercepted_apps
    except _AppStartIntercepted:
        pass
    except RaybusError:
        raise
    except (Exception, SystemExit) as error:
        user_traceback = error.__traceback__
        while user_traceback and user_traceback.tb_frame.f_globals.get("__name__") in _LOADER_MODULES:
            user_traceback = user_traceback.tb_next
        formatted_traceback = "".join(traceback.format_exception(type(error), error, user_traceback)).rstrip()
        raise ClickException(f"Failed to load {file_or_module}.\n{formatted_traceback}") from None
    finally:
        App.start, sys.argv = original_start, original_argv  # type: ignore[method-assign]


def _find_package_parent(path: Path) -> Path:
    """Return the directory of the file `path` or, if that is a package, of its top-level package."""
    directory = path.parent
    while (directory / "__init__.py").exists() and directory.name.isidentifier():
        directory = directory.parent
    return directory


def _split_target(target: str) -> tuple[str, str]:
    """Return the file or module, and the attribute's name or an empty string."""
    file_or_module, separator, attribute_name = target.rpartition(":")
    return (file_or_module, attribute_name) if separator and attribute_name.isidentifier() else (target, "")


def find_import_root(target: str) -> Path:
    """Return the directory from which the file in `target` imports its sibling modules."""
    return _find_package_parent(_resolve_source_path(_split_target(target)[0]))


def _execute_module(file_or_module: str) -> tuple[ModuleType, list[App]]:
    """Execute a file as `python FILE` or `python -m` would. Return its module, and the app that it starts, if any."""
    path = _resolve_source_path(file_or_module)
    import_root = _find_package_parent(path)
    package_names = list(path.parent.relative_to(import_root).parts)
    sys.path[:0] = dict.fromkeys([str(import_root), str(path.parent)])
    module_name = ".".join([*package_names, re.sub(r"\W", "_", path.stem)]).removesuffix(".__init__")
    if package_names:
        with _intercept_app_start(file_or_module):
            importlib.import_module(".".join(package_names))
        if getattr(sys.modules.get(module_name), "__file__", None) == str(path):  # Its package already imported it.
            return sys.modules[module_name], []
    while module_name in sys.modules or module_name in sys.stdlib_module_names:
        module_name += "_"
    loader = SourceFileLoader(module_name, str(path))
    spec = importlib.util.spec_from_file_location(module_name, path, loader=loader, submodule_search_locations=None)
    assert spec is not None
    module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
    register_pickle_by_value(module)
    with _intercept_app_start(file_or_module) as intercepted_apps:
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return module, intercepted_apps


def _resolve_source_path(file_or_module: str) -> Path:
    """Return the absolute path of a file, or of the source file of a dotted module name."""
    if Path(file_or_module).is_file():
        return Path(file_or_module).resolve()
    if all(name.isidentifier() for name in file_or_module.split(".")) and not file_or_module.endswith(".py"):
        sys.path.insert(0, str(Path.cwd()))
        top_level_name, *submodule_names = file_or_module.split(".")
        spec = importlib.util.find_spec(top_level_name)
        # Unlike `importlib.util.find_spec`, `PathFinder` locates a submodule without executing its package.
        for name in submodule_names:
            spec = spec and PathFinder.find_spec(name, list(spec.submodule_search_locations or ()))
        if spec and spec.origin and spec.origin.endswith(".py"):
            return Path(spec.origin).resolve()
    raise ClickException(f"There is no file or module {file_or_module}. Pass the one that defines the App.")


def _find_app_factory(module: ModuleType, file_or_module: str) -> str:
    """Return the name of the only function of `module` that is annotated to return an `App`, and needs no argument."""

    def is_app_factory(value: object) -> bool:
        if not inspect.isfunction(value) or value.__module__ != module.__name__:
            return False
        signature = inspect.signature(value)
        with contextlib.suppress(TypeError):
            signature.bind()
            return signature.return_annotation in (App, "App", "raybus.App")
        return False

    names = [name for name, value in vars(module).items() if is_app_factory(value)]
    if len(names) != 1:
        example = f"{file_or_module}:{names[0] if names else 'build'}"
        raise ClickException(
            f"{file_or_module} has no top-level App. Name a function that returns one, as in {example}."
        )
    return names[0]


def load_app(target: str) -> App:
    """Return the app that `target` names, as `FILE` or `FILE:attribute`.

    The attribute is an `App`, or a function without parameters that returns or starts one. The default is the
    file's only app, or else its only such function with the return annotation `App`.
    Raises `ClickException` if the file fails to load, or if `target` does not identify exactly one app.
    """
    return load_app_and_module(target)[0]


def load_app_and_module(target: str) -> tuple[App, ModuleType]:
    """Like `load_app`, and also return the module of the file."""
    module, intercepted_apps = _execute_module(_split_target(target)[0])
    return _select_app(target, module, intercepted_apps), module


def find_function(module: ModuleType, name: str) -> Callable[..., Any]:
    """Return the function `name` of `module`, or raise `ClickException`."""
    functions: dict[str, Callable[..., Any]] = {key: value for key, value in vars(module).items() if callable(value)}
    if name not in functions:
        hint = suggest_closest(name, functions) or " Define it there, or import it."
        raise ClickException(f"{Path(module.__file__ or '').name} has no function {name!r}.{hint}")
    return functions[name]


def find_message_type(app: App, name: str) -> type[Message]:
    """Return the message class of `app` that has the class name or the topic `name`, or raise `ClickException`."""
    types_by_name = {message_type.__name__: message_type for message_type in app.spec.message_types.values()}
    if (message_type := types_by_name.get(name) or app.spec.message_types.get(name)) is None:
        hint = suggest_closest(name, types_by_name) or f" It has {', '.join(types_by_name) or 'none'}."
        raise ClickException(f"The app {app.name!r} has no message type {name!r}.{hint}")
    return message_type


def _select_app(target: str, module: ModuleType, intercepted_apps: list[App]) -> App:
    file_or_module, attribute_name = _split_target(target)
    if not attribute_name and intercepted_apps:
        return intercepted_apps[0]
    apps_by_name = {name: value for name, value in vars(module).items() if isinstance(value, App)}
    if not attribute_name:
        if "app" in apps_by_name or len(set(apps_by_name.values())) == 1:
            return apps_by_name.get("app") or next(iter(apps_by_name.values()))
        if apps_by_name:
            choices = ", ".join(f"{file_or_module}:{name}" for name in apps_by_name)
            raise ClickException(f"{file_or_module} defines several apps. Name one: {choices}.")
        attribute_name = _find_app_factory(module, file_or_module)
    if not hasattr(module, attribute_name):
        hint = suggest_closest(attribute_name, apps_by_name)
        raise ClickException(f"{file_or_module} has no attribute {attribute_name!r}.{hint}")
    value = getattr(module, attribute_name)
    if inspect.isfunction(value) and not inspect.iscoroutinefunction(value):
        with _intercept_app_start(file_or_module) as intercepted_apps:
            value = value()
        value = intercepted_apps[0] if intercepted_apps else value
    if not isinstance(value, App):
        raise ClickException(f"{target} must be an App or a function that returns one, got {type(value).__name__}.")
    return value
