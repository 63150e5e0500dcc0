"""Sagas of three steps that go through lanes: calls, commands, and a choreography. All run in one relay."""

import time
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import Session

from benchmarks.drain import ADD_EFFECT, EFFECTS
from benchmarks.trials import payload, scratch, settle_down
from outbox import publish
from relay import Relay
from saga import Call, Choreography, Command, On, Saga
from saga.tables import instances


def _insert(session: Session, message: Any) -> Any:
    session.execute(ADD_EFFECT, {"n": message.payload["n"]})
    return message.payload


def rate(count: int, style: str, *, kind: str = "postgres") -> float:
    """From the relay's start, with all instances started, until all have completed."""
    names = [f"step.{number}" for number in range(4)]
    program: Any = {
        "calls": Saga("bench", steps=[Call(lambda ctx: None, name=name) for name in names[:3]]),
        "commands": Saga("bench", steps=[Command(name) for name in names[:3]]),
        "choreography": Choreography(
            "bench",
            service="bench",
            steps=[On(name, _insert, emits=names[n + 1], name=name) for n, name in enumerate(names[:3])],
            completed_by=names[3],
        ),
    }[style]
    with scratch(kind) as (url, engine):
        EFFECTS.create(engine)
        app = Relay(url, sagas=[program])
        for name in names[:3] if style == "commands" else ():
            app.command(name)(_insert)
        with Session(engine) as session, session.begin():
            for number in range(count):
                if style == "choreography":
                    publish(session, names[0], payload(number), key=number)
                else:
                    program.start(session, payload(number))
        settle_down(engine)
        started = time.perf_counter()
        app.run(until_idle=True)
        seconds = time.perf_counter() - started
        with engine.connect() as connection:
            completed = sa.select(sa.func.count()).where(instances.c.status == "completed")
            assert connection.scalar(completed) == count
    return count / seconds
