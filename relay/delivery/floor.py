"""Where a lane's scan can start, so that it need not wade through deleted rows. Only a speed-up."""

from outbox.store.rows import BEFORE_ALL


class Floor:
    """Every row of the reader's partitions at or below `level` is in its memory, or gone.

    Sequence order is not commit order. A number is safe once every transaction that was writing when the
    number was seen has ended, and the floor may reach it after a read that began later still.
    """

    def __init__(self) -> None:
        self.level = BEFORE_ALL
        self.safe = BEFORE_ALL
        self._candidate: tuple[int, frozenset[str]] | None = None

    def observe(self, highest: int, writers: frozenset[str]) -> None:
        if self._candidate and self._candidate[1].isdisjoint(writers) and "prepared" not in writers:
            self.safe, self._candidate = max(self.safe, self._candidate[0]), None
        if not writers:
            self.safe, self._candidate = max(self.safe, highest), None
        elif self._candidate is None:
            self._candidate = highest, writers

    def has_read(self, up_to: int | None) -> None:
        """A read has taken all that it could see up to this number, or all of it."""
        self.level = max(self.level, self.safe if up_to is None else min(self.safe, up_to))
