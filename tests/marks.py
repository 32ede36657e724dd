"""Works out what a test needs from the code that it can reach, so no test is marked by hand."""

import inspect
from functools import cache
from types import CodeType

# The mark that a test gets for reaching a helper of each name, or for running one of the programs.
HELPERS = {"find_program": "programs", "sync_playwright": "programs", "valkey_server": "valkey"}
PROGRAMS = {"nginx", "node", "npm", "systemd-analyze"}


def marks_of(item):
    """The marks for a test's function, fixtures and parameters, and the helpers that they use."""
    fixtures = item._fixtureinfo.name2fixturedefs.values()
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    waiting = [item.function, *(each.func for found in fixtures for each in found), *parameters]
    seen, marks = set(), set()
    while waiting:
        helper = waiting.pop()
        helper = helper.__func__ if inspect.ismethod(helper) else helper
        if _is_test_code(helper) and helper not in seen:
            seen.add(helper)
            its_marks, helpers = _uses(helper)
            marks.update(its_marks)
            waiting += helpers
    return marks


def _is_test_code(value):
    is_code = inspect.isfunction(value) or inspect.isclass(value)
    return is_code and (value.__module__ or "").startswith("tests.")


@cache
def _uses(helper):
    """The marks that a function or class earns by itself, and the objects that it names."""
    if inspect.isclass(helper):
        return [], [*vars(helper).values(), *helper.__bases__]
    function = inspect.unwrap(helper)
    codes = list(_with_inner(function.__code__))
    names = {name for code in codes for name in code.co_names}
    found = [function.__globals__.get(name) for name in names]
    for module in [value for value in found if inspect.ismodule(value)]:
        found += map(vars(module).get, names)
    for table in [value for value in found if isinstance(value, dict)]:
        found += table.values()
    texts = [text for code in codes for text in code.co_consts if isinstance(text, str)]
    marks = [HELPERS[name] for name in HELPERS.keys() & {function.__name__, *names}]
    if any(text.partition(" ")[0] in PROGRAMS for text in texts):
        marks.append("programs")
    return marks, found


def _with_inner(code):
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)
