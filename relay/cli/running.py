"""The commands that set things up or keep running."""

import gc
import os
from contextlib import ExitStack
from typing import Annotated

import typer

from relay.cli.common import (
    App,
    BrokerUrl,
    DatabaseUrl,
    Json,
    Schema,
    broker_url,
    find_relay,
    operations,
)
from relay.cli.output import print_json, say

Port = Annotated[int, typer.Option(min=0, max=65535, help="The dashboard's port; 0 picks a free one.")]


def demo(
    dashboard: Annotated[
        bool, typer.Option("--dashboard", help="Keep traffic flowing, and serve the dashboard.")
    ] = False,
    port: Port = 8420,
) -> None:
    """The whole story on SQLite, with nothing to set up."""
    if dashboard:
        from relay.demo.traffic import exhibit

        exhibit(port)
    else:
        from relay.demo.story import tell

        tell()


def migrate(
    app: App = None,
    database: DatabaseUrl = None,
    schema: Schema = None,
    sql: Annotated[bool, typer.Option("--sql", help="Print the SQL, and connect to nothing.")] = False,
    as_json: Json = False,
) -> None:
    """Create or upgrade the tables."""
    from outbox import schema as migrations
    from outbox.store.statements import schema_of

    with operations(app, database, schema) as ops:
        store = ops.database
        if sql:
            print(migrations.migration_sql(store.url, schema=schema_of(store.store)), end="")
            return
        found = migrations.migrate(store.store if ops.app else store.url, schema=schema_of(store.store))
        ops.check()
    if as_json:
        print_json({"found": found, "version": migrations.LATEST})
    elif found == migrations.LATEST:
        say(f"The tables in {store} are up to date (version {found}).")
    else:
        say(f"{'Upgraded' if found else 'Created'} the tables in {store} (version {migrations.LATEST}).")


def run(
    app: App = None,
    database: DatabaseUrl = None,
    schema: Schema = None,
    broker: BrokerUrl = None,
    until_idle: Annotated[bool, typer.Option("--until-idle", help="Stop once nothing is due.")] = False,
    reroute: Annotated[bool, typer.Option("--reroute", help="Change where the outbox goes.")] = False,
    log_level: Annotated[str, typer.Option(metavar="LEVEL", help="debug, info, warning or error.")] = "info",
    log_json: Annotated[bool, typer.Option("--log-json", help="Log one JSON object a line.")] = False,
    metrics_port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="Serve /metrics, /livez and /readyz.")
    ] = None,
    metrics_host: Annotated[str, typer.Option(metavar="HOST", help="Where to serve those.")] = "127.0.0.1",
    trace: Annotated[bool, typer.Option("--trace", help="Make OpenTelemetry spans.")] = False,
) -> None:
    """Run the worker until SIGINT or SIGTERM. With only URLs it relays without any application code."""
    from relay import telemetry
    from relay.operations import Operations

    relay = find_relay(app, database, schema, broker_url(app, broker))
    telemetry.configure_logging(level=log_level, json=log_json)
    if trace:
        telemetry.enable_tracing(relay)
    with ExitStack() as stack:
        stack.callback(relay.database.close)
        Operations(relay).check()
        if metrics_port is not None:
            stack.enter_context(telemetry.serve_metrics(relay, port=metrics_port, host=metrics_host))
        gc.freeze()  # a full collection would otherwise sweep every import, with all lanes stopped
        relay.run(until_idle=until_idle, reroute=reroute)


def dashboard(
    app: App = None,
    database: DatabaseUrl = None,
    schema: Schema = None,
    port: Port = 8420,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    read_only: Annotated[bool, typer.Option("--read-only", help="Allow no actions.")] = False,
) -> None:
    """Serve the web page. It prints a link with a new token, unless RELAY_DASHBOARD_TOKEN sets one."""
    from relay.dashboard import serve

    with operations(app, database, schema) as ops:
        ops.check()
        serve(
            ops,
            port=port,
            host=host,
            read_only=read_only,
            token=os.environ.get("RELAY_DASHBOARD_TOKEN") or None,
        )
