"""What every command shares: its options, and finding the application or database that they name.

    @commands.command()
    def example(app: App = None, database: DatabaseUrl = None, schema: Schema = None, as_json: Json = False):
        with operations(app, database, schema) as ops:   # ops.database, and ops.app if one was named
            ...

A command with arguments of its own takes them as one list, and calls `split_app`. Raise a SagaboxError to
fail with a message. Import anything heavy inside the command, so that `--help` stays quick.
"""

import os
import re
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from relay.app import Relay
    from relay.operations import Operations

App = Annotated[
    str | None,
    typer.Argument(metavar="[MODULE:APP]", help="Your Relay, such as shop.worker:app.", show_default=False),
]
DatabaseUrl = Annotated[
    str | None,
    typer.Option("--database", "-d", metavar="URL", help="In place of MODULE:APP. Or set RELAY_DATABASE."),
]
Schema = Annotated[
    str | None,
    typer.Option("--schema", metavar="NAME", help="The schema of the tables. Or set RELAY_SCHEMA."),
]
BrokerUrl = Annotated[
    str | None,
    typer.Option("--broker", metavar="URL", help="The broker, with --database. Or set RELAY_BROKER."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")]
Limit = Annotated[int, typer.Option("--limit", "-n", min=1, help="The most entries to show.")]
Topic = Annotated[str | None, typer.Option("--topic", help="Only this topic or pattern, such as 'order.*'.")]
Key = Annotated[str | None, typer.Option("--key", help="Only this key.")]

_APP = re.compile(r"([^\W\d][\w./-]*):([^\W\d][\w.]*)")


class Refused(Exception):
    """The command line itself cannot work. The text names the remedy."""


def split_app(arguments: Sequence[str] | None, database: str | None) -> tuple[str | None, list[str]]:
    """Take a leading `module:app` off the arguments. An id or key may have a colon too."""
    first, *rest = arguments or [""]
    if database is None and "://" in first and not os.environ.get("RELAY_DATABASE"):
        return first, rest
    if database is None and (named := _APP.fullmatch(first)):
        _look_in_current_folder()
        if not os.environ.get("RELAY_DATABASE") or find_spec(_module_name(named[1]).partition(".")[0] or "_"):
            return first, rest
    return None, list(arguments or [])


@contextmanager
def operations(
    app: str | None, database: str | None, schema: str | None, broker: str | None = None
) -> Iterator["Operations"]:
    """The operations on what the options name. A database's error becomes one that names the remedy."""
    from relay.operations import Operations
    from relay.operations.access import explained

    if _names_app(app) or broker:
        ops = Operations(find_relay(app, database, schema, broker))
    else:
        ops = Operations(_database_url(app, database), schema=_schema(schema))
    try:
        with explained(ops.database):
            yield ops
    finally:
        ops.database.close()


def broker_url(app: str | None, broker: str | None) -> str | None:
    """The option, or the environment's value where no application names its own brokers."""
    return broker or (None if _names_app(app) else os.environ.get("RELAY_BROKER") or None)


def find_relay(
    app: str | None, database: str | None, schema: str | None, broker: str | None = None
) -> "Relay":
    """The application, or a relay with no handlers made from the URLs."""
    from relay.app import Relay

    if app is None or not _names_app(app):
        return Relay(_database_url(app, database), broker=broker, schema=_schema(schema))
    for option, value in {"--database": database, "--schema": schema, "--broker": broker}.items():
        if value is not None:
            raise Refused(f"The application names its own {option[2:]}. Leave out either it or {option}.")
    return load_app(app)


def load_app(name: str) -> "Relay":
    """Import `module:app`, looking in the current folder first."""
    from relay.app import Relay
    from relay.delivery.errors import summary

    module_name, _, attribute = name.partition(":")
    module_name = _module_name(module_name)
    if not re.fullmatch(r"\w[\w.-]*", module_name) or not re.fullmatch(r"[\w.]*", attribute):
        raise Refused("Name the application as module:app, such as shop.worker:app, or pass --database URL.")
    _look_in_current_folder()
    try:
        module = import_module(module_name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}."):
            raise Refused(
                f"There is no module {module_name!r} in {Path.cwd()} or among the installed packages. "
                "Run this from your project's folder, or pass --database URL."
            ) from None
        raise Refused(
            f"{module_name} cannot be imported{_place_of(error)}: {summary(error).rstrip('.')}. "
            f"Fix that; `python -c 'import {module_name}'` shows the whole traceback."
        ) from None
    relays = [f"{module_name}:{key}" for key, value in vars(module).items() if isinstance(value, Relay)]
    if not attribute and len(relays) == 1:
        attribute = relays[0].partition(":")[2]
    found = reduce(lambda owner, part: getattr(owner, part, None), attribute.split("."), module)  # type: ignore[arg-type,return-value]
    if not isinstance(found, Relay):
        what = "names nothing" if found is None else f"is a {type(found).__name__}, not a Relay"
        remedy = f"Use {' or '.join(relays)}." if relays else "Define `app = Relay(...)` in that module."
        raise Refused(f"{module_name}:{attribute} {what}. {remedy}")
    return found


def _place_of(error: Exception) -> str:
    """The last line of the user's own code that ran."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if frame.name == "<module>" and "site-packages" not in frame.filename]
    return f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""


def _module_name(text: str) -> str:
    return text.removeprefix("./").removesuffix(".py").replace("/", ".")


def _look_in_current_folder() -> None:
    if (folder := str(Path.cwd())) not in sys.path:
        sys.path.insert(0, folder)


def _names_app(argument: str | None) -> bool:
    return argument is not None and "://" not in argument


def _database_url(argument: str | None, option: str | None) -> str:
    if argument is not None and option is not None:
        raise Refused("Two databases are named. Leave out one of them.")
    # An empty option is a mistake, and must not fall through to another database.
    url = next((url for url in (argument, option, os.environ.get("RELAY_DATABASE")) if url is not None), "")
    if not url:
        raise Refused("Name your application as module:app, or pass --database URL, or set RELAY_DATABASE.")
    return url


def _schema(option: str | None) -> str | None:
    return option or os.environ.get("RELAY_SCHEMA") or None
