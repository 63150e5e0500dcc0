from collections import Counter

import pytest
import sqlalchemy as sa
from hypothesis import settings

import outbox
from tests.support.databases import scratch_database, with_driver

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(params=["sqlite", "postgres", "mysql"])
def kind(request):
    """The database under test. Narrow it with `@pytest.mark.parametrize("kind", [...])`."""
    return request.param


@pytest.fixture
def empty_url(kind, tmp_path):
    with scratch_database(kind, tmp_path) as url:
        yield url


@pytest.fixture
def url(empty_url):
    outbox.migrate(empty_url)
    return empty_url


@pytest.fixture
def engine(url):
    """The application's own engine, with SQLAlchemy's defaults."""
    engine = sa.create_engine(with_driver(url))
    yield engine
    engine.dispose()


def pytest_terminal_summary(terminalreporter):
    """One line for each reason, where pytest's own summary has one for each test."""
    reasons = Counter(report.longrepr[2] for report in terminalreporter.stats.get("skipped", ()))
    for reason, count in reasons.most_common():
        terminalreporter.write_line(f"{count:4} {reason}")
