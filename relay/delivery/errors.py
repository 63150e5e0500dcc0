"""Failures that are not the message's fault, and how any failure is put into words."""

import re
import traceback
from itertools import dropwhile
from pathlib import Path

import sqlalchemy as sa

from outbox.errors import SagaboxError
from outbox.message import storable

_ROOT = Path(__file__).parents[2]
_CALLERS = (
    *(str(_ROOT / "relay" / part) for part in ("delivery", "targets", "sagas", "telemetry")),
    str(_ROOT / "outbox" / "resilience"),
    str(Path(sa.__file__).with_name("util")),  # its greenlets
)
_PASSWORD = re.compile(r"(://[^/\s:@]*:)[^\s/]*@")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")


class Outage(SagaboxError):
    """The target cannot be reached, and the outcome is unknown. Raise it from the cause."""


class Conflict(SagaboxError):
    """The transaction lost a race. Raise it from the cause."""


class Split(SagaboxError):
    """The target cannot take these messages together."""


class Unserved(SagaboxError):
    """This relay lacks the code for the message: `need` is a topic, or another of a lane's capabilities.

    A relay that has it takes the lane over. With none alive the message retries, and if it is not
    `patient` it becomes a dead letter after about an hour.
    """

    def __init__(self, need: str, text: str, *, patient: bool = False) -> None:
        super().__init__(text)
        self.need = need
        self.patient = patient


def summary(error: BaseException) -> str:
    """One line that is safe to log: no SQL parameters, row values, passwords or control characters."""
    if isinstance(error, Outage | Conflict) and error.__cause__:
        error = error.__cause__
    cause = error.orig if isinstance(error, sa.exc.StatementError) and error.orig else error
    try:
        text = str(cause).strip().partition("\n")[0]
    except Exception:
        text = ""
    if isinstance(error, sa.exc.IntegrityError | sa.exc.DataError):
        text = re.sub(r"""(entry|value:|type [\w ]+:) (['"]).*\2""", r"\1 ...", text[:2000])
    text = _CONTROL.sub(" ", _PASSWORD.sub(r"\1***@", text[:2000]))
    if not isinstance(error, SagaboxError) or not text:
        text = f"{type(error).__name__}: {text}".removesuffix(": ")
    return storable(text, 255)


def report(error: BaseException) -> str:
    """The summary with its traceback, for a person who must fix the cause."""
    chain: list[BaseException] = [error]
    # A database error's cause is the driver's, which quotes values.
    while (
        (cause := chain[-1].__cause__) and len(chain) < 3 and not isinstance(chain[-1], sa.exc.StatementError)
    ):
        chain.append(cause)
    parts = (f"{summary(each)}\n{_frames(each)}" for each in chain)
    return storable("Caused by ".join(parts), 8000).rstrip()


def _frames(error: BaseException) -> str:
    """From where the application's code begins, if any ran: ours before it is the same every time."""
    frames = traceback.extract_tb(error.__traceback__)
    theirs = list(dropwhile(lambda frame: frame.filename.startswith(_CALLERS), frames))
    return "".join(traceback.format_list((theirs or frames)[-12:]))
