"""The commands that only look."""

import itertools
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Group, RenderableType
from rich.text import Text

from relay.cli.common import (
    App,
    BrokerUrl,
    DatabaseUrl,
    Json,
    Key,
    Limit,
    Refused,
    Schema,
    Topic,
    broker_url,
    operations,
    split_app,
)
from relay.cli.output import Listing, console, plain, print_json, progress_bar, say, show, show_entries, when
from relay.words import counted, span

if TYPE_CHECKING:
    from relay.operations import Found, LaneStatus, Operations, Status

_LEVEL_STYLES = {"ok": "green", "note": "cyan", "warning": "yellow", "problem": "bold red"}


def status(
    app: App = None,
    database: DatabaseUrl = None,
    schema: Schema = None,
    as_json: Json = False,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Refresh until Ctrl-C.")] = False,
    every: Annotated[str, typer.Option(metavar="DURATION", help="The pause between refreshes.")] = "2s",
    check: Annotated[
        bool, typer.Option("--check", help="Exit 1 on dead letters, an open breaker or an unserved backlog.")
    ] = False,
    exact: Annotated[
        bool, typer.Option("--exact", help="Look for held messages in the whole backlog.")
    ] = False,
) -> None:
    """Backlog, age and rate of each lane, and the live relays."""
    from outbox.durations import seconds

    with operations(app, database, schema) as ops:
        pause = seconds(every, "--every")
        now = ops.status(exact=exact)
        if watch:
            with suppress(KeyboardInterrupt):
                _watch(ops, now, pause, exact=exact, as_json=as_json)
            return
    if as_json:
        print_json(now)
    else:
        show(_picture(now))
    if check and any(lane.needs_attention for lane in now.lanes):
        raise typer.Exit(1)


def _watch(ops: "Operations", first: "Status", pause: float, *, exact: bool, as_json: bool) -> None:
    """An outage shows in place of the numbers, until it is over."""
    from rich.live import Live

    from relay.operations import Unavailable

    def look() -> "Status | Unavailable":
        time.sleep(pause)
        try:
            return ops.status(exact=exact)
        except Unavailable as error:
            return error

    screen = console()
    live = Live(console=screen, auto_refresh=False, vertical_overflow="ellipsis")
    try:
        for now in itertools.chain([first], iter(look, None)):
            picture = plain(now, "red") if isinstance(now, Unavailable) else _picture(now)
            if as_json:
                print_json({"error": str(now)} if isinstance(now, Unavailable) else now, indent=None)
            elif screen.is_terminal:
                live.start()
                live.update(picture, refresh=True)
            else:
                screen.print(picture, "")
    finally:
        live.stop()


def _picture(now: "Status") -> RenderableType:
    totals = Text.assemble(
        (f"{now.pending:,} pending", "bold"),
        f", {now.held:,} held, ",
        (f"{now.dead:,} dead", "bold red" if now.dead else ""),
        (f"   at {when(now.at)}", "dim"),
    )
    lanes = Listing("Lane", ">Ready", ">Retry", ">Delay", ">Held", ">Dead", ">Oldest", ">Per s", "State")
    for lane in now.lanes:
        numbers = [
            Text(f"{number:,}", style if number else "dim")
            for number, style in (
                (lane.ready, ""), (lane.retrying, "yellow"), (lane.delayed, ""),
                (lane.held, "yellow"), (lane.dead, "red"),
            )
        ]  # fmt: skip
        rate = f"{lane.rate:,.{1 if lane.rate < 100 else 0}f}"
        age = "-" if lane.oldest_age is None else span(lane.oldest_age)
        lanes.add(lane.name, *numbers, age, rate, _state(lane))
    parts: list[RenderableType] = [totals, "", lanes, ""]
    if now.relays:
        relays = Listing("Relay", "Host", ">Pid", ">Up", "Partitions")
        names = {lane.name for lane in now.lanes}
        for relay in now.relays:
            held = ", ".join(f"{duty} {count}" for duty, count in relay.leases.items() if duty in names)
            relays.add(
                relay.id, relay.host, relay.pid, span((now.at - relay.started_at).total_seconds()), held
            )
        parts.append(relays)
    else:
        parts.append(Text("No relay is running. Start one with `relay run`.", "yellow"))
    parts += [plain(f"{lane.name} is cut off: {lane.trouble}", "red") for lane in now.lanes if lane.trouble]
    if now.dead:
        parts.append(Text("`relay dead list --by-cause` says why the dead letters died.", "dim"))
    if not now.exact:
        parts.append(Text("Held messages far back in a long lane count as ready. --exact finds them.", "dim"))
    return Group(*parts)


def _state(lane: "LaneStatus") -> Text:
    if lane.paused:
        return Text("paused", "yellow")
    if lane.trouble:
        return Text("cut off", "bold red")
    if not lane.served:
        return Text("no relay", "bold red" if lane.pending + lane.held else "yellow")
    return Text("running", "green")


def search(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="[MODULE:APP] [TEXT]", help="A whole id, key or topic.", show_default=False),
    ] = None,
    database: DatabaseUrl = None,
    schema: Schema = None,
    id: Annotated[str | None, typer.Option("--id", help="Only this message id.")] = None,
    key: Key = None,
    topic: Topic = None,
    lane: Annotated[str | None, typer.Option("--lane", "--group", help="Only this lane.")] = None,
    state: Annotated[
        str | None, typer.Option(help="ready, held, retrying, delayed, dead, discarded, sent or expired.")
    ] = None,
    limit: Limit = 50,
    after: Annotated[str | None, typer.Option(metavar="CURSOR", help="Go on after an earlier page.")] = None,
    as_json: Json = False,
) -> None:
    """Find messages in the lanes and the history. --json has their payloads too."""
    app, texts = split_app(arguments, database)
    if len(texts) > 1:
        raise Refused(
            "Search for one text at a time, in quotes if it has spaces. --key and --topic narrow it."
        )
    found: list[Found] = []
    with operations(app, database, schema) as ops, progress_bar("Searching") as progress:
        while len(found) < limit:
            size = min(limit - len(found), 1000)
            page = ops.search(
                *texts, id=id, key=key, topic=topic, lane=lane, state=state, limit=size, after=after
            )
            found += page.messages
            progress(len(found), None)
            if (after := page.next) is None:
                break
    if as_json:
        print_json(found)
    elif found:
        listing = Listing("Id", "Topic", "Key", "Lane", "State", "Written", "Cause")
        for each in found:
            listing.add(
                each.id, each.topic, each.key, each.lane, each.state, when(each.created_at), each.cause
            )
        show_entries(listing)
    if after:
        say(f"There may be more: add --after {after}", "dim", stderr=True)
    if not found:
        say("No message fits. The history keeps sent ones for 7 days by default.", stderr=True)
        raise typer.Exit(1)


def doctor(
    app: App = None,
    database: DatabaseUrl = None,
    schema: Schema = None,
    broker: BrokerUrl = None,
    long_transaction: Annotated[
        str, typer.Option(metavar="DURATION", help="Report transactions that are older.")
    ] = "1m",
    strict: Annotated[bool, typer.Option("--strict", help="Exit 1 on warnings too.")] = False,
    as_json: Json = False,
) -> None:
    """Check the schema, permissions, durability, brokers and groups. Exits 1 if there is a problem."""
    with operations(app, database, schema, broker_url(app, broker)) as ops:
        findings = ops.doctor(long_transaction=long_transaction)
    problems, warnings = (sum(each.level == level for each in findings) for level in ("problem", "warning"))
    if as_json:
        print_json(findings)
    else:
        listing = Listing("", "", "")
        for each in findings:
            listing.add(plain(each.level, _LEVEL_STYLES[each.level]), each.check, each.text)
            if each.remedy:
                listing.add("", "", plain(each.remedy, "bold"))
        show(listing)
        say(f"{counted(problems, 'problem')}, {counted(warnings, 'warning')}.")
    if problems or (strict and warnings):
        raise typer.Exit(1)
