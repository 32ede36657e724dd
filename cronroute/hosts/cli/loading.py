"""Imports the user's handler and env."""

import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import cronroute
from cronroute.core.report import explain
from cronroute.errors import CronrouteError, ValidationError
from cronroute.handler import CronHandler

_MACHINERY = (f"{Path(cronroute.__file__).parent}{os.sep}", importlib.__file__, "<frozen ")
_FORMS = "Give a module or a file, as in shop.jobs, shop.jobs:handler or jobs.py:handler."


class BrokenApp(CronrouteError):
    """The user's own code raised. A note holds the traceback, if that helps."""


class App(NamedTuple):
    handler: CronHandler[Any]
    module: ModuleType
    attribute: str


def load_app(target: str) -> App:
    module, attribute = _import(target)
    found = {name: value for name, value in vars(module).items() if is_handler(value)}
    names = " or ".join(f"{target.removesuffix(f':{attribute}')}:{name}" for name in found)
    if not attribute:
        if not found:
            where = getattr(module, "__file__", None) or module.__name__
            raise ValidationError(f"{where} has no CronHandler at its top level. {_FORMS}")
        if len({id(handler) for handler in found.values()}) > 1:
            raise ValidationError(f"{target} has more than one handler: write {names}.")
        attribute = next(iter(found))
    hint = f" Write {names}." if names else ""
    handler = _attribute(module, attribute, hint)
    if not is_handler(handler):
        raise ValidationError(f"{target} is a {type(handler).__name__}, not a CronHandler.{hint}")
    return App(handler, module, attribute)


def is_handler(value: object) -> bool:
    return issubclass(type(value), CronHandler)  # isinstance would wake a lazy proxy


async def load_env(target: str | None) -> Any:
    if target is None:
        return None
    module, attribute = _import(target)
    env: Any = _attribute(module, attribute, "") if attribute else module
    if inspect.isfunction(env) or inspect.ismethod(env):
        with _blaming(f"--env {target} failed"):
            made = env()
            return await made if inspect.isawaitable(made) else made
    return env


def _attribute(module: ModuleType, path: str, hint: str) -> Any:
    try:
        return reduce(getattr, path.split("."), module)
    except AttributeError:
        raise ValidationError(f"{module.__name__} has nothing named {path!r}.{hint}") from None


def _import(target: str) -> tuple[ModuleType, str]:
    if "://" in target or "=" in target:  # either may hold a secret, so it isn't shown
        raise ValidationError(f"APP and --env name Python code, not a URL or a value. {_FORMS}")
    drive, rest = os.path.splitdrive(target.strip())
    place, _, attribute = rest.partition(":")
    if place.endswith(".py") or "/" in place or os.sep in place:
        return _import_file(Path(drive + place).expanduser()), attribute
    if not all(place.split(".")):
        raise ValidationError(f"{target!r:.60} names no module. {_FORMS}")
    sys.path.insert(0, folder := os.getcwd())
    with _blaming(f"Can't import {place}"):
        try:
            return importlib.import_module(place), attribute
        except ModuleNotFoundError as error:
            if not f"{place}.".startswith(f"{error.name}."):  # one that the app itself imports
                raise
    raise ValidationError(f"There is no module {place!r:.60} in {folder}, or installed. {_FORMS}")


def _import_file(given: Path) -> ModuleType:
    """Under the name that its siblings import it by, so that they all share one handler."""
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
    with _blaming(f"Can't import {given}"):
        if _imports_as(steps, root):
            module = importlib.import_module(".".join(steps))
        else:
            name = f"{'_'.join(steps).replace('.', '_')}_app"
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
    return vars(module) if type(module) is ModuleType else {}  # a lazy module stays unloaded


def _imports_as(steps: list[str], root: Path) -> bool:
    """Not if a name has a dot in it, or another module has it, as with calendar.py."""
    if any("." in step for step in steps) or steps[0] == "__main__":
        return False
    spec = importlib.util.find_spec(steps[0])
    own = root / steps[0] / "__init__.py", root / f"{steps[0]}.py"
    return bool(spec and spec.origin and Path(spec.origin).resolve() in own)


@contextmanager
def _blaming(what: str) -> Iterator[None]:
    """Shows where the user's code raised, without the frames that led to it."""
    try:
        yield
    except (Exception, SystemExit) as error:
        trace = traceback.TracebackException.from_exception(error)
        trace.stack[:] = [f for f in trace.stack[1:] if not f.filename.startswith(_MACHINERY)]
        if isinstance(error, CronrouteError) and trace.stack:
            last = trace.stack[-1]
            raise BrokenApp(f"{last.filename}:{last.lineno}: {error}") from None
        broken = BrokenApp(f"{what}: {explain(error)}")
        broken.add_note("".join(trace.format()))
        raise broken from None
