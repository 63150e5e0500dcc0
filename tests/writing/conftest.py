import pytest

from tests.writing.models import Base


@pytest.fixture
def engine(engine):
    Base.metadata.create_all(engine)
    return engine
