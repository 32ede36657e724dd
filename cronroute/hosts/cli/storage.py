"""Gives a handler that has no store the one that the command line names, or the default."""

import json
import os
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from cronroute.errors import StoreUnavailable, ValidationError
from cronroute.handler import CronHandler
from cronroute.hosts.cli.arguments import STORE_VARIABLE
from cronroute.hosts.cli.loading import App, globals_of
from cronroute.stores import Change, PostgresStore, RedisStore, SQLiteStore, Store
from cronroute.stores.source import resolve_store

DEFAULT = ".cronroute.db"
OWNER_KEY = "cli/app"


async def attach_store(app: App, args: Namespace, *, writes: bool) -> None:
    option = "--store" if args.store is not None else f"${STORE_VARIABLE}"
    given = args.store if args.store is not None else os.environ.get(STORE_VARIABLE)
    if app.handler.store is not None and given is not None:
        raise ValidationError(
            f"The handler has a store of its own, so {option} can't apply. Remove one of them."
        )
    if given is not None:
        app.handler.store = _named(given.strip(), option, args.namespace)
    if args.namespace is not None and "://" not in (given or ""):
        raise ValidationError(
            "--namespace goes with a Redis URL or a PostgreSQL URL in --store"
            f" or ${STORE_VARIABLE}."
        )
    if given is None and app.handler.store is None:
        try:
            app.handler.store = await _default(app, writes)
        except StoreUnavailable as error:
            raise StoreUnavailable(f"{error} Choose another file with --store.") from None


def store_name(handler: CronHandler[Any], env: Any) -> str:
    if handler.store is None:
        return "no store"
    store = resolve_store(handler.store, env)
    # Only these are known to keep passwords out of their repr.
    is_safe = type(store) in (SQLiteStore, PostgresStore, RedisStore)
    return repr(store) if is_safe else type(store).__name__


def _named(text: str, option: str, namespace: str | None) -> Store | None:
    """No message quotes the text, which may hold a password."""
    if text.lower() == "none":
        return None
    if "://" in text and text.lower().startswith(("postgres", "redis", "valkey", "unix")):
        is_postgres = text.lower().startswith("postgres")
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


async def _default(app: App, writes: bool) -> Store:
    """The first app in a folder takes the default file, and any other gets one of its own.

    In one file, they would take each other's `cleanup` for their own and skip it.
    """
    folder, names = _home(app), _names(app)
    ours = json.dumps(names)

    async def is_ours(store: Store) -> bool | None:
        (row,) = await store.read([OWNER_KEY])
        if row is None:
            return None
        theirs = json.loads(row)
        return names[0] in theirs or theirs[0] in names

    first, second = folder / DEFAULT, folder / f".cronroute.{names[0]}.db"
    for path in (first, *sorted(folder.glob(".cronroute.*.db"))):
        if await is_ours(store := SQLiteStore(path)):
            return store
    for path in (first, second):
        store = SQLiteStore(path)
        if writes:
            await store.write([Change({OWNER_KEY: None}, {OWNER_KEY: ours}, {})])
        if await is_ours(store) is not False:
            break
    return store


def _home(app: App) -> Path:
    """The folder that the app is imported from, which is the same wherever the command starts."""
    top = sys.modules[app.module.__name__.partition(".")[0]]
    folder = Path(next(iter(getattr(top, "__path__", ())), None) or top.__file__ or "").parent
    return Path.cwd() if folder.name in ("site-packages", "dist-packages") else folder.resolve()


def _names(app: App) -> list[str]:
    """The handler's name, then those that it has in other modules."""
    others = [
        f"{module}.{name}"
        for module, loaded in list(sys.modules.items())
        for name, value in list(globals_of(loaded).items())
        if value is app.handler
    ]
    return list(dict.fromkeys([f"{app.module.__name__}.{app.attribute}", *others]))
