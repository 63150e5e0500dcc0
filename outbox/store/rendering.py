"""A statement as the text that a driver takes, worked out once."""

from functools import lru_cache
from typing import Any, NamedTuple

import sqlalchemy as sa


class Rendered(NamedTuple):
    sql: str
    defaults: dict[str, Any]
    order: list[str] | None
    """The parameters' names, if the driver takes them by position."""


@lru_cache(maxsize=1024)
def render(statement: Any, dialect: sa.Dialect, names: tuple[str, ...], schema: str | None) -> Rendered:
    options: dict[str, Any] = {"schema_translate_map": {None: schema}, "render_schema_translate": True}
    compiled = statement.compile(dialect=dialect, column_keys=list(names), **options if schema else {})
    return Rendered(str(compiled), compiled.params, compiled.positiontup)
