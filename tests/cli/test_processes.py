"""The command as a process: its start, its signals, and the demo."""

import re
import signal
import subprocess
import sys
from contextlib import contextmanager

import httpx

from relay.operations import Operations
from saga import operations as sagas
from tests.support.relays import send
from tests.support.servers import free_port, wait_until


@contextmanager
def started(*arguments, folder):
    """Yields a function that searches the output so far. The process must then end well on SIGTERM."""
    log = folder / "output.txt"
    with log.open("w") as output:
        command = [sys.executable, "-m", "relay", *map(str, arguments)]
        process = subprocess.Popen(command, cwd=folder, stdout=output, stderr=output)

    def find(pattern):
        assert process.poll() is None, log.read_text()
        return re.search(pattern, log.read_text())

    try:
        yield lambda pattern: wait_until(lambda: find(pattern), 120)[0]
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 0, log.read_text()
        assert "Traceback" not in log.read_text()
    finally:
        process.kill()
        process.wait()


def test_help_loads_no_database_library():
    script = (
        "import sys, relay.cli; print([n for n in ('sqlalchemy', 'alembic', 'saga') if n in sys.modules])"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"


def test_run_serves_metrics_and_hands_back_its_leases_on_sigterm(worker, engine, ops, tmp_path):
    port = free_port()
    with started("run", worker, "--metrics-port", port, folder=tmp_path) as output:
        output("serves billing")
        send(engine, 1)
        wait_until(lambda: ops.status().pending == 0)
        assert "billing" in httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False, timeout=30).text
    assert ops.status().relays == []


def test_the_demo_tells_its_story(relay, tmp_path):
    result = relay("demo")
    assert re.findall(r"result +(.*)", result.stdout) == [
        "the ledger for order 1: order.placed",
        "the ledger for order 2: empty",
        "the saga is completed; lamps in stock: 10 before, 9 after",
        "the saga is compensated; lamps in stock: 9 before, 9 after",
        "the ledger for order 5: order.placed, then order.paid",
    ]
    assert "no tax rate for NO" in result.stdout and "0 pending, 0 held, 0 dead" in result.stdout
    assert (result.stderr, list(tmp_path.iterdir())) == ("", [])


def test_the_busy_demo_has_faults_that_an_operator_can_mend(relay, tmp_path):
    with started("demo", "--dashboard", "--port", 0, folder=tmp_path) as output:
        link, url = output(r"http://\S+"), output(r"sqlite://\S+")
        assert httpx.get(link, follow_redirects=True, trust_env=False, timeout=30).status_code == 200
        with Operations(url) as ops, ops.database.store.connect() as connection:
            wait_until(lambda: {"billing", "mail"} <= {cause.group for cause in ops.dead_causes()})
            [stuck, *_] = wait_until(lambda: sagas.find(connection, status="stuck"))
            relay("sagas", "retry", stuck.id, "-d", url)
            wait_until(lambda: stuck.id in [each.id for each in sagas.find(connection, status="compensated")])
            letter = ops.dead_letters(group="billing").letters[-1]
            relay("dead", "redrive", letter.id, "-d", url)
            wait_until(lambda: not ops.search(key=letter.key, lane="billing").messages)
