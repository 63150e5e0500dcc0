"""What differs between databases."""

from outbox.errors import ConfigurationError
from outbox.store.dialects.base import Dialect
from outbox.store.dialects.mysql import MySQL
from outbox.store.dialects.postgresql import PostgreSQL
from outbox.store.dialects.sqlite import SQLite

__all__ = ["Dialect", "dialect_named"]

_DIALECTS: dict[str, Dialect] = {
    **dict.fromkeys(["postgresql", "postgres"], PostgreSQL()),
    **dict.fromkeys(["mysql", "mariadb"], MySQL()),
    **dict.fromkeys(["sqlite", "sqlite3"], SQLite()),
}


def dialect_named(name: str) -> Dialect:
    try:
        return _DIALECTS[name]
    except KeyError:
        raise ConfigurationError(
            f"The database kind {name!r:.40} is not supported. Use postgresql://, mysql://, mariadb:// "
            "or sqlite:///."
        ) from None
