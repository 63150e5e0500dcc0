"""From a database as users name it to the engines that we run on."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, TypeVar

import sqlalchemy as sa
import tenacity
from sqlalchemy.ext.asyncio import AsyncEngine, create_async_engine

from outbox.connect_options import carried_options
from outbox.errors import ConfigurationError
from outbox.store.dialects import dialect_named
from outbox.store.dialects.base import Fault
from outbox.store.statements import SCHEMA_OPTION, fault_of

DatabaseLike = str | sa.URL | sa.Engine | AsyncEngine
E = TypeVar("E", sa.Engine, AsyncEngine)

_EXAMPLES = (
    "such as postgresql://user:password@host/name, mysql://user:password@host/name or sqlite:///app.db"
)


def parse_url(text: str | sa.URL) -> sa.URL:
    if isinstance(text, str):
        scheme, separator, rest = text.strip().partition("://")
        if "sqlite" not in scheme.lower() and re.match(r"[^@]*@[^?]*@", rest):
            raise ConfigurationError("The database URL has two '@'. Write an '@' in the password as %40.")
        if "sqlite" not in scheme.lower() and re.match(r"[^:@?]*/[^:?]*:[^@]*@", rest):
            raise ConfigurationError(
                "The database URL has a '/' before its password. Remove it, or write %2F."
            )
        text = scheme.lower() + separator + rest
    try:
        return sa.make_url(text)
    except (sa.exc.ArgumentError, ValueError):
        # Never quoted: it may hold a password.
        raise ConfigurationError(f"The database must be an Engine or a URL, {_EXAMPLES}.") from None


def detach(pooled: Any) -> Any:
    """Take a driver's connection out of its pool for good."""
    driver_connection = pooled.dbapi_connection
    pooled.detach()
    pooled.dbapi_connection = None  # or closing the proxy would close the connection
    return driver_connection


def _sync_side(engine: sa.Engine | AsyncEngine) -> sa.Engine:
    return engine.sync_engine if isinstance(engine, AsyncEngine) else engine


def _connect_or_explain(dialect: Any, _: object, arguments: Any, options: dict[str, Any]) -> Any:
    try:
        return dialect.connect(*arguments, **options)
    except TypeError as error:  # the MySQL driver takes the URL's options as its arguments
        if unknown := [name for name in options if f"keyword argument {name!r}" in str(error)]:
            raise ConfigurationError(
                f"The driver has no option {unknown[0]!r}. Take it out of the URL."
            ) from None
        raise


class Database:
    """Opens no connection until one is needed.

    The application's code runs on the application's engine, if one of the right kind (sync or async) was
    given. Our own statements run on a pool apart, so that busy handlers cannot starve the leases.
    """

    def __init__(self, database: DatabaseLike, *, schema: str | None = None) -> None:
        self._given = database if isinstance(database, sa.Engine | AsyncEngine) else None
        url = parse_url(database.url if isinstance(database, sa.Engine | AsyncEngine) else database)
        self.dialect = dialect_named(url.get_backend_name())
        self.url = self.dialect.adapt_url(url)
        self._options: dict[str, Any] = {SCHEMA_OPTION: schema} if schema else {}
        if self._given:
            inherited = self._given.get_execution_options()
            names = inherited.keys() & {SCHEMA_OPTION, "schema_translate_map"}
            self._options = {name: inherited[name] for name in names} | self._options

    @property
    def schema(self) -> str | None:
        return self._options.get(SCHEMA_OPTION)

    def __str__(self) -> str:
        return self.url.set(query={}).render_as_string(hide_password=True)

    @cached_property
    def store(self) -> sa.Engine:
        """Autocommit connections for our own statements."""
        options: dict[str, Any] = {"isolation_level": "AUTOCOMMIT", "pool_size": 8}
        if isinstance(self._given, sa.Engine):
            # Borrowing keeps whatever the application does to connect: TLS settings, tokens, hooks.
            options |= {"creator": lambda: detach(self.engine.raw_connection()), "connect_args": {}}
            engine = self._create(sa.create_engine, self._given.driver, **options)
        else:
            engine = self._create(sa.create_engine, self.dialect.driver, **options)
        sa.event.listen(engine, "connect", lambda driver, _: self.dialect.prepare_store_connection(driver))
        sa.event.listen(engine, "do_connect", _connect_or_explain)
        return engine

    @cached_property
    def engine(self) -> sa.Engine:
        """For `def` handlers. The application may use it too."""
        if isinstance(self._given, sa.Engine):
            return self._given.execution_options(**self._options)
        return self._create(sa.create_engine, self.dialect.driver)

    @cached_property
    def async_engine(self) -> AsyncEngine:
        """The same for `async def` handlers."""
        if isinstance(self._given, AsyncEngine):
            return self._given.execution_options(**self._options)
        return self._create(create_async_engine, self.dialect.async_driver)

    def made_engine(self, *, is_async: bool) -> bool:
        """False if the engine of this kind is the application's."""
        return not isinstance(self._given, AsyncEngine if is_async else sa.Engine)

    @contextmanager
    def transaction(self, *, timeout: float = 60, owner: str = "") -> Iterator[sa.Connection]:
        """A transaction for our own statements. The server ends it after `timeout` idle seconds."""
        with self.store.connect() as connection:
            try:
                self.dialect.begin_store(connection, timeout, owner)
                yield connection
                self.dialect.commit_store(connection)
            except BaseException:
                try:
                    connection.exec_driver_sql("ROLLBACK")
                except sa.exc.SQLAlchemyError:
                    connection.invalidate()
                raise
            finally:
                self.end_transaction(connection)

    def lost_race(self, error: BaseException) -> bool:
        """Whether a transaction of our own statements failed only because another was faster."""
        return isinstance(error, sa.exc.IntegrityError) or fault_of(error, self.dialect) is Fault.CONFLICT

    @cached_property
    def after_lost_races(self) -> dict[str, Any]:
        """Tenacity's options for running a transaction again after that."""
        return {
            "retry": tenacity.retry_if_exception(self.lost_race),
            "stop": tenacity.stop_after_attempt(10) | tenacity.stop_after_delay(30),
            "wait": tenacity.wait_random(0, 0.2),
            "reraise": True,
        }

    def end_transaction(self, connection: sa.Connection) -> None:
        if not connection.invalidated:
            try:
                self.dialect.end(connection.connection.dbapi_connection)
            except connection.dialect.loaded_dbapi.Error:
                connection.invalidate()  # the transaction's outcome stands

    def refuse_autocommit(self) -> None:
        """Handlers on an autocommit engine would commit their effects apart from their messages."""
        if self._given is None:
            return
        levels = {
            self._given.get_execution_options().get("isolation_level"),
            getattr(self._given.dialect, "_on_connect_isolation_level", None),
        }
        if "AUTOCOMMIT" in levels:
            raise ConfigurationError(
                "The engine is in AUTOCOMMIT mode, so a handler's writes could not commit together with "
                "its message. Give Relay an engine without that isolation_level, or the URL."
            )

    def close(self) -> None:
        """Close our sync connections. The database can be used again."""
        if "store" in self.__dict__:
            self.store.dispose()
        if "engine" in self.__dict__ and self.made_engine(is_async=False):
            self.engine.dispose()

    async def aclose(self, *, loop_ends: bool = False) -> None:
        """Close all our connections. Async ones die with their event loop, the application's too."""
        self.close()
        if "async_engine" in self.__dict__ and (loop_ends or self.made_engine(is_async=True)):
            await self.async_engine.dispose()

    def _create(self, create: Callable[..., E], driver: str, **options: Any) -> E:
        defaults = {
            "connect_args": self.dialect.connect_args(self.url),
            "execution_options": self._options,
            "hide_parameters": True,
            # The lanes' concurrency is the bound. A shared one would let a slow group starve the rest.
            "pool_size": 32,
            "max_overflow": -1,
            "pool_recycle": 3600,
        }
        try:
            engine = create(self.url.set(drivername=f"{self.dialect.name}+{driver}"), **defaults | options)
        except ImportError as error:
            raise ConfigurationError(
                f"The driver for {self.dialect.name} is not installed ({error}). "
                f"Run: pip install '{self.dialect.package}'"
            ) from None
        except (sa.exc.ArgumentError, TypeError, ValueError):
            # Never quoted: an option may hold a password.
            raise ConfigurationError(
                f"An option in the URL of {self} has a value that its driver cannot use. "
                "Check what follows the '?': timeouts and ports are plain numbers."
            ) from None
        events = _sync_side(engine)
        if self._given and "creator" not in options:
            carried = partial(carried_options, _sync_side(self._given), self.dialect)
            carried()  # refuses now, and not at some message's expense
            # Asked anew each time, since a hook may fetch a short-lived token.
            sa.event.listen(events, "do_connect", lambda _, __, ___, used: used.update(carried()))
        sa.event.listen(
            events, "connect", lambda _, entry: self.dialect.prepare_own_connection(entry, engine.dialect)
        )
        return engine
