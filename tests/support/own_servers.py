"""Private servers on free loopback ports, for tests that kill them or need special settings.

with own_server("redis", tmp_path) as server:
    server.url; server.kill(); server.start()
"""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tests.support.servers import free_port, is_listening, missing, unique_name, wait_until

# Debian's /usr/sbin/rabbitmq-server is a wrapper that switches user and logs to the system's files.
PLACES = ["/usr/lib/rabbitmq/bin", *os.get_exec_path(), "/usr/sbin"]
AWS_LOGIN = {"aws_access_key_id": "testing", "aws_secret_access_key": "testing", "region_name": "us-east-1"}
MOCK_KAFKA = """
import sys
from confluent_kafka import Producer
producer = Producer({"test.mock.num.brokers": 3, "log_level": 2})
print(",".join(f"{b.host}:{b.port}" for b in producer.list_topics(timeout=30).brokers.values()), flush=True)
sys.stdin.read()
"""


def program(name):
    """SAGABOX_TEST_PROGRAMS names folders to look in first, to try other versions of the servers."""
    places = [*os.environ.get("SAGABOX_TEST_PROGRAMS", "").split(os.pathsep), *PLACES]
    return shutil.which(name, path=os.pathsep.join(filter(None, places))) or missing(f"install {name}")


class OwnServer:
    """A process group that keeps its port and its data across `kill` and `start`."""

    def __init__(self, command, port, url, folder, environment=None):
        self.port, self.url, self.log = port, url, folder / f"server-{port}.log"
        self._command, self._folder = [str(part) for part in command], folder
        self._environment = {**os.environ, **(environment or {})}
        self._process = None

    def start(self):
        with self.log.open("ab") as log:
            self._process = subprocess.Popen(
                self._command,
                cwd=self._folder,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        wait_until(lambda: self._process.poll() is not None or is_listening("127.0.0.1", self.port), 120)
        assert self._process.poll() is None, self.log.read_text()[-3000:]

    def kill(self):
        if self._process is not None:
            self._signal(signal.SIGKILL)
            self._process.wait()
            self._process = None
            wait_until(lambda: not is_listening("127.0.0.1", self.port))

    def pause(self):
        self._signal(signal.SIGSTOP)

    def resume(self):
        self._signal(signal.SIGCONT)

    def _signal(self, number):
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *_):
        self.kill()


@contextmanager
def own_server(kind, folder, *, config=""):
    """Start "redis", "rabbitmq" or "nats", set up durably. `config` joins its file, PORT filled in."""
    port, folder = free_port(), folder / unique_name()
    folder.mkdir()
    settings, config = folder / "server.conf", config.replace("PORT", str(port))
    with ExitStack() as stack:
        if kind == "redis":
            base = f'bind 127.0.0.1\nport {port}\nsave ""\nappendonly yes\nappendfsync always\n'
            server = OwnServer([program("redis-server"), settings], port, f"redis://127.0.0.1:{port}", folder)
        elif kind == "nats":
            base = f'listen: "127.0.0.1:{port}"\njetstream {{ store_dir: "{folder}" }}\n'
            command = [program("nats-server"), "-c", settings]
            server = OwnServer(command, port, f"nats://127.0.0.1:{port}", folder)
        else:
            base = "" if "listeners." in config else f"listeners.tcp.1 = 127.0.0.1:{port}\n"
            server = _rabbitmq(stack, port, folder, settings)
        settings.write_text(f"{base}{config}\n")
        yield stack.enter_context(server)


def _rabbitmq(stack, port, folder, settings):
    # With a port mapper of its own: otherwise Erlang starts one that outlives the test.
    mapper = free_port()
    stack.enter_context(
        OwnServer([program("epmd"), "-port", mapper, "-address", "127.0.0.1"], mapper, None, folder)
    )
    (folder / "plugins").write_text("[].")
    (folder / "env.conf").touch()
    environment = {
        "PATH": os.pathsep.join(filter(None, [os.environ.get("SAGABOX_TEST_PROGRAMS"), os.environ["PATH"]])),
        "HOME": str(folder),
        "ERL_EPMD_PORT": str(mapper),
        "RABBITMQ_NODENAME": f"{folder.name}@localhost",
        "RABBITMQ_DIST_PORT": str(free_port()),
        "RABBITMQ_CONF_ENV_FILE": str(folder / "env.conf"),
        "RABBITMQ_CONFIG_FILE": str(settings),
        "RABBITMQ_ADVANCED_CONFIG_FILE": str(folder / "advanced.config"),
        "RABBITMQ_ENABLED_PLUGINS_FILE": str(folder / "plugins"),
        "RABBITMQ_MNESIA_BASE": str(folder / "data"),
        "RABBITMQ_LOG_BASE": str(folder),
        "RABBITMQ_LOGS": "-",
        "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "-kernel inet_dist_use_interface {127,0,0,1}",
    }
    url = f"amqp://guest:guest@127.0.0.1:{port}"
    return OwnServer([program("rabbitmq-server")], port, url, folder, environment)


@contextmanager
def mock_kafka():
    """Yield the URL of librdkafka's mock cluster, which speaks Kafka's protocol but is not Kafka."""
    command = [sys.executable, "-c", MOCK_KAFKA]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as cluster:
        yield f"kafka://{cluster.stdout.readline().strip()}"


@contextmanager
def mock_aws(folder):
    """Yield the endpoint of moto, a stand-in for SQS and SNS."""
    port = free_port()
    command = [sys.executable, Path(__file__).with_name("moto_server.py"), port]
    environment = {"AWS_EC2_METADATA_DISABLED": "true", **{k.upper(): v for k, v in AWS_LOGIN.items()}}
    with OwnServer(command, port, f"http://127.0.0.1:{port}", folder, environment) as server:
        yield server.url
