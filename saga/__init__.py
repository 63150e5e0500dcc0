"""Sagas: work in several steps that either all happens or is undone."""

from saga.choreography import Choreography, Expect, On
from saga.context import Context
from saga.definition import Saga
from saga.instance import Entry, Instance
from saga.state import Status
from saga.steps import Call, Command, ForEach, Parallel, Sleep, Step, WaitFor

__all__ = [
    "Call",
    "Choreography",
    "Command",
    "Context",
    "Entry",
    "Expect",
    "ForEach",
    "Instance",
    "On",
    "Parallel",
    "Saga",
    "Sleep",
    "Status",
    "Step",
    "WaitFor",
]
