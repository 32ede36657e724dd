"""What an editor's hover shows: every public name has a docstring, and its examples run."""

import doctest
import inspect
import pkgutil
from functools import cached_property
from importlib import import_module

import cronroute

MODULES = [
    each.name
    for each in pkgutil.walk_packages(cronroute.__path__, "cronroute.")
    if not each.name.endswith("__main__")
]


def public_objects():
    for package in ("", ".stores", ".testing", ".hosts.web"):
        module = import_module(f"cronroute{package}")
        yield from (getattr(module, name) for name in module.__all__)
    handler = cronroute.CronHandler()
    yield from (type(each) for each in (handler.schedules, handler.view, cronroute.cron()))


def members(kind):
    for base in kind.__mro__:
        if base.__module__.startswith("cronroute"):
            for name, member in vars(base).items():
                is_code = inspect.isfunction(member) or isinstance(
                    member, property | cached_property
                )
                if is_code and not name.startswith(("_", "test_")):
                    yield f"{kind.__name__}.{name}", getattr(kind, name)


def test_every_public_function_class_and_method_has_a_docstring():
    found = {}
    for each in public_objects():
        if inspect.isclass(each) or inspect.isfunction(each):
            found[each.__name__] = each
        if inspect.isclass(each):
            found.update(members(each))
    assert len(found) > 150
    assert [name for name, each in found.items() if not inspect.getdoc(each)] == []


def test_their_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    results = {name: doctest.testmod(import_module(name), optionflags=flags) for name in MODULES}
    assert [name for name, result in results.items() if result.failed] == []
    assert sum(result.attempted for result in results.values()) > 50
