import bisect


class Flaky:
    """A dependency that raises `error` for its first `failures` calls."""

    def __init__(self, failures=10**9, error=None):
        self.failures, self.error, self.calls = failures, error or ConnectionError("down"), 0

    def __call__(self, *args, **kwargs):
        self.calls += 1
        if self.calls <= self.failures:
            raise self.error
        return "ok"


def busiest(times, window):
    """The most of `times` that fall within any one window."""
    times = sorted(times)
    return max(bisect.bisect_left(times, start + window) - index for index, start in enumerate(times))


def assert_never_ahead(times, started, *, rate, burst):
    """A loaded machine makes calls late and bunches them, but can never make one early."""
    for count, at in enumerate(sorted(times), 1):
        assert count <= burst + (at - started + 0.005) * rate
