"""The `relay` command."""

from typing import Any

import typer
from typer.core import TyperGroup

from relay.cli import dead, lanes, running, sagas, seeing
from relay.cli.common import Refused
from relay.cli.output import plain, say

NOTHING_FOUND = 1
BAD_INPUT = 2
UNAVAILABLE = 3


class _Explaining(TyperGroup):
    """Our own errors are one message and an exit code. Any other is a bug, and keeps its traceback."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except Exception as error:
            if (code := _exit_code(error)) is None:
                raise
            say(plain("").append("Error: ", "bold red").append(plain(error, lines=True)), stderr=True)
            raise typer.Exit(code) from None


def _exit_code(error: Exception) -> int | None:
    if isinstance(error, Refused):
        return BAD_INPUT
    if type(error).__module__.partition(".")[0] in ("typer", "click"):
        return None
    from outbox.errors import SagaboxError, SchemaError
    from relay.operations import Unavailable

    if isinstance(error, Unavailable | SchemaError):
        return UNAVAILABLE
    if isinstance(error, SagaboxError):
        return NOTHING_FOUND if isinstance(error, LookupError) else BAD_INPUT
    return None


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        say(f"sagabox {version('sagabox')}")
        raise typer.Exit


cli = typer.Typer(
    name="relay",
    cls=_Explaining,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["--help", "-h"]},
)


@cli.callback()
def _root(
    version: bool = typer.Option(False, "--version", callback=_print_version, help="Print the version."),
) -> None:
    """Run and operate a sagabox outbox. New here? Try `relay demo`."""


for _panel, _commands in {
    "Run": [running.demo, running.migrate, running.run],
    "See": [seeing.status, seeing.search, seeing.doctor, running.dashboard],
    "Steer": [lanes.pause, lanes.resume, lanes.replay, lanes.subscribe, lanes.unsubscribe],
}.items():
    for _command in _commands:
        cli.command(rich_help_panel=_panel)(_command)  # type: ignore[type-var]
cli.add_typer(dead.commands, name="dead", rich_help_panel="Steer")
cli.add_typer(sagas.commands, name="sagas", rich_help_panel="Steer")


def main() -> None:
    cli(prog_name="relay")
