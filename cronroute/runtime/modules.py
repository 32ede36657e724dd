"""Imports every module of a package."""

from importlib import import_module
from pathlib import Path

from cronroute.errors import ValidationError

importing_for_child = False
"""True while an isolated task's child process imports the task's module."""


def import_tree(package: str) -> None:
    """Import a package and every module under it."""
    if not isinstance(package, str) or not package or package.startswith("."):
        raise ValidationError(
            f'Give a package\'s full name, like "app.tasks", not {package!r:.60}.'
        )
    try:
        root = import_module(package)
    except ModuleNotFoundError as error:
        if not f"{package}.".startswith(f"{error.name}."):
            raise  # the package is there, and one of its own imports isn't
        raise ValidationError(f"There is no package {package!r} to find tasks in.") from None
    # By file, as pkgutil passes over a folder that has no __init__.py.
    for folder in getattr(root, "__path__", ()):
        for path in sorted(Path(folder).rglob("*.py")):
            parts = path.relative_to(folder).with_suffix("").parts
            if parts[-1] != "__main__" and not any("." in part for part in parts):
                import_module(".".join((package, *parts)).removesuffix(".__init__"))
