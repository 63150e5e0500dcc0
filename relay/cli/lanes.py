"""The commands that steer whole lanes."""

import sys
from functools import partial
from typing import Annotated

import typer

from relay.cli.common import (
    App,
    BrokerUrl,
    DatabaseUrl,
    Json,
    Key,
    Refused,
    Schema,
    Topic,
    Yes,
    broker_url,
    operations,
    split_app,
)
from relay.cli.output import confirm, print_json, progress_bar, say
from relay.words import counted

LaneName = Annotated[
    list[str] | None,
    typer.Argument(metavar="[MODULE:APP] LANE", help="As `relay status` names it.", show_default=False),
]
GroupOption = Annotated[str | None, typer.Option("--group", help="A consumer group.")]
Patterns = Annotated[list[str] | None, typer.Option("--topic", help="A topic pattern. May be repeated.")]


def pause(
    arguments: LaneName = None,
    database: DatabaseUrl = None,
    schema: Schema = None,
    group: GroupOption = None,
    as_json: Json = False,
) -> None:
    """Stop a lane's deliveries in every relay. It still takes in messages."""
    app, lane = _one_lane(arguments, database, group)
    with operations(app, database, schema) as ops:
        changed = ops.pause(lane)
    if as_json:
        print_json({"lane": lane, "paused": True, "changed": changed})
    else:
        say(f"Paused {lane}. What is in flight will finish." if changed else f"{lane} was paused already.")


def resume(
    arguments: LaneName = None,
    database: DatabaseUrl = None,
    schema: Schema = None,
    group: GroupOption = None,
    as_json: Json = False,
) -> None:
    """Let a paused lane go on."""
    app, lane = _one_lane(arguments, database, group)
    with operations(app, database, schema) as ops:
        changed = ops.resume(lane)
    if as_json:
        print_json({"lane": lane, "paused": False, "changed": changed})
    else:
        say(f"Resumed {lane}." if changed else f"{lane} was not paused.")


def _one_lane(arguments: list[str] | None, database: str | None, group: str | None) -> tuple[str | None, str]:
    if group is None and arguments and len(arguments) == 1:
        return None, arguments[0]  # even with a colon, as in saga:checkout
    app, names = split_app(arguments, database)
    if len(names := names if group is None else [*names, group]) != 1:
        raise Refused("Name one lane or group. `relay status` lists them.")
    return app, names[0]


def replay(
    app: App = None,
    database: DatabaseUrl = None,
    schema: Schema = None,
    group: Annotated[str | None, typer.Option("--group", help="Send to this group.")] = None,
    broker: Annotated[
        str | None, typer.Option(metavar="URL", help="Or to this broker; with MODULE:APP, also by its kind.")
    ] = None,
    topic: Topic = None,
    key: Key = None,
    id: Annotated[str | None, typer.Option("--id", help="Only this message id.")] = None,
    since: Annotated[
        str | None, typer.Option(metavar="TIME", help="Written since then: 2h, or 2031-05-17T14:30Z.")
    ] = None,
    until: Annotated[str | None, typer.Option(metavar="TIME", help="Written before then.")] = None,
    again: Annotated[bool, typer.Option("--again", help="Also what the group has handled.")] = False,
    discarded: Annotated[
        bool, typer.Option("--discarded", help="What was discarded, not what was sent.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only count.")] = False,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Send retained messages to a group or broker. A group skips what it has had, unless --again."""
    with operations(app, database, schema) as ops:
        send = partial(
            ops.replay, group=group, broker=broker, topic=topic, key=key, id=id, since=since, until=until,
            again=again, discarded=discarded,
        )  # fmt: skip
        total = None
        if dry_run or (not yes and (again or sys.stdin.isatty())):
            with progress_bar("Counting") as progress:
                result = send(dry_run=True, progress=progress)
            if (total := result.matched) and not dry_run:
                twice = " Their effects will happen again." if again else ""
                confirm(
                    f"Replay {counted(total, 'message')} to {group or 'the broker'}?{twice}",
                    yes=yes,
                    final=again,
                )
        if not dry_run and total != 0:
            with progress_bar("Replaying", total) as progress:
                result = send(progress=progress)
    if as_json:
        print_json(result)
    elif dry_run or not result.matched:
        say(f"The history has {counted(result.matched, 'such message')}.")
    else:
        why = "that the group has had" if group else "that had expired or that nobody wants"
        skipped = f", and skipped {result.skipped:,} {why}" if result.skipped else ""
        say(f"Replayed {counted(result.replayed, 'message')}{skipped}.")


def subscribe(
    app: App = None,
    database: DatabaseUrl = None,
    schema: Schema = None,
    broker: BrokerUrl = None,
    group: GroupOption = None,
    topic: Patterns = None,
    as_json: Json = False,
) -> None:
    """Create the application's subscriptions ahead of a deploy, or one group's with --group and --topic."""
    with operations(app, database, schema, broker_url(app, broker)) as ops:
        groups = ops.subscribe(group, topic or ())
    if as_json:
        print_json(groups)
        return
    for name, patterns in groups.items():
        say(f"{name} is subscribed to {', '.join(patterns)}.")
    if not groups:
        say("There are no handlers. Name the module that declares them, or pass --group and --topic.")


def unsubscribe(
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[MODULE:APP] GROUP", show_default=False)
    ] = None,
    database: DatabaseUrl = None,
    schema: Schema = None,
    broker: BrokerUrl = None,
    group: GroupOption = None,
    topic: Patterns = None,
    discard: Annotated[
        bool, typer.Option("--discard", help="Move what is in its lane to the history.")
    ] = False,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """End a group's subscriptions, or only those named with --topic."""
    app, group = _one_lane(arguments, database, group)
    with operations(app, database, schema, broker_url(app, broker)) as ops:
        leave = partial(ops.unsubscribe, group, topic or (), discard=discard)
        plan = leave(dry_run=True)
        effects = [f"{group} will get no more of {', '.join(plan.removed)}."] if plan.removed else []
        effects += [
            f"What {kind} still keeps of those for it will not be delivered." for kind in plan.brokers
        ]
        if plan.waiting:
            fate = "will be discarded" if discard else "will stay there"
            effects.append(f"The {counted(plan.waiting, 'message')} in its lane {fate}.")
        confirm(" ".join([*effects, "Go on?"]), yes=yes)
        with progress_bar("Discarding") as progress:
            result = leave(progress=progress)
    if as_json:
        print_json(result)
        return
    say(
        f"Unsubscribed {group} from {', '.join(result.removed)}."
        if result.removed
        else f"{group} has no subscription."
    )
    if result.discarded:
        say(
            f"Discarded {counted(result.discarded, 'message')}. While the history keeps them, "
            f"`relay subscribe` and `relay replay --group {group} --discarded` bring them back."
        )
    if result.waiting and result.kept:
        say(
            f"Its lane has {counted(result.waiting, 'message')}. "
            "Any that finds no handler becomes a dead letter."
        )
    elif result.waiting:
        say(
            f"Its lane keeps {counted(result.waiting, 'message')}. Run its handlers again to deliver them, "
            "or repeat this with --discard."
        )
