"""Column types of revision 1."""

from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import mysql
from sqlalchemy.ext.compiler import compiles

TABLE_OPTIONS: dict[str, Any] = {"mysql_charset": "utf8mb4", "mariadb_charset": "utf8mb4"}

BLOB = sa.LargeBinary().with_variant(mysql.LONGBLOB(), "mysql", "mariadb")
TEXT = sa.Text().with_variant(mysql.LONGTEXT(), "mysql", "mariadb")
SERIAL = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
TIME: sa.Double[float] = sa.Double()
"""Seconds since the epoch, on the database's clock."""


class Name(sa.types.UserDefinedType[str]):
    """Text that compares byte by byte: case and trailing spaces matter."""

    cache_ok = True

    def __init__(self, length: int = 255) -> None:
        self.length = length


@compiles(Name)
def _name(name: Name, compiler: Any, **_: Any) -> str:
    dialect = compiler.dialect
    if dialect.name == "postgresql":
        return 'TEXT COLLATE "C"'
    if dialect.name == "sqlite":
        return "TEXT"
    collation = "utf8mb4_nopad_bin" if dialect.is_mariadb else "utf8mb4_0900_bin"
    return f"VARCHAR({name.length}) COLLATE {collation}"
