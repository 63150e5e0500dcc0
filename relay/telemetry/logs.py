"""Log lines for people, or for machines."""

import json as jsonlib
import logging
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import Any

from outbox.errors import ConfigurationError
from relay.delivery.errors import report
from relay.words import escaped

field_sources: list[Callable[[], Mapping[str, str]]] = []
"""Each adds fields to every JSON line, such as the current trace's id."""

_LEVELS = ("debug", "info", "warning", "error", "critical")
_OURS = ("outbox", "saga", "relay")
_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime"}


class _Formatter(logging.Formatter):
    def formatException(self, ei: Any) -> str:
        # The standard text would quote a failed statement's parameters.
        return "" if ei[1] is None else report(ei[1])


class _TextFormatter(_Formatter):
    def format(self, record: logging.LogRecord) -> str:
        """Nothing in a message can drive the terminal, or pass for a record of its own."""
        return escaped(super().format(record), keep="\t\n").replace("\n", "\n    ")


class JsonFormatter(_Formatter):
    """One object a line: `time`, `level`, `logger`, `message`, and whatever `extra=` gave."""

    def format(self, record: logging.LogRecord) -> str:
        line: dict[str, Any] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        if record.stack_info:
            line["stack"] = record.stack_info
        for source in field_sources:
            line |= source()
        extra = {name: value for name, value in vars(record).items() if name not in _STANDARD | line.keys()}
        try:
            return jsonlib.dumps(line | extra, default=str, allow_nan=False)
        except (TypeError, ValueError):
            return jsonlib.dumps(line | {name: repr(value) for name, value in extra.items()})


def configure_logging(level: str = "info", *, json: bool = False) -> None:
    """Log to stderr. Handlers that the application has set up stay, unless JSON is asked for."""
    name = str(level).strip().lower()
    if name not in (*_LEVELS, "warn"):
        raise ConfigurationError(f"The log level must be one of {', '.join(_LEVELS)}; got {level!r:.60}.")
    number = logging.getLevelNamesMapping()[name.upper()]
    handler = logging.StreamHandler()
    handler.setFormatter(
        JsonFormatter() if json else _TextFormatter("%(asctime)s %(levelname)-7s %(name)s: %(message)s")
    )
    # Drivers and broker clients log payloads at DEBUG, so only our own loggers go below INFO.
    logging.basicConfig(level=max(number, logging.INFO), handlers=[handler], force=json)
    for logger in _OURS:
        logging.getLogger(logger).setLevel(number)
