"""The shell that runs sagas on the delivery loop. What to do next is decided in `saga`, by pure machines."""

from relay.sagas.participant import Participant, command
from relay.sagas.probe import Probe, Site
from relay.sagas.runtime import Runtime, install

__all__ = ["Participant", "Probe", "Runtime", "Site", "command", "install"]
