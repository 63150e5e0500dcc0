"""`relay dead`."""

from typing import TYPE_CHECKING, Annotated

import typer

from relay.cli.common import (
    App,
    DatabaseUrl,
    Json,
    Key,
    Limit,
    Refused,
    Schema,
    Topic,
    Yes,
    operations,
    split_app,
)
from relay.cli.output import Listing, confirm, plain, print_json, progress_bar, say, show, show_entries, when
from relay.words import counted

if TYPE_CHECKING:
    from relay.operations import DeadFilter, DeadLetter, DeadLetterDetail, DeadPage, Operations

commands = typer.Typer(help="List, show, redrive and discard dead letters.", no_args_is_help=True)

Ids = Annotated[
    list[str] | None,
    typer.Argument(metavar="[MODULE:APP] [ID]...", help="Message ids.", show_default=False),
]
IdOptions = Annotated[list[str] | None, typer.Option("--id", help="A message id. May be repeated.")]
Group = Annotated[str | None, typer.Option("--group", "--lane", help="Only this group, or other lane.")]
Reason = Annotated[
    str | None, typer.Option(help="failed, rejected, crashed, unrouted, unserved or malformed.")
]
CauseText = Annotated[str | None, typer.Option("--cause", help="Only this cause, word for word.")]
All = Annotated[bool, typer.Option("--all", help="Every dead letter, if no filter is given.")]

_SHOWN_CHARACTERS = 20_000


@commands.command("list")
def list_(
    app: App = None,
    database: DatabaseUrl = None,
    schema: Schema = None,
    id: IdOptions = None,
    group: Group = None,
    topic: Topic = None,
    key: Key = None,
    reason: Reason = None,
    cause: CauseText = None,
    everything: Annotated[bool, typer.Option("--all", help="Every page.")] = False,
    by_cause: Annotated[bool, typer.Option("--by-cause", help="One line for each cause.")] = False,
    limit: Limit = 50,
    before: Annotated[int | None, typer.Option(metavar="REF", help="Go on after an earlier page.")] = None,
    as_json: Json = False,
) -> None:
    """List dead letters, newest first."""
    filters: DeadFilter = {
        "id": id or None, "group": group, "topic": topic, "key": key, "reason": reason, "cause": cause,
    }  # fmt: skip
    with operations(app, database, schema) as ops:
        if by_cause:
            _list_causes(ops, filters, 1000 if everything else limit, as_json=as_json)
            return
        letters, page = _letters(ops, filters, None if everything else limit, before)
    if as_json:
        print_json(letters)
    elif letters:
        listing = Listing("Id", "Group", "Topic", "Key", ">Holds", "Why")
        for each in letters:
            listing.add(
                each.id,
                each.group,
                each.topic,
                each.key,
                f"{each.holds_back:,}",
                f"{each.reason}: {each.cause}",
            )
        show_entries(listing)
    else:
        say(
            "No dead letter fits."
            if any(v is not None for v in filters.values())
            else "There are no dead letters."
        )
    if page.next is not None:
        say(
            f"{len(letters):,} of {page.total:,}. For the next page, add --before {page.next}",
            "dim",
            stderr=True,
        )


def _letters(
    ops: "Operations", filters: "DeadFilter", limit: int | None = None, before: int | None = None
) -> tuple[list["DeadLetter"], "DeadPage"]:
    """As many as the limit allows, and the last page."""
    letters: list[DeadLetter] = []
    while True:
        size = 1000 if limit is None else min(limit - len(letters), 1000)
        page = ops.dead_letters(limit=size, before=before, **filters)
        letters += page.letters
        if (before := page.next) is None or len(letters) == limit:
            return letters, page


def _list_causes(ops: "Operations", filters: "DeadFilter", limit: int, *, as_json: bool) -> None:
    causes = ops.dead_causes(limit=limit, **filters)
    if as_json:
        print_json(causes)
    elif causes:
        listing = Listing(">Count", "Group", "Reason", "Latest", "Cause")
        for each in causes:
            listing.add(f"{each.total:,}", each.group, each.reason, when(each.last_at), each.cause)
        show(listing)
    else:
        say("No dead letter fits.")


@commands.command("show")
def show_(
    arguments: Ids = None,
    database: DatabaseUrl = None,
    schema: Schema = None,
    id: IdOptions = None,
    group: Group = None,
    as_json: Json = False,
) -> None:
    """Show one dead letter, with its payload and error."""
    from relay.operations import NotFound

    app, ids = split_app(arguments, database)
    if len(ids := [*ids, *(id or [])]) != 1:
        raise Refused("Name one message id. `relay dead list` has them.")
    with operations(app, database, schema) as ops:
        letters = ops.dead_letters(id=ids, group=group).letters
        if not letters:
            raise NotFound(f"No dead letter has the id {ids[0]!r:.260}. `relay search` finds any message.")
        letter = ops.dead_letter(letters[0].ref)
    if as_json:
        print_json(letter)
    else:
        _describe(letter)
    if others := sorted({each.group for each in letters[1:]}):
        say(f"It is also dead in {', '.join(others)}. Pick a group with --group.", "yellow", stderr=True)


def _describe(letter: "DeadLetterDetail") -> None:
    content, facts = letter.content, Listing("", "")
    held = f"{counted(letter.holds_back, 'later message')} of its key" if letter.holds_key else "nothing"
    for name, value in [
        ("Id", letter.id),
        ("Group", letter.group),
        ("Topic", letter.topic),
        ("Key", letter.key),
        ("Source", content.source),
        ("Written", when(letter.created_at)),
        ("Died", f"{when(letter.died_at)}, {letter.reason}, on attempt {letter.attempts}"),
        ("Holds back", held),
        *(("Header", f"{name}: {value}") for name, value in content.headers.items()),
    ]:
        if value is not None:
            facts.add(plain(name, "bold"), value)
    show(facts)
    say()
    encoded = ", shown as base64" if content.encoding == "base64" else ""
    say(f"Payload ({content.content_type}, {counted(content.size, 'byte')}{encoded})", "bold")
    say(plain(content.payload[:_SHOWN_CHARACTERS], lines=True))
    if len(content.payload) > _SHOWN_CHARACTERS:
        say("It is cut here. --json has all of it.", "dim")
    say()
    say("Error", "bold")
    say(plain(letter.error, lines=True))


def _resolve(
    context: typer.Context,
    arguments: Ids = None,
    database: DatabaseUrl = None,
    schema: Schema = None,
    id: IdOptions = None,
    group: Group = None,
    topic: Topic = None,
    key: Key = None,
    reason: Reason = None,
    cause: CauseText = None,
    everything: All = False,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    from relay.operations import NotFound

    discarding = context.info_name == "discard"
    app, ids = split_app(arguments, database)
    ids += id or []
    filters: DeadFilter = {
        "id": ids or None, "group": group, "topic": topic, "key": key, "reason": reason, "cause": cause,
    }  # fmt: skip
    if not everything and all(value is None for value in filters.values()):
        raise Refused("Say which dead letters: ids, --group, --topic, --key, --reason or --cause; or --all.")
    with operations(app, database, schema) as ops:
        if ids and (missing := set(ids) - {each.id for each in _letters(ops, filters)[0]}):
            raise NotFound(f"No dead letter fits the id {min(missing)!r:.260}. Nothing was changed.")
        count = ops.count_dead(**filters)
        filters["up_to"] = count.up_to
        if count.total > len(set(ids)):
            question = f"{'Discard' if discarding else 'Redrive'} {counted(count.total, 'dead letter')}?"
            confirm(question, yes=yes, final=discarding)
        with progress_bar("Discarding" if discarding else "Redriving", count.total) as progress:
            done = (ops.discard if discarding else ops.redrive)(all=everything, progress=progress, **filters)
    if as_json:
        print_json({"discarded" if discarding else "redriven": done})
    elif not done:
        say("No dead letter fits.")
    elif discarding:
        say(f"Discarded {counted(done, 'dead letter')}. A relay lets what was held go on.")
    else:
        say(f"Redrove {counted(done, 'dead letter')}. A relay takes it from here.")


commands.command("redrive", help="Try dead letters again, ahead of the messages that they hold back.")(
    _resolve
)
commands.command("discard", help="Give up on dead letters, and let the messages behind them go on.")(_resolve)
