import httpx
import pytest

from relay import dashboard
from tests.dashboard.shop import Shop


@pytest.fixture
def kind():
    return "sqlite"


@pytest.fixture
def shop(url, engine):
    shop = Shop(url, engine)
    yield shop.fill()
    shop.app.database.close()


@pytest.fixture
def link(shop):
    with dashboard.running(shop.operations, port=0) as link:
        yield link


@pytest.fixture
def stranger(link):
    with httpx.Client(base_url=link.partition("/?")[0], trust_env=False, timeout=30) as client:
        yield client


@pytest.fixture
def client(link):
    options = {"follow_redirects": True, "trust_env": False, "timeout": 30}
    with httpx.Client(base_url=link.partition("/?")[0], **options) as client:
        client.get(link).raise_for_status()
        yield client
