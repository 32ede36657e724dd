"""Gives a handler that has no store the one that the command line names, or the default."""

import json
import os
import sys
from argparse import Namespace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from cronroute import CronHandler, StoreUnavailable, ValidationError
from cronroute.hosts.cli.arguments import STORE_VARIABLE
from cronroute.hosts.cli.loading import RENAMED_FILE_SUFFIX, App, globals_of, load_env
from cronroute.stores import Change, PostgresStore, RedisStore, SQLiteStore, Store

DEFAULT_FILE = ".cronroute.db"
OWNER_KEY = "cli/app"  # the row that says which app a default file belongs to


async def load_env_and_store(
    app: App, args: Namespace, *, create: bool, required: bool = True
) -> Any:
    """Give the handler its store, and return the value of `--env`.

    `create` allows making the default file, and `required` refuses `--store none`.
    """
    env = await load_env(args.env)
    if args.handler is None:
        await _attach_store(app, args, create)
    if required and app.handler.store is None:
        raise ValidationError("This command needs the store that the tasks run with, not none.")
    return env


async def _attach_store(app: App, args: Namespace, create: bool) -> None:
    option = "--store" if args.store is not None else f"${STORE_VARIABLE}"
    given = args.store if args.store is not None else os.environ.get(STORE_VARIABLE)
    if app.handler.store is not None and given is not None:
        raise ValidationError(
            f"The handler has a store of its own, so {option} can't apply. Remove one of them."
        )
    if given is not None:
        app.handler.store = _store_from_text(given.strip(), option, args.namespace)
    if args.namespace is not None and "://" not in (given or ""):
        raise ValidationError(
            "--namespace goes with a Redis URL or a PostgreSQL URL in --store"
            f" or ${STORE_VARIABLE}."
        )
    if given is None and app.handler.store is None:
        try:
            app.handler.store = await _default_store(app, create)
        except StoreUnavailable as error:
            raise StoreUnavailable(f"{error} Choose another file with --store.") from None


def store_exists(handler: CronHandler[Any], env: Any) -> bool:
    """False if the handler has no store, or a SQLite file that nothing has created yet."""
    store = handler.view.store(env)
    return store.path.exists() if isinstance(store, SQLiteStore) else store is not None


def store_name(handler: CronHandler[Any], env: Any) -> str:
    """The handler's store, in words that are safe to print."""
    if (store := handler.view.store(env)) is None:
        return "no store"
    # Only these are known to keep passwords out of their repr.
    is_safe = type(store) in (SQLiteStore, PostgresStore, RedisStore)
    return repr(store) if is_safe else type(store).__name__


def _store_from_text(text: str, option: str, namespace: str | None) -> Store | None:
    """The store that a URL or a path names. No message quotes it, as it may hold a password."""
    if text.lower() == "none":
        return None
    if "://" in text and text.lower().startswith(("postg", "redis", "valkey", "unix")):
        is_postgres = text.lower().startswith("postg")  # postgres, postgresql or postgis
        if not namespace:
            raise ValidationError(
                f"A {'PostgreSQL' if is_postgres else 'Redis'} store needs --namespace, with your"
                " app's name, so that apps which share the server never suppress each other's"
                " tasks."
            )
        return (PostgresStore if is_postgres else RedisStore)(text, namespace=namespace)
    if not text or ":" in os.path.splitdrive(text)[1]:
        raise ValidationError(
            f"{option} {'is no store that cronroute knows' if text else 'is empty'}. Give a SQLite"
            " file's path (cron.db), a PostgreSQL URL (postgresql://host/database), a Redis URL"
            " (redis://host:6379) or none."
        )
    store = SQLiteStore(text)
    if not store.path.parent.is_dir():
        raise ValidationError(f"{option} is in {store.path.parent}, which doesn't exist.")
    return store


async def _default_store(app: App, create: bool) -> Store:
    """The first app in a folder takes the default file, and any other gets one of its own.

    If they shared a file, and each had a task named `cleanup`, only one of the two would run.
    """
    folder, names = _app_folder(app), _handler_names(app)

    def is_ours(owner: str) -> bool:
        theirs = json.loads(owner)
        return names[0] in theirs or theirs[0] in names

    first, second = folder / DEFAULT_FILE, folder / f".cronroute.{names[0]}.db"
    abandoned = []
    for path in (first, *sorted(folder.glob(".cronroute.*.db"))):
        (owner,) = await (store := SQLiteStore(path)).read([OWNER_KEY])
        if owner and is_ours(owner):
            return store
        if owner and not any(_still_exists(name, app, folder) for name in json.loads(owner)):
            abandoned.append((path, owner))
    # If just one is abandoned, the app was renamed: it keeps its history, pauses and schedules.
    renamed = abandoned if len(abandoned) == 1 else []
    for path, expected in (*renamed, (first, None), (second, None)):
        store = SQLiteStore(path)
        if create:
            await store.write([Change({OWNER_KEY: expected}, {OWNER_KEY: json.dumps(names)}, {})])
        (owner,) = await store.read([OWNER_KEY])
        if owner is None or owner == expected or is_ours(owner):
            break
    return store


def _still_exists(handler_name: str, app: App, folder: Path) -> bool:
    """Whether a handler such as "shop.jobs.handler" may still be there. It imports nothing."""
    *modules, attribute = handler_name.split(".")
    if ".".join(modules) == app.module.__name__:
        return attribute in vars(app.module)
    if modules[0].endswith(RENAMED_FILE_SUFFIX):
        return True
    if not (folder / modules[0]).is_dir():
        return modules[0] in sys.modules or find_spec(modules[0]) is not None
    paths = [folder.joinpath(*modules[:depth]) for depth in range(1, len(modules) + 1)]
    return paths[-1].is_dir() or any(path.with_suffix(".py").exists() for path in paths)


def _app_folder(app: App) -> Path:
    """The folder that the app is imported from, which is the same wherever the command starts."""
    top = sys.modules[app.module.__name__.partition(".")[0]]
    folder = Path(next(iter(getattr(top, "__path__", ())), None) or top.__file__ or "").parent
    return Path.cwd() if folder.name in ("site-packages", "dist-packages") else folder.resolve()


def _handler_names(app: App) -> list[str]:
    """The handler's name, then those that it has in other modules."""
    others = [
        f"{module}.{name}"
        for module, loaded in list(sys.modules.items())
        for name, value in list(globals_of(loaded).items())
        if value is app.handler
    ]
    return list(dict.fromkeys([f"{app.module.__name__}.{app.attribute}", *others]))
