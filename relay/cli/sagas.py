"""`relay sagas`: look at sagas and steer them."""

import getpass
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, TypeVar

import msgspec
import typer

from relay.cli.common import App, DatabaseUrl, Json, Limit, Refused, Schema, operations, split_app
from relay.cli.output import Listing, plain, print_json, say, show, when
from relay.words import counted

if TYPE_CHECKING:
    from relay.operations.access import Access
    from saga import Instance

T = TypeVar("T")

commands = typer.Typer(help="Look at sagas and choreographies, and steer them.", no_args_is_help=True)

Which = Annotated[
    list[str] | None,
    typer.Argument(metavar="[MODULE:APP] [SAGA] ID", help="The saga may be left out if only one has the id."),
]
StepName = Annotated[str | None, typer.Option("--step", metavar="STEP", help="As `show` names it.")]
By = Annotated[str | None, typer.Option("--by", metavar="NAME", help="For the history. Default: your login.")]

_STYLES = {"stuck": "bold red", "compensating": "yellow", "compensated": "yellow", "completed": "green"}
_SCREEN_LINES = 12
_DOING = {
    "ready": "about to run",
    "running": "out, with no outcome yet",
    "waiting": "waiting",
    "retrying": "waiting to retry",
    "settling": "waiting for an abandoned attempt to end",
    "stuck": "stuck",
}


@contextmanager
def _access(app: str | None, database: str | None, schema: str | None) -> Iterator["Access"]:
    with operations(app, database, schema) as ops:
        yield ops.access


class _Named(NamedTuple):
    app: str | None
    saga: str | None
    id: str
    database: str | None
    schema: str | None

    def do(self, operation: Callable[..., T], **options: Any) -> T:
        with _access(self.app, self.database, self.schema) as access:
            return access.transact(lambda connection: operation(connection, self.saga, self.id, **options))


def _named(arguments: list[str] | None, database: str | None, schema: str | None) -> _Named:
    app, words = split_app(arguments, database)
    if len(words) not in (1, 2):
        raise Refused(
            "Name one instance by its saga and id, as in `checkout order-42`. See `relay sagas list`."
        )
    return _Named(app, words[0] if len(words) == 2 else None, words[-1], database, schema)


def _who(by: str | None) -> str:
    try:
        return by or getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return "an operator"


@commands.command("list")
def list_(
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[MODULE:APP] [SAGA]")] = None,
    saga: Annotated[str | None, typer.Option("--saga", metavar="SAGA", help="Only this saga.")] = None,
    status: Annotated[
        list[str] | None, typer.Option("--status", help="Such as stuck, or running,stuck.")
    ] = None,
    limit: Limit = 50,
    after: Annotated[
        str | None, typer.Option(metavar="CURSOR", help="Go on from an entry of --json.")
    ] = None,
    database: DatabaseUrl = None,
    schema: Schema = None,
    as_json: Json = False,
) -> None:
    """List instances, newest first."""
    from saga.operations import find

    app, words = split_app(arguments, database)
    if len(names := [*words, *([saga] if saga else [])]) > 1:
        raise Refused("Name at most one saga.")
    with _access(app, database, schema) as access, access.connect() as connection:
        found = find(connection, saga=next(iter(names), None), status=status, limit=limit, after=after)
    if as_json:
        return print_json(found)
    if not found:
        return say("No instance fits.")
    table = Listing("SAGA", "ID", ">VERSION", "STATUS", "CHANGED", "ERROR")
    for each in found:
        shown = plain(each.status, _STYLES.get(each.status, ""))
        table.add(each.saga, each.id, each.version, shown, when(each.updated_at), each.error)
    show(table)
    return say(f"These are the newest {limit:,}. Raise --limit for more.") if len(found) == limit else None


@commands.command("show")
def show_(
    arguments: Which = None,
    everything: Annotated[bool, typer.Option("--all", help="The whole history, data and results.")] = False,
    database: DatabaseUrl = None,
    schema: Schema = None,
    as_json: Json = False,
) -> None:
    """Say where an instance is, why, and what can be done about it."""
    from saga import operations as sagas

    named = _named(arguments, database, schema)
    with _access(named.app, database, schema) as access, access.connect() as connection:
        found = sagas.show(connection, named.saga, named.id)
        holdup = sagas.holdup(connection, found)
    if as_json:
        facts = {name: value for name, value in vars(found).items() if name != "shape"}
        return print_json(facts | {"holdup": holdup})
    heading = plain(f"{found.saga} {found.id} (version {found.version}) is ")
    say(heading.append(found.status, _STYLES.get(found.status, "bold")))
    for line in (found.error, holdup):
        if line:
            say(line)
    _show_steps(found, None if everything else _SCREEN_LINES // 2)
    _show_history(found, None if everything else _SCREEN_LINES)
    if everything:
        for label, value in (("Data", found.data), ("Results", found.results)):
            say(f"{label}: {msgspec.json.encode(value).decode()}")
    if found.status == "stuck":
        say()
        say("Mend the cause and run `relay sagas retry`, or do the work by hand and run `relay sagas skip`.")
    return None


def _show_steps(found: "Instance[Any]", most: int | None) -> None:
    current = sorted(found.current, key=lambda step: step.phase != "stuck")
    if current:
        say()
        table = Listing("STEP", "NOW", ">FAILURES", "LAST ERROR")
        for step in current[:most]:
            name = step.path if step.stage == "do" else f"{step.path} ({step.stage})"
            table.add(name, _DOING[step.phase], step.failures, step.error)
        show(table)
    if most is not None and len(current) > most:
        say(f"... and {len(current) - most:,} more; see --all.")


def _show_history(found: "Instance[Any]", most: int | None) -> None:
    say()
    hidden = 0 if most is None else max(0, len(found.history) - most)
    if hidden:
        say(f"... {counted(hidden, 'earlier event')}; see --all.")
    table = Listing("TIME", "EVENT", "STEP", "DETAIL")
    for entry in found.history[hidden:]:
        table.add(when(entry.at), entry.event, entry.step, entry.detail)
    show(table)


def _queued(action: str, steps: list[str], as_json: bool) -> None:
    if as_json:
        print_json({"queued": action, "steps": steps})
    else:
        of = f" of {', '.join(steps[:10])}{' and more' * (len(steps) > 10)}" if steps else ""
        say(f"The {action}{of} is queued. A running relay applies it; see `relay sagas show`.")


@commands.command()
def retry(
    arguments: Which = None,
    step: StepName = None,
    by: By = None,
    database: DatabaseUrl = None,
    schema: Schema = None,
    as_json: Json = False,
) -> None:
    """Try stuck steps again with a new budget, and retrying ones at once."""
    from saga import operations as sagas

    _queued("retry", _named(arguments, database, schema).do(sagas.retry, by=_who(by), step=step), as_json)


@commands.command()
def skip(
    arguments: Which = None,
    step: StepName = None,
    result: Annotated[str, typer.Option(metavar="JSON", help="What the step would have returned.")] = "null",
    rejected: Annotated[
        bool, typer.Option("--rejected", help="The pivot did not happen: compensate.")
    ] = False,
    by: By = None,
    database: DatabaseUrl = None,
    schema: Schema = None,
    as_json: Json = False,
) -> None:
    """Count a stuck step as done, or a stuck undo as undone."""
    from saga import operations as sagas

    value = sagas.typed_result(result)
    named = _named(arguments, database, schema)
    _queued("skip", [named.do(sagas.skip, by=_who(by), step=step, result=value, rejected=rejected)], as_json)


@commands.command()
def cancel(
    arguments: Which = None,
    by: By = None,
    database: DatabaseUrl = None,
    schema: Schema = None,
    as_json: Json = False,
) -> None:
    """Make an instance compensate, unless it has passed its pivot."""
    from saga import operations as sagas

    _named(arguments, database, schema).do(sagas.cancel, by=_who(by))
    _queued("cancel", [], as_json)


@commands.command()
def diagram(
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[MODULE:APP] SAGA [ID]")] = None,
    version: Annotated[int | None, typer.Option(help="By default, the newest.")] = None,
    database: DatabaseUrl = None,
    schema: Schema = None,
) -> None:
    """Print a definition, or how far an instance has come, as a Mermaid flowchart."""
    from saga import operations as sagas

    app, words = split_app(arguments, database)
    if len(words) not in (1, 2):
        raise Refused("Name a saga, and an id too to draw an instance, as in `checkout order-42`.")
    name, id = words[0], words[1] if len(words) == 2 else None
    with _access(app, database, schema) as access:
        programs = access.app.sagas.programs if access.app and id is None else []
        for program in sorted(programs, key=lambda program: -program.shape.version):
            shape = program.shape
            if name in (shape.name, shape.name.partition("/")[0]) and version in (None, shape.version):
                return typer.echo(program.diagram(), nl=False)  # from the code, before any deploy
        with access.connect() as connection:
            return typer.echo(sagas.diagram(connection, name, id, version=version), nl=False)


@commands.command()
def check(app: App = None, as_json: Json = False) -> None:
    """Fail if deploying this application would strand live instances."""
    from saga import operations as sagas

    if app is None or "://" in app:
        raise Refused("`check` compares code with the database. Name the application, as in shop.worker:app.")
    with _access(app, None, None) as access, access.connect() as connection:
        assert access.app is not None
        problems = sagas.check(connection, access.app.sagas.programs)
    if as_json:
        print_json({"ok": not problems, "problems": problems})
    else:
        for line in problems or ["Every live instance can finish under this code."]:
            say(line)
    if problems:
        raise typer.Exit(1)
