"""The pytest plugin. It loads at every start of pytest, so it imports the rest only when a test asks."""

from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from relay.testing.harness import Harness

_HARNESSES = pytest.StashKey[list["Harness"]]()


@pytest.fixture
def relay_harness(request: pytest.FixtureRequest) -> Iterator[Callable[..., "Harness"]]:
    """Call it as you would `relay.testing.Harness`. What it makes is closed after the test."""
    from relay.testing.harness import Harness

    made = request.node.stash[_HARNESSES] = []
    with ExitStack() as stack:

        def make(*apps: Any, **options: Any) -> Harness:
            made.append(stack.enter_context(Harness(*apps, **options)))
            return made[-1]

        yield make


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.failed and report.when == "call":
        for harness in item.stash.get(_HARNESSES, []):
            try:
                contents = harness.describe()
            except Exception as error:  # the test's own failure must still be reported
                contents = f"It cannot be read: {error}"
            report.sections.append(("relay harness", contents))
    return report
