"""The order in which messages in memory may go out: one head for each key at a time."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence

from outbox.store.rows import Stored


class KeyQueue:
    """A key is in `lines` from when its first message arrives until its last is released."""

    def __init__(self, locked: Iterable[str | None] = ()) -> None:
        self.ready: deque[Stored] = deque()
        self.lines: dict[str, deque[Stored] | None] = {key: None for key in locked if key is not None}
        self.pieces: deque[list[Stored]] = deque()
        """Parts of batches that failed as a whole. Each goes out as it is."""
        self._piece_was_last = False

    def __bool__(self) -> bool:
        return bool(self.ready or self.pieces)

    def add(self, batch: Iterable[Stored]) -> None:
        lines, ready = self.lines, self.ready
        for message in batch:
            key = message.key
            if key is None:
                ready.append(message)
            elif key not in lines:
                lines[key] = None
                ready.append(message)
            elif (line := lines[key]) is None:
                lines[key] = deque([message])
            else:
                line.append(message)

    def take_piece(self) -> list[Stored] | None:
        """Pieces take turns with fresh messages, whose success shows that the target is up."""
        self._piece_was_last = bool(self.pieces) and not (self._piece_was_last and self.ready)
        return self.pieces.popleft() if self._piece_was_last else None

    def take(self, limit: int, *, runs: bool, fits: Callable[[Stored], bool] | None) -> list[Stored]:
        """Heads of distinct keys. With `runs`, also the messages that follow them."""
        ready = self.ready
        if limit == 1:
            return [ready.popleft()]
        if fits is not None:
            batch, self.ready = list[Stored](), deque()
            for message in ready:
                (batch if len(batch) < limit and fits(message) else self.ready).append(message)
        elif len(ready) <= limit:
            batch = list(ready)
            ready.clear()
        else:
            batch = [ready.popleft() for _ in range(limit)]
        if runs and len(batch) < limit:
            heads = len(batch)
            for head in batch[:]:
                line = self.lines[head.key] if head.key is not None else None
                while line and len(batch) < limit and (fits is None or fits(line[0])):
                    batch.append(line.popleft())
            if len(batch) > heads:
                batch.sort(key=lambda message: message.seq)
        return batch

    def release(self, keys: Iterable[str | None]) -> None:
        """Let the next message of each key go."""
        lines, ready = self.lines, self.ready
        for key in keys:
            if key is not None:
                if line := lines[key]:
                    ready.append(line.popleft())
                else:
                    del lines[key]

    def put_back(self, batch: Sequence[Stored]) -> None:
        """Return messages to the front of their keys' lines. The keys stay locked."""
        for message in reversed(batch):
            assert message.key is not None
            line = self.lines[message.key] = self.lines[message.key] or deque()
            line.appendleft(message)

    def split(self, batch: list[Stored]) -> None:
        """Queue a batch again in halves that do not depend on each other."""
        runs: dict[object, list[Stored]] = {}
        for message in batch:
            runs.setdefault(message.key or message.seq, []).append(message)
        if len(runs) == 1:
            middle = (len(batch) + 1) // 2
            self.pieces.append(batch[:middle])
            self.put_back(batch[middle:])
            return
        whole = list(runs.values())
        for half in (whole[: len(whole) // 2], whole[len(whole) // 2 :]):
            self.pieces.append([message for run in half for message in run])

    def evict(self, key: str | None) -> list[Stored]:
        """Remove the messages that wait behind a key's head."""
        if key is None or not (line := self.lines.get(key)):
            return []
        self.lines[key] = None
        return list(line)
