"""Imports the user's handler and env."""

import importlib.util
import inspect
import os
import sys
import traceback
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import cronroute
from cronroute import CronHandler, CronrouteError, ValidationError
from cronroute.runtime.failures import explain

_IMPORT_MACHINERY = (f"{Path(cronroute.__file__).parent}{os.sep}", importlib.__file__, "<frozen ")
RENAMED_FILE_SUFFIX = "_app"  # for a file such as calendar.py, whose own name is taken
_HOW_TO_NAME = "Give a module or a file, as in shop.jobs, shop.jobs:handler or jobs.py:handler."


class BrokenApp(CronrouteError):
    """The user's own code raised. Any traceback worth showing is attached as a note."""


class App(NamedTuple):
    """The user's handler, with the module that it was found in and its name there."""

    handler: CronHandler[Any]
    module: ModuleType
    attribute: str


def load_app(args: Namespace) -> App:
    """The handler that `main` was given, or else the one that APP names.

    Raises:
        BrokenApp: Importing it raised.
        ValidationError: It doesn't exist, or doesn't have exactly one handler.
    """
    if args.handler is not None:
        return App(args.handler, sys.modules["__main__"], "handler")
    target = args.app
    module, attribute = _import(target)
    found = {name: value for name, value in vars(module).items() if _is_handler(value)}
    names = " or ".join(f"{target.removesuffix(f':{attribute}')}:{name}" for name in found)
    if not attribute:
        if not found:
            where = getattr(module, "__file__", None) or module.__name__
            raise ValidationError(f"{where} has no CronHandler at its top level. {_HOW_TO_NAME}")
        if len({id(handler) for handler in found.values()}) > 1:
            raise ValidationError(f"{target} has more than one handler: write {names}.")
        attribute = next(iter(found))
    hint = f" Write {names}." if names else ""
    handler = _attribute(module, attribute, hint)
    if not _is_handler(handler):
        raise ValidationError(f"{target} is a {type(handler).__name__}, not a CronHandler.{hint}")
    return App(handler, module, attribute)


def _is_handler(value: object) -> bool:
    return issubclass(type(value), CronHandler)  # isinstance would evaluate a lazy object


async def load_env(target: str | None) -> Any:
    """The object that `--env` names or, if that is a function, what it returns."""
    if target is None:
        return None
    module, attribute = _import(target)
    env: Any = _attribute(module, attribute, "") if attribute else module
    if inspect.isfunction(env) or inspect.ismethod(env):
        with _as_broken_app(f"--env {target} failed"):
            made = env()
            return await made if inspect.isawaitable(made) else made
    return env


def _attribute(module: ModuleType, path: str, hint: str) -> Any:
    try:
        return reduce(getattr, path.split("."), module)
    except AttributeError:
        raise ValidationError(f"{module.__name__} has nothing named {path!r}.{hint}") from None


def _import(target: str) -> tuple[ModuleType, str]:
    """The module or file in "shop.jobs" or "jobs.py:handler", and any name after the colon."""
    if "://" in target or "=" in target:  # either may hold a secret, so it isn't shown
        raise ValidationError(
            f"APP and --env name Python code, not a URL or a value. {_HOW_TO_NAME}"
        )
    drive, rest = os.path.splitdrive(target.strip())
    place, _, attribute = rest.partition(":")
    if place.endswith(".py") or "/" in place or os.sep in place:
        return _import_file(Path(drive + place).expanduser()), attribute
    if not all(place.split(".")):
        raise ValidationError(f"{target!r:.60} names no module. {_HOW_TO_NAME}")
    sys.path.insert(0, folder := os.getcwd())
    with _as_broken_app(f"Can't import {place}"):
        try:
            return importlib.import_module(place), attribute
        except ModuleNotFoundError as error:
            if not f"{place}.".startswith(f"{error.name}."):  # one that the app itself imports
                raise
    raise ValidationError(
        f"There is no module {place!r:.60} in {folder}, or installed. {_HOW_TO_NAME}"
    )


def _import_file(given: Path) -> ModuleType:
    """Import a file under the name that its siblings use for it, so they all share one handler."""
    path = given / "__init__.py" if given.is_dir() else Path(f"{given}".removesuffix(".py") + ".py")
    if not path.is_file():
        raise ValidationError(f"There is no file {path.absolute()}.")
    path = path.resolve()
    root = next(folder for folder in path.parents if not (folder / "__init__.py").is_file())
    steps = [step for step in path.relative_to(root).with_suffix("").parts if step != "__init__"]
    if path.is_relative_to(Path.cwd()):  # any other folder may hold a stranger's modules
        sys.path.insert(0, os.getcwd())
    sys.path.insert(0, str(root))
    sys.path.append(str(path.parent))
    with _as_broken_app(f"Can't import {given}"):
        if _imports_as(steps, root):
            module = importlib.import_module(".".join(steps))
        else:
            name = f"{'_'.join(steps).replace('.', '_')}{RENAMED_FILE_SUFFIX}"
            spec = importlib.util.spec_from_file_location(name, path)
            assert spec and spec.loader
            module = sys.modules[name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
    for name, other in list(sys.modules.items()):
        if other is not module and globals_of(other).get("__file__") == str(path):
            raise ValidationError(
                f"{given} was imported a second time, as {name}, which splits its tasks between"
                f" two handlers. Write {name} in place of the file's path."
            )
    return module


def globals_of(module: object) -> dict[str, Any]:
    """A module's variables, or none for a lazy module, which reading them would load."""
    return vars(module) if type(module) is ModuleType else {}


def _imports_as(steps: list[str], root: Path) -> bool:
    """Whether `import` reaches the file by its name. It doesn't for calendar.py or my.jobs.py."""
    if any("." in step for step in steps) or steps[0] == "__main__":
        return False
    spec = importlib.util.find_spec(steps[0])
    own = root / steps[0] / "__init__.py", root / f"{steps[0]}.py"
    return bool(spec and spec.origin and Path(spec.origin).resolve() in own)


@contextmanager
def _as_broken_app(what: str) -> Iterator[None]:
    """Turn an error in the user's code into BrokenApp, with only their part of its traceback."""
    try:
        yield
    except (Exception, SystemExit) as error:
        trace = traceback.TracebackException.from_exception(error)
        trace.stack[:] = [
            f for f in trace.stack[1:] if not f.filename.startswith(_IMPORT_MACHINERY)
        ]
        if isinstance(error, CronrouteError) and trace.stack:
            last = trace.stack[-1]
            raise BrokenApp(f"{last.filename}:{last.lineno}: {error}") from None
        broken = BrokenApp(f"{what}: {explain(error)}")
        broken.add_note("".join(trace.format()))
        raise broken from None
