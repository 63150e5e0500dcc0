import pytest

from relay.operations import Operations
from tests.operations.support import Shop


@pytest.fixture
def shop(url, engine):
    shop = Shop(url, engine)
    yield shop
    shop.app.database.close()


@pytest.fixture
def ops(url):
    with Operations(url) as ops:
        yield ops
