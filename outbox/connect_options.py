"""How the application's engine connects beyond its URL, so that one of the other kind can do the same."""

import inspect
from types import SimpleNamespace
from typing import Any

import sqlalchemy as sa

from outbox.errors import ConfigurationError
from outbox.store.dialects.base import Dialect, NotPortable


def carried_options(engine: sa.Engine, dialect: Dialect) -> dict[str, Any]:
    """Its `connect_args`, as its `do_connect` hooks leave them now, for our drivers.

    What cannot be carried is refused: going without could mean no TLS, or another schema.
    """
    try:
        return dialect.adapt_options(_beyond_url(engine), engine.driver)
    except NotPortable as error:
        needs = "sagabox's own statements" if engine.dialect.is_async else "`async def` handlers and steps"
        raise ConfigurationError(
            f"A second engine is needed for {needs}, and it cannot connect as yours does: {error} "
            "Or pass a URL with all the settings in place of the engine."
        ) from None


def _beyond_url(engine: sa.Engine) -> dict[str, Any]:
    creator = engine.pool._creator
    if getattr(creator, "__module__", None) != sa.engine.create.__name__:
        raise NotPortable("It has a `creator`. Use `connect_args`.")
    # SQLAlchemy keeps `connect_args` nowhere else.
    options = dict(inspect.getclosurevars(creator).nonlocals["cparams"])
    arguments, from_url = engine.dialect.create_connect_args(engine.url)
    for hook in engine.dialect.dispatch.do_connect:
        try:
            made = hook(engine.dialect, SimpleNamespace(info={}), seen := list(arguments), options)
        except sa.exc.MissingGreenlet:
            raise NotPortable("A `do_connect` hook awaits. Let it only set `cparams`.") from None
        if made is not None:
            made.close()
        if made is not None or seen != list(arguments):
            raise NotPortable("A `do_connect` hook makes the connection. Let it only set `cparams`.")
    return {name: value for name, value in options.items() if name not in from_url or from_url[name] != value}
