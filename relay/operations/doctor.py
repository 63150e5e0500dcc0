"""Checks of everything around the code that can lose or stall messages. None of them changes anything."""

from collections.abc import Iterator, Sequence
from functools import partial

import sqlalchemy as sa

import saga.tables  # noqa: F401  # so that the rights on its tables are checked too
from outbox.broker import Broker
from outbox.errors import ConfigurationError, SagaboxError, SchemaError
from outbox.schema import LATEST, check_schema
from outbox.store import health
from outbox.store.rows import OUTBOX
from outbox.store.statements import dialect_of
from relay.delivery.errors import summary
from relay.operations import status
from relay.operations.access import Access, answering
from relay.operations.results import Finding, LaneStatus


def examine(access: Access, *, long_transaction: float) -> list[Finding]:
    findings: list[Finding] = []
    recorded = None
    try:
        with access.connect() as connection:
            findings.append(Finding("database", "ok", f"{access.database} answers."))
            findings += _durability(connection)
            findings += _pooler(connection)
            findings += (stalls := list(_transactions(connection, long_transaction)))
            check_schema(connection)
            # On SQLite each trial would wait for that writer.
            locked = connection.dialect.name == "sqlite" and stalls[0].level == "warning"
            findings += (rights := [] if locked else list(_permissions(connection)))
            findings.append(Finding("schema", "ok", f"The tables are at version {LATEST}."))
            recorded = status.destination(connection)
            if recorded:
                findings.append(
                    _routes(access, connection, recorded, may_write=bool(rights) and rights[0].level == "ok")
                )
        with access.snapshot() as connection:
            findings += _lanes(access, status.status(connection, exact=False).lanes)
    except SagaboxError as error:
        findings.append(_from_error("schema" if isinstance(error, SchemaError) else "database", error))
    return [*findings, *_brokers(access, recorded)]


def _from_error(check: str, error: SagaboxError) -> Finding:
    """Our errors end with their remedy."""
    text, _, remedy = str(error).rpartition(". ")
    return Finding(check, "problem", f"{text}.", remedy) if text else Finding(check, "problem", remedy)


def _durability(connection: sa.Connection) -> list[Finding]:
    try:
        risks = health.risks(connection)
    except sa.exc.ProgrammingError:  # one check needs the tables, and the schema's check speaks for that
        return []
    found = [Finding("durability", "problem", risk.text, risk.remedy) for risk in risks]
    return found or [Finding("durability", "ok", "Commits reach the disk before they count.")]


def _pooler(connection: sa.Connection) -> Iterator[Finding]:
    if dialect_of(connection).is_pooled(connection.connection):
        yield Finding(
            "pooler",
            "note",
            "A pooler stands before the database. That is safe, but wake-ups cannot pass through it, so an "
            "idle relay finds a message only at its next poll.",
            "For the lowest latency, connect the relay directly, or lower Relay(poll=).",
        )


def _transactions(connection: sa.Connection, older_than: float) -> Iterator[Finding]:
    try:
        found = health.open_transactions(connection, older_than)
    except sa.exc.DBAPIError as error:
        remedy = "Run the doctor as a user with more rights (on MySQL, PROCESS)."
        yield Finding("transactions", "note", f"Open transactions cannot be seen: {summary(error)}", remedy)
        return
    for each in found:
        yield Finding(
            "transactions",
            "warning",
            f"{each.who} has had a transaction open for at least {each.age:,.0f} s. Its messages wait "
            "until it commits, and the database cannot clean up behind the relay.",
            f"Commit it or roll it back. To end it by force: {each.remedy}",
        )
    if not health.sees_all_transactions(connection):
        remedy = "To check them too, run the doctor as a member of pg_read_all_stats."
        yield Finding("transactions", "note", "Other users' transactions cannot be seen.", remedy)
    elif not found:
        yield Finding("transactions", "ok", f"None has been open for more than {older_than:g} s.")


def _permissions(connection: sa.Connection) -> Iterator[Finding]:
    denied = health.denied(connection)
    alike: dict[str, list[str]] = {}
    for table, verbs in denied.items():
        alike.setdefault(", ".join(verbs), []).append(table)
    for names, tables in alike.items():
        yield Finding(
            "permissions",
            "problem",
            f"This user cannot {names} on {', '.join(tables)}.",
            f"GRANT {names} on them, and make sure that this is not a read-only replica or file.",
        )
    if not denied:
        yield Finding("permissions", "ok", "This user can read and write every table.")


def _routes(access: Access, connection: sa.Connection, recorded: str, *, may_write: bool) -> Finding:
    if access.app and may_write:  # agreeing offers a record, which the existing one refuses
        try:
            access.app.routing.agree(connection, reroute=False)
        except ConfigurationError as error:
            return _from_error("routes", error)
    return Finding("routes", "ok", f"The outbox goes to {recorded}.")


def _lanes(access: Access, lanes: Sequence[LaneStatus]) -> list[Finding]:
    findings = [finding for lane in lanes for finding in _lane(lane)]
    subscribed = {lane.name: lane.patterns for lane in lanes}
    for group, handled in access.app.groups.items() if access.app else ():
        if missing := [pattern for pattern in handled if pattern not in subscribed.get(group, ())]:
            text = f"The group {group!r} is not subscribed to {', '.join(missing)} and misses those."
            findings.append(Finding("groups", "warning", text, "Run `relay subscribe module:app`."))
        for pattern in subscribed.get(group, ()):
            if pattern not in handled:
                text = f"The group {group!r} is subscribed to {pattern}, for which this code has no handler."
                remedy = (
                    f"Unless other code has one, run `relay unsubscribe --group {group} --topic '{pattern}'`."
                )
                findings.append(Finding("groups", "warning", text, remedy))
    return findings or [Finding("lanes", "ok", "A live relay serves every lane.")]


def _lane(lane: LaneStatus) -> Iterator[Finding]:
    name, waiting = lane.name, lane.pending + lane.held
    if not lane.served and lane.patterns:
        yield Finding(
            "groups",
            "problem",
            f"No live relay serves the group {name!r}, whose messages pile up ({waiting:,} so far).",
            f"Start the relay that has its handlers, or retire it with `relay unsubscribe --group {name}`.",
        )
    elif not lane.served and (waiting or name == OUTBOX):
        remedy = "Start one with `relay run`."
        if name != OUTBOX and ":" not in name:
            remedy = f"Run its handlers again, or empty it with `relay unsubscribe --group {name} --discard`."
        text = f"No live relay serves the lane {name!r} ({waiting:,} waiting)."
        yield Finding("lanes", "problem" if waiting else "warning", text, remedy)
    if lane.trouble:
        remedy = "Bring its target back. The lane keeps its messages, and goes on by itself."
        yield Finding("lanes", "problem", f"The lane {name!r} is cut off: {lane.trouble}", remedy)
    if lane.paused:
        text = f"The lane {name!r} is paused ({waiting:,} waiting)."
        yield Finding("lanes", "warning", text, f"Run `relay resume {name}`.")
    if lane.dead:
        yield Finding(
            "dead letters",
            "warning",
            f"The lane {name!r} has dead letters ({lane.dead:,}).",
            f"See why with `relay dead list --group {name}`, then redrive or discard them.",
        )


def _brokers(access: Access, recorded: str | None) -> Iterator[Finding]:
    if access.app is None:
        if recorded not in (None, "database"):
            remedy = "Name the application (module:app), or pass --broker URL."
            yield Finding(
                "broker", "note", "The brokers were not checked: their URLs are not recorded.", remedy
            )
        return
    for broker in (to.broker for to in access.app.routing.destinations if to.broker):
        try:
            risks = access.on_broker(broker, partial(_diagnose, broker))
        except SagaboxError as error:
            yield _from_error("broker", error)
            continue
        for risk in risks:
            text, _, remedy = risk.partition(". ")
            yield Finding("broker", "problem", f"{text.rstrip('.')}.", remedy or None)
        if not risks:
            yield Finding("broker", "ok", f"The {broker.kind} broker reports no risk.")


async def _diagnose(broker: Broker) -> Sequence[str]:
    async with answering(broker):
        return await broker.diagnose()
