"""Messages for an async connection, which cannot run a statement without `await`.

They wait on the connection, and are inserted just before its transaction or savepoint changes.
"""

from typing import Any
from weakref import WeakKeyDictionary

import sqlalchemy as sa

from outbox.writing.draft import Draft, write

_waiting: WeakKeyDictionary[sa.Connection, list[Draft]] = WeakKeyDictionary()


def write_later(connection: sa.Connection, draft: Draft) -> None:
    if connection not in _waiting:
        _waiting[connection] = []
        for name in ("commit", "prepare_twophase", "savepoint", "release_savepoint"):
            sa.event.listen(connection, name, write_waiting)
        for name in ("rollback", "rollback_twophase", "rollback_savepoint"):
            sa.event.listen(connection, name, _drop)
    if not connection.in_transaction():
        connection.begin()
    _waiting[connection].append(draft)


def write_waiting(connection: sa.Connection, *_: Any) -> None:
    if drafts := _waiting.get(connection):
        _waiting[connection] = []
        try:
            write(connection, drafts)
        except BaseException:
            connection.invalidate()  # so that the business rows cannot commit alone
            raise


def _drop(connection: sa.Connection, *_: Any) -> None:
    _waiting[connection] = []
