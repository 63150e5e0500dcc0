"""The dashboard on a port of its own."""

import ipaddress
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from urllib.parse import urlencode

import uvicorn

from relay.dashboard.access import TokenAccess
from relay.dashboard.app import Dashboard, Source
from relay.telemetry.listening import listen, origin

log = logging.getLogger("relay.dashboard")


@contextmanager
def running(
    source: Source,
    *,
    port: int = 8420,
    host: str = "127.0.0.1",
    read_only: bool = False,
    token: str | None = None,
) -> Iterator[str]:
    """Serve on a thread until the block ends. Gives the link to open, which holds the token."""
    with listen(host, port, "the dashboard") as listener:
        address, port = listener.getsockname()[:2]
        hosts = None
        if ipaddress.ip_address(address).is_loopback:
            hosts = {"localhost", "127.0.0.1", "::1", address}
        else:
            log.warning("The dashboard is open to the network over plain HTTP. Put TLS in front of it.")
        access = TokenAccess(token, port=port, hosts=hosts)
        config = uvicorn.Config(
            Dashboard(source, authorize=access, read_only=read_only),
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="warning",
            access_log=False,  # it would show the token
            server_header=False,
            timeout_graceful_shutdown=2,
        )
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],), name="dashboard", daemon=True)
        link = f"{origin(listener)}/?{urlencode({'token': access.token})}"
        thread.start()
        try:
            yield link
        finally:
            server.should_exit = True
            thread.join()


def serve(
    source: Source,
    *,
    port: int = 8420,
    host: str = "127.0.0.1",
    read_only: bool = False,
    token: str | None = None,
) -> None:
    """Print the link, and serve until Ctrl-C."""
    with running(source, port=port, host=host, read_only=read_only, token=token) as link:
        # A token that the caller chose outlives this run, so it stays out of the logs.
        shown = link if token is None else link.partition("=")[0] + "=<your token>"
        with suppress(KeyboardInterrupt):
            print(f"The dashboard is at {shown}\nPress Ctrl-C to stop.", flush=True)
            threading.Event().wait()
