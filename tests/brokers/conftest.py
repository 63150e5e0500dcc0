import os

import pytest

from tests.brokers.support import aws_url, clean_up, receiving, with_options
from tests.support.own_servers import mock_aws, mock_kafka
from tests.support.servers import server_url, unique_name


@pytest.fixture(scope="session")
def kafka_url():
    """The mock cluster, unless SAGABOX_TEST_KAFKA names a real one."""
    if url := os.environ.get("SAGABOX_TEST_KAFKA"):
        yield url
    else:
        with mock_kafka() as url:
            yield url


@pytest.fixture(scope="session")
def aws_endpoint(tmp_path_factory):
    """moto, unless SAGABOX_TEST_AWS names another endpoint on loopback."""
    if endpoint := os.environ.get("SAGABOX_TEST_AWS"):
        yield endpoint
    else:
        with mock_aws(tmp_path_factory.mktemp("moto")) as endpoint:
            yield endpoint


@pytest.fixture
def prefix():
    return unique_name()


@pytest.fixture
def receiver():
    with receiving() as server:
        yield server


@pytest.fixture
def url_of(request, prefix):
    """Gives the URL of a kind of broker, under this test's prefix."""

    def url_of(kind):
        if kind == "webhook":
            return request.getfixturevalue("receiver").url
        if kind == "kafka":
            url = request.getfixturevalue("kafka_url")
        elif kind in ("sqs", "sns"):
            url = aws_url(kind, request.getfixturevalue("aws_endpoint"))
        else:
            url = server_url(kind)
            request.addfinalizer(lambda: clean_up(kind, url, prefix))
        return with_options(url, f"prefix={prefix}")

    return url_of
