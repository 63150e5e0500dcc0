"""Scratch databases."""

from contextlib import contextmanager

import sqlalchemy as sa

from tests.support.servers import server_url, unique_name

DRIVERS = {"sqlite": "pysqlite", "postgresql": "psycopg", "mysql": "pymysql"}
ASYNC_DRIVERS = {"sqlite": "aiosqlite", "postgresql": "psycopg", "mysql": "asyncmy"}


def with_driver(url, drivers=DRIVERS):
    url = sa.make_url(url)
    return url.set(drivername=f"{url.get_backend_name()}+{drivers[url.get_backend_name()]}")


@contextmanager
def scratch_database(kind, folder):
    """Yield the URL of a new, empty database: "sqlite", "postgres" or "mysql"."""
    name = unique_name()
    if kind == "sqlite":
        yield f"sqlite:///{folder / name}.db"
        return
    server = sa.make_url(server_url(kind))
    admin = sa.create_engine(with_driver(server), isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)
    with admin.connect() as connection:
        connection.exec_driver_sql(f"CREATE DATABASE {name}")
    try:
        yield server.set(database=name).render_as_string(hide_password=False)
    finally:
        with admin.connect() as connection:
            connection.exec_driver_sql(f"DROP DATABASE {name}{' WITH (FORCE)' if kind == 'postgres' else ''}")
