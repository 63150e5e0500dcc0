"""TLS and passwords, against private servers with a certificate made for the test."""

import shutil
import ssl
import subprocess
import traceback

import pytest

from relay.brokers.conformance import ids, message
from tests.brokers.support import call, publish_all, read_all, receiving, subscribe
from tests.support.own_servers import own_server
from tests.support.servers import missing

CONFIGS = {
    "redis": """
port 0
tls-port PORT
tls-cert-file {cert}
tls-key-file {key}
tls-ca-cert-file {cert}
user ann on >p@ss/word ~* +@all
user default off
""",
    "nats": """
tls {{ cert_file: "{cert}", key_file: "{key}", ca_file: "{cert}", verify: true }}
authorization {{ user: ann, password: "p@ss/word" }}
""",
    "rabbitmq": """
listeners.tcp = none
listeners.ssl.1 = 127.0.0.1:PORT
ssl_options.cacertfile = {cert}
ssl_options.certfile = {cert}
ssl_options.keyfile = {key}
default_user = ann
default_pass = p@ss/word
""",
}
SCHEMES = {"redis": "rediss", "nats": "nats+tls", "rabbitmq": "amqps"}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    command = "req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=test -keyout key.pem -out cert.pem"
    openssl = shutil.which("openssl") or missing("install openssl")
    names = ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([openssl, *command.split(), *names], cwd=folder, check=True, capture_output=True)
    return {"cert": folder / "cert.pem", "key": folder / "key.pem"}


def failure_of(url):
    try:
        call(url, "publish", [message()])
    except Exception as error:
        return "".join(traceback.format_exception(error))
    pytest.fail("the message was accepted")


@pytest.mark.parametrize("kind", CONFIGS)
def test_tls_verifies_the_server_and_passwords_stay_private(kind, files, tmp_path, caplog):
    caplog.set_level("INFO")
    with own_server(kind, tmp_path, config=CONFIGS[kind].format(**files)) as server:
        untrusting = f"{SCHEMES[kind]}://ann:p%40ss%2Fword@127.0.0.1:{server.port}"
        untrusting += f"?certfile={files['cert']}&keyfile={files['key']}"
        url, sent = f"{untrusting}&cafile={files['cert']}", [message()]
        subscribe(url)
        publish_all(url, sent)
        assert ids(read_all(url, sent)) == ids(sent)
        assert "CERTIFICATE_VERIFY_FAILED" in failure_of(untrusting)
        assert "mismatch" in failure_of(url.replace("127.0.0.1", "localhost"))
        wrong = url.replace("word", "hunter2")
        assert "hunter2" not in failure_of(wrong) + caplog.text


def test_a_webhook_verifies_the_server(files):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(files["cert"], files["key"])
    with receiving(context) as receiver:
        url = receiver.url.replace("http:", "https:")
        assert "CERTIFICATE_VERIFY_FAILED" in failure_of(url)
        publish_all(f"{url}&cafile={files['cert']}", [message()])
        assert len(receiver.accepted) == 1
