"""The site's one handler and its store, made from the settings CRONROUTE and DATABASES."""

import inspect
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote, urlsplit

from django import conf
from django.core import mail
from django.core.exceptions import ImproperlyConfigured
from django.db import DEFAULT_DB_ALIAS, connections
from django.utils.functional import LazyObject

from cronroute import CronHandler, MissingDependency, ValidationError
from cronroute.stores import MemoryStore, PostgresStore, SQLiteStore, Store

if TYPE_CHECKING:
    from cronroute.sync import SyncHandler


class DjangoHandler(CronHandler[Any]):
    """A CronHandler whose options, zone and store come from Django's settings."""

    def __init__(self) -> None:
        options = _read_options()
        package = (conf.settings.SETTINGS_MODULE or "").partition(".")[0]
        self.database = DatabaseStore(
            options.pop("database", DEFAULT_DB_ALIAS), options.pop("namespace", package)
        )
        options.setdefault("timezone", conf.settings.TIME_ZONE or "UTC")
        options.setdefault("store", self.database)
        try:
            super().__init__(**options)
        except ValidationError as error:
            raise ImproperlyConfigured(f"The CRONROUTE setting is wrong: {error}") from None

    @property
    def sync(self) -> "SyncHandler[Any]":
        """The blocking calls. A change to a schedule joins the `atomic()` that it is made in."""
        from cronroute.hosts.django.transactions import commit_for_test

        commit_for_test(self.database.alias)
        return self._sync

    @cached_property
    def schedules(self) -> Any:
        """The stored schedules. Under `async_to_sync`, a change joins the caller's `atomic()`."""
        from cronroute.hosts.django.transactions import AsyncSchedules

        return AsyncSchedules(super().schedules, self)

    @cached_property
    def _sync(self) -> "SyncHandler[Any]":
        from cronroute.hosts.django.transactions import join_atomic_blocks
        from cronroute.sync import SyncHandler, SyncSchedules

        sync = SyncHandler(self)
        sync.schedules = SyncSchedules(super().schedules)
        join_atomic_blocks(sync.schedules, self.database.alias)
        return sync


def _read_options() -> dict[str, Any]:
    options = getattr(conf.settings, "CRONROUTE", {})
    known = ["DATABASE", "NAMESPACE", *map(str.upper, inspect.signature(CronHandler).parameters)]
    if not isinstance(options, dict):
        raise ImproperlyConfigured(f"CRONROUTE is a dict, not a {type(options).__name__}.")
    for name in options:
        if name not in known:
            raise ImproperlyConfigured(
                f"CRONROUTE has no option {name!r}. Its options are {', '.join(known)}."
            )
    return {name.lower(): value for name, value in options.items()}


class DatabaseStore:
    """A function that gives the store. It follows DATABASES, which Django's tests change."""

    def __init__(self, alias: str, namespace: str) -> None:
        if alias not in connections:
            raise ImproperlyConfigured(f"CRONROUTE's DATABASE, {alias!r}, isn't in DATABASES.")
        self.alias = alias
        self._namespace = namespace
        self._live_name = connections.settings[alias]["NAME"]
        self._stores: dict[str, Store] = {}

    def __call__(self, env: object = None) -> Store:
        database = connections.settings[self.alias]
        # Only tests have an outbox. They get a test database only if one of them asks for it.
        is_test_on_live_data = hasattr(mail, "outbox") and database["NAME"] == self._live_name
        key = "memory" if is_test_on_live_data else repr(database)
        if key not in self._stores:
            self._stores.setdefault(key, MemoryStore() if is_test_on_live_data else self._open())
        return self._stores[key]

    def disconnect_before_tests_end(self) -> None:
        """PostgreSQL won't drop a test database that is in use, and Django sends no signal."""
        creation: Any = connections[self.alias].creation
        destroy_test_db = creation.destroy_test_db

        def disconnect_and_destroy(*args: Any, **options: Any) -> None:
            for store in self._stores.values():
                if isinstance(store, PostgresStore):
                    store.close()
            destroy_test_db(*args, **options)

        creation.destroy_test_db = disconnect_and_destroy

    def _open(self) -> Store:
        database: Any = connections[self.alias]
        if database.vendor == "sqlite":
            return MemoryStore() if database.is_in_memory_db() else SQLiteStore(_beside(database))
        if database.vendor != "postgresql":
            raise ImproperlyConfigured(
                f"cronroute can keep its records in PostgreSQL or SQLite, but the database"
                f" {self.alias!r} is {database.display_name}. Name another store, as in"
                ' CRONROUTE = {"STORE": RedisStore(url, namespace="shop")}.'
            )
        if not self._namespace:
            raise ImproperlyConfigured('Name your site, as in CRONROUTE = {"NAMESPACE": "shop"}.')
        return PostgresStore(_connection_string(database), namespace=self._namespace)


def _beside(database: Any) -> Path:
    """A file of its own, so that the site's long writes never hold up a lease."""
    name = str(database.settings_dict["NAME"])
    path = Path(unquote(urlsplit(name).path) if name.startswith("file:") else name)
    return path.with_stem(f"{path.stem}.cronroute")


def _connection_string(database: Any) -> str:
    try:
        from psycopg import pq
        from psycopg.conninfo import make_conninfo
    except ImportError as error:
        raise MissingDependency(
            "cronroute reaches PostgreSQL with psycopg 3. Install its `postgres` extra."
            " docs/django.md says how to keep the site itself on psycopg 2."
        ) from error
    for_libpq = {option.keyword.decode() for option in pq.Conninfo.get_defaults()}
    parameters = {k: v for k, v in database.get_connection_params().items() if k in for_libpq}
    if role := database.settings_dict["OPTIONS"].get("assume_role"):
        role = role.replace("\\", "\\\\").replace(" ", "\\ ")
        parameters["options"] = f"{parameters.get('options', '')} -c role={role}"
    return make_conninfo(**parameters)


class _LazyHandler(LazyObject):  # type: ignore[type-arg]
    """Tools that only inspect a module's variables, as doctest does, don't set it up."""

    __class__ = DjangoHandler  # type: ignore[assignment]

    def _setup(self) -> None:
        self._wrapped = DjangoHandler()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return super().__getattr__(name)

    def __call__(self, *args: Any, **options: Any) -> Any:
        return super().__getattr__("__call__")(*args, **options)


site_handler: Any = _LazyHandler()
